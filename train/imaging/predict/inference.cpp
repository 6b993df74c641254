#include "train/imaging/predict/inference.h"

#include <tapeline/autograd.h>
#include <tapeline/capture.h>
#include <tapeline/execution.h>
#include <tapeline/fixed_statistics.h>
#include <tapeline/ops.h>

#include <atomic>
#include <cmath>

#include "train/imaging/data/rows.h"
#include "train/imaging/predict/mosaic.h"

namespace tapeline {
namespace {

constexpr int64_t kFloatBytes = sizeof(float);
/// Smaller frames run in batches of up to this many pixels, since each pass has costs that do not shrink with its size.
constexpr int64_t kBatchPixels = 512 * 512;

Shape channels_last(int64_t batch, Shape size, int64_t channels) {
  size.insert(0, batch);
  size.push_back(channels);
  return size;
}

/// Copies a tile out of an image, with 0 for padding and for no data.
void cut_tile(const float* image, const TileGrid& grid, const TileIndex& index, int64_t channels, float* tile) {
  const AxisTiles &outer = grid[0], &middle = grid[1], &inner = grid[2];
  const int64_t length = inner.side * channels, inside = inner.extent(index[2]) * channels;
  for_row_ranges(outer.side * middle.side, length, [&](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row) {
      const int64_t z = outer.starts[index[0]] + row / middle.side, y = middle.starts[index[1]] + row % middle.side;
      const int64_t count = z < outer.size && y < middle.size ? inside : 0;
      const int64_t start = ((z * middle.size + y) * inner.size + inner.starts[index[2]]) * channels;
      float* to = tile + row * length;
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) to[i] = std::isnan(image[start + i]) ? 0 : image[start + i];
      std::fill(to + count, to + length, 0.0F);
    }
  });
}

bool all_finite(std::span<const float> values) {
  int faults = 0;
#pragma omp simd reduction(| : faults)
  for (size_t i = 0; i < values.size(); ++i) faults |= std::isfinite(values[i]) ? 0 : 1;
  return faults == 0;
}

/// The last steps back: to the targets' units, the file's axes, and its pixels without data.
void finish(ModelOutput& output, const DataSpec& spec, const Example& input) {
  const int64_t channels = spec.out_channels();
  if (!spec.learns_labels()) input.target_scaling.undo(output.values, channels);
  const Turn back = input.route.turn.inverse();
  back.apply(output.labels, input.route.turned);
  back.apply(output.values, input.route.turned);
  for (int64_t pixel = 0; pixel < std::ssize(input.missing); ++pixel) {
    if (!input.missing[pixel]) continue;
    if (!output.labels.empty()) output.labels[pixel] = kIgnoredLabel;
    if (!output.values.empty()) std::fill_n(&output.values[pixel * channels], channels, NAN);
  }
}

}  // namespace

Inference::Inference(Model& model, const DataSpec& spec, const PredictOptions& options,
                     std::optional<int64_t> max_tile_pixels)
    : model_(&model),
      spec_(spec),
      options_(options),
      autocast_(autocast_options({options.precision}, options.device)),
      max_tile_pixels_(max_tile_pixels),
      flips_(options.average_flips ? spec.flips : std::vector{0}) {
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
  expected.back() = spec_.out_channels();
  TAPELINE_CHECK(output.shape() == expected, "the model gave {} where {} was expected, both channels-last",
                 to_string(output.shape()), to_string(expected));
  return output.to(DType::Float32);
}

Tensor Inference::forward_with_flips(const Tensor& tile, std::span<FixedStatistics> statistics) const {
  Tensor total;
  for (size_t pass = 0; pass < flips_.size(); ++pass) {
    if (pass > 0) evaluate();  // One pass at a time needs the memory of one.
    const FixedStatistics::Scope scope(statistics.empty() ? nullptr : &statistics[pass]);
    Shape dims;
    for (int axis = 0; axis < spec_.dims; ++axis) {
      if ((flips_[pass] >> axis & 1) != 0) dims.push_back(axis + 1);
    }
    total = pass == 0 ? forward(tile) : total + flip(forward(flip(tile, dims)), dims);
  }
  return flips_.size() == 1 ? total : total / std::ssize(flips_);
}

