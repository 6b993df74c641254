// The table of `predict --objects`.
#include <tapeline/check.h>

#include <cmath>

#include "train/imaging/data/orient.h"
#include "train/imaging/predict/result_files.h"
#include "train/imaging/scores/csv.h"
#include "train/imaging/scores/distance.h"

namespace tapeline {
namespace {

constexpr std::string_view kFirstColumns = "image,object,pixels,size,unit,center_x,center_y,center_z,";

/// Sums over one object's pixels.
struct Totals {
  int64_t pixels = 0;
  Extents place{};
  /// For each channel: of the values that are data, and their number.
  std::vector<std::array<double, 2>> values;
};

}  // namespace

std::string object_table_header(int64_t channels) {
  std::vector<CsvCell> means;
  for (int64_t c = 0; c < channels; ++c)
    means.emplace_back(channels == 1 ? "mean_intensity" : fmt::format("mean_intensity_{}", c));
  return std::string(kFirstColumns) + csv_line(means);
}

std::string object_table_rows(const std::string& name, const Image& objects, const Image& image) {
  const Pose pose = Pose::of(objects);
  std::vector<Totals> totals;
  for (int64_t pixel = 0; pixel < std::ssize(objects.values); ++pixel) {
    const float id = objects.values[pixel];
    if (id == 0 || id == objects.nodata) continue;
    totals.resize(std::max(totals.size(), static_cast<size_t>(id)));
    Totals& own = totals[static_cast<size_t>(id) - 1];
    ++own.pixels;
    const Extents place = {pixel / pose.size[2] / pose.size[1], pixel / pose.size[2] % pose.size[1],
                           pixel % pose.size[2]};
    for (int axis = 0; axis < 3; ++axis) own.place[axis] += place[axis];
    own.values.resize(image.channels);
    for (int64_t c = 0; c < image.channels; ++c) {
      const float value = image.values[pixel * image.channels + c];
      if (!std::isnan(value)) own.values[c] = {own.values[c][0] + value, own.values[c][1] + 1};
    }
  }

  const double pixel_size = PixelGrid{pose.size, pose.grid.spacing(), pose.is_volume}.pixel_volume();
  const std::string unit = pose.grid.unit.empty() ? "" : fmt::format("{}^{}", pose.grid.unit, pose.is_volume ? 3 : 2);
  std::string rows;
  for (int64_t id = 1; id <= std::ssize(totals); ++id) {
    const Totals& own = totals[id - 1];
    const auto pixels = static_cast<double>(own.pixels);
    std::vector<CsvCell> cells = {name, id, own.pixels, pixels * pixel_size, unit};
    for (int stored = 2; stored >= 0; --stored) {
      const int axis = pose.to_stored.axis[stored];
      const double center = static_cast<double>(own.place[axis]) / pixels;
      cells.emplace_back(pose.to_stored.reversed[stored] ? static_cast<double>(pose.size[axis] - 1) - center : center);
    }
    for (const auto& [sum, count] : own.values) cells.emplace_back(sum / count);
    rows += csv_line(cells);
  }
  return rows;
}

}  // namespace tapeline
