#include "train/imaging/data/orient.h"

#include <algorithm>
#include <cmath>

#include "train/imaging/data/rows.h"
#include "train/imaging/images/formats.h"
#include "train/imaging/images/reading.h"

namespace tapeline {
namespace {

/// Twice, less what a header's float32 numbers may have lost.
constexpr double kThickRatio = 1.999;
/// Slices that are tilted against each other by more than 60° have no directions in common.
constexpr double kLeastPlaneCosine = 0.5;

double dot(const Grid::Vector& a, const Grid::Vector& b) { return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]; }

Directions normalized(Directions directions) {
  for (Grid::Vector& direction : directions) {
    const double length = std::sqrt(dot(direction, direction));
    for (double& part : direction) part /= length;
  }
  return directions;
}

Directions turned(const Directions& directions, const Turn& turn) {
  Directions result = turn.reorder(directions);
  for (int i = 0; i < 3; ++i) {
    for (double& part : result[i]) part = turn.reversed[i] ? -part : part;
  }
  return result;
}

bool lies_in_patient(const Pose& pose) { return pose.grid.space == Grid::Space::Patient; }

/// For each axis. A plane is the same from both sides.
Grid::Vector cosines(const Frame& frame, const Directions& directions) {
  const double first = dot(frame.directions[0], directions[0]);
  return {frame.planar ? std::abs(first) : first, dot(frame.directions[1], directions[1]),
          dot(frame.directions[2], directions[2])};
}

double agreement(const Frame& frame, const Directions& directions) {
  return dot(cosines(frame, directions), {1, 1, 1});
}

/// The first of the allowed turns that agree best with the frame.
template <class Allowed>
Turn nearest_turn(const Frame& frame, const Directions& directions, const Allowed& is_allowed) {
  Turn turn, best;
  double most = -INFINITY;
  do {
    for (int mirrors = 0; mirrors < 8; ++mirrors) {
      turn.reversed = {(mirrors & 4) != 0, (mirrors & 2) != 0, (mirrors & 1) != 0};
      const double found = is_allowed(turn) ? agreement(frame, turned(directions, turn)) : most;
      if (found > most) std::tie(best, most) = std::pair(turn, found);
    }
  } while (std::ranges::next_permutation(turn.axis).found);
  return best;
}

bool keeps_handedness(const Turn& turn) {
  const bool swaps = turn.axis[1] != (turn.axis[0] + 1) % 3;
  return (std::ranges::count(turn.reversed, true) + (swaps ? 1 : 0)) % 2 == 0;
}

Turn turn_volume(const Frame& frame, const Pose& pose) {
  const std::optional<int> thick = frame.thick_axis >= 0 ? pose.thick_axis() : std::nullopt;
  const Directions directions = lies_in_patient(pose) ? normalized(pose.grid.steps) : frame.directions;
  // Readers give every volume the same handedness, and a mirror image would swap the patient's left and right.
  return nearest_turn(frame, directions, [&](const Turn& turn) {
    return keeps_handedness(turn) && (!thick || turn.axis[frame.thick_axis] == *thick);
  });
}

Turn turn_slices(const Frame& frame, const Pose& pose) {
  const bool is_placed = frame.known && lies_in_patient(pose);
  const Directions directions = normalized(pose.grid.steps);
  int across = pose.thick_axis().value_or(0);
  if (is_placed && pose.is_volume && !pose.thick_axis()) {
    const auto nearness = [&](const Grid::Vector& axis) { return std::abs(dot(axis, frame.directions[0])); };
    across = static_cast<int>(std::ranges::max_element(directions, {}, nearness) - directions.begin());
  }
  const Turn plain{{across, across == 0 ? 1 : 0, across == 2 ? 1 : 2}};
  if (!is_placed || cosines(frame, turned(directions, plain))[0] < kLeastPlaneCosine) return plain;
  return nearest_turn(frame, directions, [&](const Turn& turn) { return turn.axis[0] == across && !turn.reversed[0]; });
}

Directions turned_directions(const Frame& frame, const Pose& pose) {
  return turned(normalized(pose.grid.steps), frame.turn_for(pose));
}

/// The mean of the images' directions, once they are turned to `frame`.
Directions mean_directions(const Frame& frame, const std::vector<const Pose*>& poses) {
  Directions sum{};
  for (const Pose* pose : poses) {
    const Directions own = turned_directions(frame, *pose);
    if (frame.planar && frame.known && cosines(frame, own)[0] < kLeastPlaneCosine) continue;
    const double side = frame.planar && dot(own[0], sum[0]) < 0 ? -1 : 1;
    for (int i = 0; i < 9; ++i) sum[i / 3][i % 3] += (i < 3 ? side : 1) * own[i / 3][i % 3];
  }
  const bool cancels = std::ranges::any_of(sum, [](const Grid::Vector& axis) { return dot(axis, axis) < 1e-6; });
  return cancels ? frame.directions : normalized(sum);
}

/// Where the thick slices already are, or first if they differ in that. -1 if most images have none.
int choose_thick_axis(std::span<const Pose* const> poses) {
  std::array<size_t, 3> counts{};
  for (const Pose* pose : poses) {
    if (const std::optional<int> axis = pose->thick_axis()) ++counts[*axis];
  }
  const size_t thick = counts[0] + counts[1] + counts[2];
  if (thick == 0 || 2 * thick < poses.size()) return -1;
  return counts[1] == thick ? 1 : counts[2] == thick ? 2 : 0;
}

}  // namespace

