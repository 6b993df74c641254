#include "ops/cpu/row_cache.h"
#include "ops/cpu/row_loops.h"
#include "ops/resample/taps.h"

namespace tapeline::cpu {
namespace {

template <class T>
void blend(const StreamCall& call) {
  const Volume input = Volume::of(call.inputs[0].shape());
  const Volume output = Volume::of(call.outputs[0].shape());
  const auto axes = resample_taps(call.attributes.as<Resampling>(), call.inputs[0].shape(), call.outputs[0].shape());
  const AxisTaps &deep = axes[0], &down = axes[1], &across = axes[2];
  const std::vector<T> across_weights(across.weights.begin(), across.weights.end());
  const RowLoops<T>& loops = row_loops<T>();

  parallel_rows(output, [&](int64_t begin, int64_t end) {
    RowCache<T> cache(call, 0, deep.span(), down.span());
    Writer<T> writer(call, 0);
    const Scratch<T> blended(input.row_size());
    const Scratch<T> spare(output.row_size());
    std::vector<const T*> rows;
    std::vector<T> weights;
    for (int64_t number = begin; number < end; ++number) {
      const auto [sample, plane, row] = output.locate(number);
      rows.clear();
      weights.clear();
      for (int32_t d = deep.starts[plane]; d < deep.starts[plane + 1]; ++d) {
        for (int32_t h = down.starts[row]; h < down.starts[row + 1]; ++h) {
          rows.push_back(cache.row(sample, deep.sources[d], down.sources[h]));
          weights.push_back(static_cast<T>(deep.weights[d]) * static_cast<T>(down.weights[h]));
        }
      }
      T* result = writer.place(number * output.row_size(), spare.data());
      loops.blend_rows(blended.data(), rows.data(), weights.data(), static_cast<int64_t>(rows.size()),
                       input.row_size());
      loops.blend_pixels(result, blended.data(), across.starts.data(), across.sources.data(), across_weights.data(),
                         output.width, output.channels);
      writer.write(number * output.row_size(), output.row_size(), result);
    }
  });
}

}  // namespace

void resample(const StreamCall& call) { (call.wide() ? blend<double> : blend<float>)(call); }

}  // namespace tapeline::cpu
