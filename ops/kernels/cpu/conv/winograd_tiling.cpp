#include "ops/kernels/cpu/conv/winograd_tiling.h"

#include <tapeline/execution.h>

#include <bit>

namespace tapeline::cpu {
namespace {

/// The share of the threads that so many equal tasks keep busy.
double efficiency(int64_t tasks) {
  return static_cast<double>(tasks) / static_cast<double>(round_up(tasks, thread_count()));
}

}  // namespace

WinogradTiling::WinogradTiling(const ConvGeometry& geometry, bool backward)
    : all(TileCounts::of(Volume::of(backward ? geometry.input_shape : geometry.output_shape))),
      has_depth_taps(geometry.window[0].size > 1),
      keeps_filters(geometry.window[0].size * geometry.inputs() * geometry.outputs() < TileCounts::kLargeFilter) {
  // Dividing the channels costs more barriers and more memory traffic, and dividing the gradients one more transform.
  constexpr double kChannelsEfficiency = 0.45, kOneGradientEfficiency = 0.85;
  const auto choose_boxes = [&](int64_t tiles) {
    box_size = geometry.of_weight ? TileCounts::box_of(geometry) : all.box(tiles);
  };
  if (keeps_filters) {
    choose_boxes(std::clamp<int64_t>(all.count() / thread_count(), 8, 64));
    const double whole = efficiency(box_count());
    const double halved =
        geometry.of_input && geometry.of_weight ? kOneGradientEfficiency * efficiency(2 * box_count()) : 0;
    if (std::max(whole, halved) > kChannelsEfficiency)
      sharing = whole >= halved ? Sharing::Strips : Sharing::StripsOfOneGradient;
  }
  if (sharing == Sharing::Channels) choose_boxes(keeps_filters ? 64 : 160);
}

int64_t WinogradTiling::box_count() const {
  return divide_up(all.planes, box_size.planes) * divide_up(all.rows, box_size.rows) *
         divide_up(all.columns, box_size.columns);
}

TileBox WinogradTiling::box(int64_t number) const {
  const Cut planes{all.planes, box_size.planes}, rows{all.rows, box_size.rows}, columns{all.columns, box_size.columns};
  const int64_t deep = planes.count(), down = rows.count();
  return {planes[(has_depth_taps ? number : number / down) % deep],
          rows[(has_depth_taps ? number / deep : number) % down], columns[number / deep / down]};
}

// Long strips share more of their source. They grow shorter from round to round, so that the threads finish together.
std::vector<Range> WinogradTiling::strips() const {
  const int64_t count = box_count(), threads = thread_count();
  std::vector<Range> strips;
  strips.reserve(std::min(count, 8 * threads));
  for (int64_t done = 0; done < count;) {
    const int64_t length = std::bit_floor<uint64_t>(
        std::max<int64_t>((count - done) / std::max(threads, std::min<int64_t>(2 * threads, 8)), 1));
    for (int64_t i = 0; i < threads && done < count; ++i, done += length) strips.push_back({done, done + length});
  }
  return strips;
}

}  // namespace tapeline::cpu