Turn Turn::inverse() const {
  Turn back;
  for (int i = 0; i < 3; ++i) {
    back.axis[axis[i]] = i;
    back.reversed[axis[i]] = reversed[i];
  }
  return back;
}

template <class T>
void Turn::apply(std::vector<T>& values, const Extents& size) const {
  if (*this == Turn() || values.empty()) return;
  const int64_t channels = std::ssize(values) / pixels_of(size);
  const Extents extents = reorder(size);
  Extents steps = reorder(Extents{size[1] * size[2] * channels, size[2] * channels, channels});
  int64_t start = 0;
  for (int i = 0; i < 3; ++i) {
    if (!reversed[i]) continue;
    start += (extents[i] - 1) * steps[i];
    steps[i] = -steps[i];
  }
  std::vector<T> result(values.size());
  for_row_ranges(extents[0] * extents[1], extents[2] * channels, [&](int64_t begin, int64_t end) {
    T* to = &result[begin * extents[2] * channels];
    for (int64_t row = begin; row < end; ++row) {
      const int64_t first = start + row / extents[1] * steps[0] + row % extents[1] * steps[1];
      for (int64_t x = 0; x < extents[2]; ++x) {
        for (int64_t c = 0; c < channels; ++c) *to++ = values[first + x * steps[2] + c];
      }
    }
  });
  values = std::move(result);
}

template void Turn::apply(std::vector<float>&, const Extents&) const;
template void Turn::apply(std::vector<int16_t>&, const Extents&) const;
template void Turn::apply(std::vector<int32_t>&, const Extents&) const;

Pose Pose::of(const Image& image) {
  Pose pose{as_volume(image.size), grid_of(image), image.size.size() == 3 && !is_time_series(image)};
  pose.knows_slice_spacing = !image.source.geometry || image.source.geometry->knows_slice_spacing;
  if (!lies_in_patient(pose)) return pose;
  const ImageGeometry& geometry = *image.source.geometry;
  const Turn stored{geometry.orientation.axis, geometry.orientation.reversed};
  if (pose.is_volume) {
    pose.to_stored = stored;
    return pose;
  }
  // A single slice has lost the first of its upright axes that has one pixel.
  const Extents upright = stored.inverse().reorder(as_volume(geometry.stored));
  const auto lost = std::ranges::find(upright, 1) - upright.begin();
  for (int from = 0, to = 1; lost < 3 && from < 3; ++from) {
    if (stored.axis[from] == lost) continue;
    pose.to_stored.axis[to] = stored.axis[from] + (stored.axis[from] < lost ? 1 : 0);
    pose.to_stored.reversed[to++] = stored.reversed[from];
  }
  return pose;
}

std::optional<int> Pose::thick_axis() const {
  const Grid::Vector spacing = grid.spacing();
  for (int i = 0; is_volume && i < 3; ++i) {
    if (spacing[i] >= kThickRatio * std::max(spacing[(i + 1) % 3], spacing[(i + 2) % 3])) return i;
  }
  return std::nullopt;
}

Frame Frame::fit(std::span<const Pose* const> training, Axes axes, bool planar) {
  Frame frame{.axes = axes, .planar = planar, .thick_axis = planar ? -1 : choose_thick_axis(training)};
  std::vector<const Pose*> placed;
  std::ranges::copy_if(training, std::back_inserter(placed), [](const Pose* pose) { return lies_in_patient(*pose); });
  if (placed.empty()) return frame;

  // Near 45°, RAS splits like images into two groups, and their mean is as far from one as from the other. So the
  // search starts at the most typical image.
  Frame mean = frame;
  mean.directions = mean_directions(frame, placed);
  const Pose* typical =
      std::ranges::max(placed, {}, [&](const Pose* pose) { return agreement(mean, turned_directions(frame, *pose)); });
  frame.directions = turned_directions(frame, *typical);
  frame.known = true;
  for (int round = 0; round < 2; ++round) frame.directions = mean_directions(frame, placed);
  for (const Pose* pose : placed) frame.least_cosine = std::min(frame.least_cosine, frame.cosine_to(*pose));
  return frame;
}

Turn Frame::turn_for(const Pose& pose) const {
  if (axes != Axes::Auto) return axes == Axes::Stored ? pose.to_stored : Turn();
  if (planar) return turn_slices(*this, pose);
  return pose.is_volume ? turn_volume(*this, pose) : Turn();
}

double Frame::cosine_to(const Pose& pose) const {
  return known && lies_in_patient(pose) ? std::ranges::min(cosines(*this, turned_directions(*this, pose))) : 1;
}

}  // namespace tapeline
