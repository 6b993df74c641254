#include "train/inference/inference.h"

#include <tapeline/autograd.h>
#include <tapeline/execution.h>
#include <tapeline/ops.h>

#include <cmath>

#include "framework/base/check.h"
#include "train/config/engine_settings.h"
#include "train/inference/tiling.h"

namespace tapeline {
namespace {

constexpr int64_t kFloatBytes = sizeof(float);

/// A picture's tiles are those of a volume of [H, 1, W].
using Grid = std::array<AxisTiles, 3>;
using TileIndex = std::array<int64_t, 3>;

Grid make_grid(const Shape& size, const Shape& tile, int64_t stride) {
  return {AxisTiles(size[0], tile[0], stride),
          size.size() == 3 ? AxisTiles(size[1], tile[1], stride) : AxisTiles(1, 1, 1),
          AxisTiles(size.back(), tile.back(), stride)};
}

/// Calls `visit` for each of a tile's rows inside the image, with the first pixel's index in the tile, its index in the
/// image, and the row's weight.
template <class Visit>
void for_each_row(const Grid& grid, const TileIndex& index, const Visit& visit) {
  const auto& [outer, middle, inner] = grid;
  for (int64_t i = 0; i < outer.extent(index[0]); ++i) {
    for (int64_t j = 0; j < middle.extent(index[1]); ++j) {
      const int64_t row = (outer.starts[index[0]] + i) * middle.size + middle.starts[index[1]] + j;
      visit((i * middle.side + j) * inner.side, row * inner.size + inner.starts[index[2]],
            outer.weights[index[0]][i] * middle.weights[index[1]][j]);
    }
  }
}

Shape batch_of_one(Shape size, int64_t channels) {
  size.insert(0, 1);
  size.push_back(channels);
  return size;
}

/// `values` is scratch space.
Tensor cut_tile(const Image& image, const Grid& grid, const TileIndex& index, const Device& device,
                std::vector<float>& values) {
  Shape size = {grid[0].side, grid[2].side};
  if (image.size.size() == 3) size.insert(1, grid[1].side);
  const int64_t channels = image.channels;
  if (size == image.size) return Tensor::from(image.values, batch_of_one(size, channels), device);
  values.assign(size.product() * channels, 0);
  for_each_row(grid, index, [&](int64_t in_tile, int64_t in_image, float) {
    std::copy_n(&image.values[in_image * channels], grid[2].extent(index[2]) * channels, &values[in_tile * channels]);
  });
  return Tensor::from(values, batch_of_one(size, channels), device);
}

/// The blended outputs of one layer of tiles. Only these are held: those of a whole large image would not fit.
class Band {
 public:
  Band(const Grid& grid, int64_t channels)
      : grid_(&grid), channels_(channels), values_(grid[0].extent(0) * layer_pixels() * channels) {}

  void add(const TileIndex& index, const std::vector<float>& tile) {
    const AxisTiles& inner = (*grid_)[2];
    const std::vector<float>& weights = inner.weights[index[2]];
    const int64_t extent = inner.extent(index[2]);
    for_each_row(*grid_, index, [&](int64_t in_tile, int64_t in_image, float row_weight) {
      const float* from = &tile[in_tile * channels_];
      float* to = &values_[(in_image - first_pixel_) * channels_];
      for (int64_t pixel = 0; pixel < extent; ++pixel) {
        const float weight = row_weight * weights[pixel];
        for (int64_t channel = 0; channel < channels_; ++channel) *to++ += weight * *from++;
      }
    });
  }

  /// Hands over the pixels before `end` on the first axis, which no later tile covers, and moves on.
  void release(int64_t end, const std::function<void(std::span<const float>)>& take) {
    const int64_t count = (end * layer_pixels() - first_pixel_) * channels_;
    take({values_.data(), static_cast<size_t>(count)});
    first_pixel_ = end * layer_pixels();
    if (end < (*grid_)[0].size)
      std::fill(std::copy(values_.begin() + count, values_.end(), values_.begin()), values_.end(), 0);
  }

 private:
  int64_t layer_pixels() const { return (*grid_)[1].size * (*grid_)[2].size; }