const Inference::Cost& Inference::cost(const Shape& tile, int64_t batch) {
  const Shape input = channels_last(batch, tile, spec_.in_channels);
  const std::vector<int64_t> key(input.begin(), input.end());
  if (const auto found = costs_.find(key); found != costs_.end()) return found->second;
  FixedStatistics statistics;
  Tensor output;
  const DryRun pass = dry_run([&] {
    const FixedStatistics::Scope scope(&statistics);
    output = forward(zeros(input, DType::Float32, options_.device));
  });
  return costs_[key] = {pass.live_bytes, pass.arena_bytes, !statistics.empty()};
}

int64_t Inference::image_bytes(const Route& route) const {
  return kFloatBytes * spec_.in_channels * pixels_of(route.resampled);
}

int64_t Inference::answer_bytes(const Route& route) const {
  const bool keeps_values = !spec_.learns_labels() || options_.probabilities;
  const int64_t per_pixel = (keeps_values ? kFloatBytes * spec_.out_channels() : 0) + (spec_.learns_labels() ? 2 : 0);
  const int64_t ids = task_rules(spec_.task).has_objects ? 8 : 0;  // As they are found, and as they are written.
  return pixels_of(route.turned) * (per_pixel + ids) * (route.turn == Turn() ? 1 : 2);
}

int64_t Inference::buffer_bytes(int64_t pixels) const {
  return kFloatBytes * pixels * (2 * spec_.in_channels + (flips_.size() > 1 ? 3 : 2) * spec_.out_channels());
}

TileGrid Inference::Plan::grid(int64_t count) const {
  const TileGrid of_frame = make_tile_grid(size, tile, strides, overlap);
  return batch == 1 ? of_frame : TileGrid{AxisTiles(count, count, 1), of_frame[0], of_frame[2]};
}

Extents Inference::Plan::result_size(int64_t count) const {
  return batch == 1 ? as_tiled(result) : Extents{count, result[0], result[1]};
}

Inference::Plan Inference::plan(const Route& route) {
  const auto last_axes = [&](const Extents& size) { return Shape{size[0], size[1], size[2]}.from(3 - spec_.dims); };
  Plan plan{spec_.dims == 2 ? route.resampled[0] : 1, last_axes(route.resampled), last_axes(route.turned),
            model_->axis_strides(spec_.dims),
            options_.tile.empty() && spec_.format > 1 ? TileOverlap::Narrow : TileOverlap::Wide};
  const int64_t limit = options_.memory_mib << 20;
  const int64_t output_bytes = kFloatBytes * spec_.out_channels();
  // An image that takes most of the limit by itself still gets tiles of a useful size.
  const int64_t available = std::max(limit - image_bytes(route) - answer_bytes(route), limit / 4);
  plan.blend_bytes = max_tile_pixels_ ? 4 * *max_tile_pixels_ * output_bytes : available / 2;

  const auto is_whole = [&](const Shape& tile) { return std::ranges::equal(tile, plan.size, std::greater_equal()); };
  // Live results, not the arena, so that no setting of the planner moves a tile, and with it the result.
  const auto fits = [&](const Shape& tile, int64_t batch = 1) {
    if (max_tile_pixels_) return batch * tile.product() <= *max_tile_pixels_;
    const int64_t blend =
        is_whole(tile) ? 0 : std::min(plan.blend_bytes, output_bytes * tile[0] * plan.size.from(1).product());
    const int64_t left = available - blend - buffer_bytes(batch * tile.product());
    return left > 0 && cost(tile, batch).live_bytes <= left;
  };
  plan.tile = options_.tile.empty() ? cheapest_tile(plan.size, plan.strides, plan.overlap, fits) : options_.tile;
  const TileGrid grid = plan.grid(1);
  plan.tile = spec_.dims == 2 ? Shape{grid[0].side, grid[2].side} : Shape{grid[0].side, grid[1].side, grid[2].side};
  if (is_whole(plan.tile)) {
    int64_t most = std::min(plan.frames, kBatchPixels / plan.tile.product());
    while (most > 1 && !fits(plan.tile, most)) most /= 2;
    if (most > 1) plan.batch = divide_up(plan.frames, divide_up(plan.frames, most));
  } else if (cost(plan.tile).measures_statistics) {
    plan.mosaic = choose_mosaic(plan.size, plan.strides, plan.tile.product(), fits);
  }
  return plan;
}

Inference::Memory Inference::memory(const Route& route) {
  const Plan chosen = plan(route);
  const TileGrid grid = chosen.grid(chosen.batch);
  const Shape& largest =
      !chosen.mosaic.empty() && chosen.mosaic.product() > chosen.tile.product() ? chosen.mosaic : chosen.tile;
  const Blender blender(grid, chosen.result_size(chosen.batch), spec_.out_channels(), chosen.blend_bytes);
  return {cost(largest, chosen.batch).arena_bytes, answer_bytes(route),
          buffer_bytes(chosen.batch * largest.product()) + blender.bytes()};
}

int64_t Inference::spare_bytes(const Route& route) {
  const Memory used = memory(route);
  return (options_.memory_mib << 20) - image_bytes(route) - used.arena - used.answer - used.work;
}

void Inference::run_frames(std::span<const float> values, int64_t count, const Plan& plan, const Blender::Take& take,
                           const std::function<void(double)>& progress) const {
  const int64_t channels = spec_.in_channels;
  std::vector<FixedStatistics> statistics(plan.mosaic.empty() ? 0 : flips_.size());
  if (!statistics.empty()) {
    forward_with_flips(Tensor::from(make_mosaic(values, plan.size, plan.mosaic, plan.strides),
                                    channels_last(1, plan.mosaic, channels), options_.device),
                       statistics);
    evaluate();
  }

  const TileGrid grid = plan.grid(count);
  const Blender blender(grid, plan.result_size(count), spec_.out_channels(), plan.blend_bytes);
  // One buffer for each tile's input and then its outputs: fresh memory costs more than the copies do.
  const Shape input = channels_last(count, plan.tile, channels);
  const auto buffer =
      std::make_unique_for_overwrite<float[]>(count * plan.tile.product() * std::max(channels, spec_.out_channels()));
  double done = 0;
  const auto run_tile = [&](const TileIndex& index) {
    cut_tile(values.data(), grid, index, channels, buffer.get());
    const Tensor result = forward_with_flips(Tensor::from_bytes(std::as_bytes(std::span(buffer.get(), input.product())),
                                                                input, DType::Float32, options_.device),
                                             statistics);
    const std::span<float> outputs(buffer.get(), result.numel());
    result.read_bytes(std::as_writable_bytes(outputs));
    progress(++done / static_cast<double>(blender.passes()));
    return std::span<const float>(outputs);
  };
  blender.run(run_tile, take);
}

ModelOutput Inference::run(const Example& input, const std::function<void(double)>& progress) {
  const Plan chosen = plan(input.route);
  const TaskDefinition& task = task_definition(spec_.task);
  const int64_t pixels = pixels_of(input.route.turned);
  ModelOutput output;
  if (spec_.learns_labels()) output.labels.resize(pixels);
  if (!spec_.learns_labels() || options_.probabilities) output.values.resize(pixels * spec_.out_channels());

  std::atomic<bool> finite = true;
  const size_t frame_values = input.image.values.size() / chosen.frames;
  for (int64_t frame = 0; frame < chosen.frames; frame += chosen.batch) {
    const int64_t count = std::min(chosen.batch, chosen.frames - frame);
    const auto take = [&](int64_t first_pixel, std::span<const float> outputs) {
      if (!all_finite(outputs)) finite = false;
      task.decode(outputs, frame * chosen.result.product() + first_pixel, spec_, output);
    };
    const auto report = [&](double share) {
      const double done = static_cast<double>(frame) + share * static_cast<double>(count);
      if (progress) progress(done / static_cast<double>(chosen.frames));
    };
    run_frames(std::span(input.image.values).subspan(frame * frame_values, count * frame_values), count, chosen, take,
               report);
  }
  output.finite = finite;
  finish(output, spec_, input);
  return output;
}

}  // namespace tapeline