  const Grid* grid_;
  int64_t channels_;
  std::vector<float> values_;
  int64_t first_pixel_ = 0;
};

}  // namespace

Inference::Inference(Model& model, const DataSpec& spec, const PredictOptions& options,
                     std::optional<int64_t> max_tile_pixels)
    : model_(&model),
      spec_(spec),
      out_channels_(spec.out_channels()),
      options_(options),
      autocast_(autocast_options({options.precision}, options.device)),
      max_tile_pixels_(max_tile_pixels) {
  Shape& tile = options_.tile;
  if (tile.size() == 1) tile = Shape::filled(spec.dims, tile[0]);
  if (!tile.empty() && (tile.size() != spec.dims || *std::min_element(tile.begin(), tile.end()) < 1)) {
    fail<InputError>("the tile must be one positive size, or one for each of the model's {} axes, not {}", spec.dims,
                     to_string(options.tile));
  }
  if (options.memory_mib < 1 || options.memory_mib > (int64_t{1} << 32)) {
    fail<InputError>("the memory limit must be from 1 to 2^32 MiB, not {}", options.memory_mib);
  }
  if (options.probabilities && !spec.learns_labels()) {
    fail<InputError>("a {} model has no probability maps", task_rules(spec.task).name);
  }
}

Tensor Inference::forward(const Tensor& tile) const {
  const NoGradScope no_grad;
  const AutocastScope autocast(options_.device.type, autocast_);
  const Tensor output = model_->forward(tile.movedim(-1, 1)).movedim(1, -1);
  Shape expected = tile.shape();
  expected.back() = out_channels_;
  TAPELINE_CHECK(output.shape() == expected, "the model gave {} where {} was expected, both channels-last",
                 to_string(output.shape()), to_string(expected));
  return output.to(DType::Float32);
}

Tensor Inference::forward_with_flips(const Tensor& tile) const {
  Tensor total = forward(tile);
  if (!options_.average_flips) return total;
  const int axes = tile.dim() - 2;
  for (int mirrored = 1; mirrored < 1 << axes; ++mirrored) {
    evaluate();  // One pass at a time needs the memory of one.
    Shape dims;
    for (int axis = 0; axis < axes; ++axis) {
      if ((mirrored >> axis & 1) != 0) dims.push_back(axis + 1);
    }
    total = total + flip(forward(flip(tile, dims)), dims);
  }
  return total / (1 << axes);
}

bool Inference::fits_memory(const Shape& tile, const Image& image) {
  const bool keeps_values = !spec_.learns_labels() || options_.probabilities;
  const int64_t held = image.pixels() * (kFloatBytes * (image.channels + (keeps_values ? out_channels_ : 0)) + 2);
  const int64_t limit = options_.memory_mib << 20;
  // An image that takes most of the limit by itself still gets tiles of a useful size.
  int64_t available = std::max(limit - held, limit / 4);
  available -= kFloatBytes * out_channels_ * tile[0] * image.size.from(1).product();
  available -= kFloatBytes * tile.product() * (2 * image.channels + (options_.average_flips ? 3 : 2) * out_channels_);
  if (available <= 0) return false;
  if (tile.product() <= planned_pixels_ && planned_bytes_ <= available) return true;

  evaluate();
  Trace trace(Trace::Mode::PlanOnly);
  const Tensor result = sum(forward(zeros(batch_of_one(tile, image.channels), DType::Float32, options_.device)));
  const int64_t bytes = trace.report().arena_bytes;
  if (bytes > available) return false;
  planned_pixels_ = tile.product();
  planned_bytes_ = bytes;
  return true;
}

Shape Inference::choose_tile(const Image& image) {
  if (!options_.tile.empty()) return options_.tile;
  return largest_tile(image.size, model_->total_stride(), [&](const Shape& tile) {
    return max_tile_pixels_ ? tile.product() <= *max_tile_pixels_ : fits_memory(tile, image);
  });
}

ModelOutput Inference::run(const Image& image, const std::function<void(double)>& progress) {
  const Grid grid = make_grid(image.size, choose_tile(image), model_->total_stride());
  ModelOutput output;
  if (spec_.learns_labels()) output.labels.reserve(image.pixels());
  if (!spec_.learns_labels() || options_.probabilities) output.values.reserve(image.pixels() * out_channels_);
  const auto take = [&](std::span<const float> values) {
    output.finite &= std::all_of(values.begin(), values.end(), [](float value) { return std::isfinite(value); });
    task_definition(spec_.task).decode(values, spec_, options_.probabilities, output);
  };

  // One buffer for all tiles, in and out: fresh memory costs more than the copies do.
  std::vector<float> buffer;
  const int64_t per_layer = grid[1].count() * grid[2].count(), tiles = grid[0].count() * per_layer;
  const auto run_tile = [&](const TileIndex& index, int64_t done) {
    const Tensor result = forward_with_flips(cut_tile(image, grid, index, options_.device, buffer));
    buffer.resize(result.numel());
    result.read_bytes(std::as_writable_bytes(std::span(buffer)));
    if (progress) progress(static_cast<double>(done + 1) / static_cast<double>(tiles));
  };
  if (tiles == 1) {  // Nothing to blend.
    run_tile({}, 0);
    for_each_row(grid, {}, [&](int64_t in_tile, int64_t, float) {
      take(std::span(buffer).subspan(in_tile * out_channels_, grid[2].size * out_channels_));
    });
    return output;
  }

  Band band(grid, out_channels_);
  for (int64_t layer = 0; layer < grid[0].count(); ++layer) {
    for (int64_t tile = 0; tile < per_layer; ++tile) {
      const TileIndex index = {layer, tile / grid[2].count(), tile % grid[2].count()};
      run_tile(index, layer * per_layer + tile);
      band.add(index, buffer);
    }
    band.release(layer + 1 < grid[0].count() ? grid[0].starts[layer + 1] : grid[0].size, take);
  }
  return output;
}

}  // namespace tapeline
