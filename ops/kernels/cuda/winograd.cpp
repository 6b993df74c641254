// Winograd's convolutions, a run of boxes at a time: transforms to points in the workspace, a product for each point,
// and transforms back. The transforms load and store through whatever is fused in.

#include <fmt/core.h>

#include "ops/kernels/cuda/conv.h"

namespace tapeline::cuda {
namespace {

/// Of one block of a transform.
constexpr int kSquares = 32;

/// `square` is one channel of a tile, in [layers, rows, columns, channels]. The layers are the planes of one box after
/// another's. With depth taps, these follow one another in the image too, so a source needs only one more at each end.
constexpr const char* kImage = R"(const Voxel<Index> at = tiles.locate(square);
const Index layer = first_layer + at.plane - halo, box = (layer < 0 ? 0 : layer) / box_planes;
const Index plane = box / deep_step % deep_boxes * box_planes + layer - box * box_planes;
const Index row = 4 * (box / down_step % down_boxes * tiles.height + at.row);
const Index column = 4 * (box / deep_boxes / down_boxes * tiles.width + at.column);
const bool is_tile = plane >= 0 && plane < planes && row < result_height && column < result_width;
const auto place = [&](int i, int j) {
const Index y = row + i - top, x = column + j - left;
return is_tile && y >= 0 && y < height && x >= 0 && x < width ? ((plane * height + y) * width + x) * tiles.channels + at.channel : -1;
};
)";

/// `square` is one filter, in [boxes, depth taps, outputs, inputs]. `tap` is among the weight's own.
constexpr const char* kFilter = R"(const Voxel<Index> at = filters.locate(square);
const Index outputs = filters.width.value, inputs = filters.channels.value, taps = 9 * filters.height.value;
const auto tap = [&](int i, int j) { return flips ? taps - 1 - (9 * at.row + 3 * i + j) : 9 * at.row + 3 * i + j; };
)";

constexpr const char* kLoadPoint = "return points[(6 * i + j) * count + square];";
constexpr const char* kStorePoint = "points[(6 * i + j) * count + square] = value;";

/// Of the source's patch that a depth tap of a tile reads.
constexpr std::string_view kPatch = R"(const auto patch_at = [&](Index point, Index tile, Index tap, Index channel) {
const Index plane = (first_layer + tile / box_area) % stack_planes, met = plane % sample_planes + tap - halo;
const bool inside = halo == 0 || (plane < planes && met >= 0 && met < sample_planes.value);
return inside ? (point * patches + tile + tap * box_area) * source_channels + channel : -1;
};
)";

constexpr std::string_view kResultPlaces = R"(const auto left_at = [&](Index row, Index term) {
return patch_at(batch, row, term / source_channels, term % source_channels);
};
const auto right_at = [&](Index column, Index term) {
return (batch * depth_taps + term / source_channels) * source_channels * columns + term % source_channels * source_stride + column * result_stride;
};
const auto result_at = [&](Index row) { return (batch * rows + row) * columns; };
)";

/// The batch is [points, boxes, depth taps].
constexpr std::string_view kPointGradientPlaces = R"(const Index matrix = batch / depth_taps;
const auto left_at = [&](Index row, Index term) { return patch_at(matrix / boxes, matrix % boxes * depth + term, batch % depth_taps, row); };
const auto right_at = [&](Index column, Index term) { return (matrix * depth + term) * columns + column; };
const auto result_at = [&](Index row) { return (batch * rows + row) * columns; };
)";

/// The names are those of docs/order-of-sums.md. Points lie as [36, squares].
class Winograd {
 public:
  Winograd(Recipe& recipe, const FusedStep& step, bool backward)
      : recipe_(recipe),
        step_(step),
        geometry_(step.attributes.as<ConvGeometry>()),
        backward_(backward),
        source_(Volume::of(step.inputs[0].shape)),
        result_(Volume::of(backward ? geometry_.input_shape : geometry_.output_shape)),
        depth_taps_(geometry_.window[0].size),
        filters_(depth_taps_ * source_.channels * result_.channels),
        box_(TileCounts::box_of(geometry_)) {
    const TileCounts all = TileCounts::of(result_);
    boxes_ = {divide_up(all.planes, box_.planes), divide_up(all.rows, box_.rows), divide_up(all.columns, box_.columns)};
  }

  void add() const {
    const ConvBackwardOperands places(geometry_);
    const bool of_weight = backward_ && geometry_.of_weight, of_result = !backward_ || geometry_.of_input;
    const int64_t source_size = kPoints * box_.count() * source_.channels;
    const int64_t result_size = kPoints * box_.count() * result_.channels;
    const int64_t at_once =
        parts_at_once(boxes_.count(), 4 * (source_size + result_size + (of_weight ? (kPoints + 9) * filters_ : 0)));
    const View sources = recipe_.reserve(kPoints * patches_of(at_once) * source_.channels, DType::Float32);
    // x's points have done their work when the result's take their place.
    const View results = recipe_.reserve(at_once * result_size, DType::Float32);
    const View filters = of_result ? transform_filters() : View();
    const View gradients = of_weight ? recipe_.reserve(at_once * kPoints * filters_, DType::Float32) : View();
    const auto run = [&](int64_t first, int64_t count, const View& parts) {
      const Boxes boxes{first, count};
      transform_image(boxes, "PatchToPoints", step_.inputs[0], sources);
      if (of_weight) {
        transform_image(boxes, "TileToPoints", step_.inputs[places.input], results);
        multiply_gradients(boxes, sources, results, gradients);
        transform_gradients(boxes, gradients, parts);
      }
      if (!of_result) return;
      multiply_results(boxes, sources, filters, results);
      transform_image(boxes, "PointsToTile", step_.outputs[0], results);
    };
    if (of_weight)
      return sum_parts(recipe_, step_.outputs[places.weight_gradient], source_.channels, boxes_.count(), at_once, run);
    for (int64_t first = 0; first < boxes_.count(); first += at_once)
      run(first, std::min(at_once, boxes_.count() - first), {});
  }

 private:
  struct Boxes {
    int64_t first, count;
  };

  int64_t patches_of(int64_t boxes) const { return (boxes * box_.planes + depth_taps_ - 1) * box_.rows * box_.columns; }

  /// `load` and `store` are the bodies of functions of row i and column j.
  static void launch_transform(Kernel& kernel, std::string_view transform, int64_t squares, const View& points,
                               const char* places, const char* load, const char* store) {
    kernel.include("framework/cuda/winograd.cuh");
    kernel.declare_pointer("points", "T", points);
    kernel.declare_index("count", squares);
    kernel.launch(divide_up(squares, kSquares), kPatchSize * kSquares,
                  fmt::format(R"(const Index square = Index(blockIdx.x) * {0} + int(threadIdx.x) % {0};
{1}winograd::transform<winograd::{2}, {0}>(square < count,
[&](int i, int j) {{ {3} }},
[&](int i, int j, T value) {{ {4} }});
)",
                              kSquares, places, transform, load, store));
  }

  Kernel kernel_for(const char* name, const Boxes& boxes, int64_t halo) const {
    Kernel kernel(recipe_, name, false);
    kernel.declare_index("first_layer", boxes.first * box_.planes);
    kernel.declare_index("planes", source_.batch * source_.depth);
    kernel.declare_index("halo", halo);
    return kernel;
  }

  void transform_image(const Boxes& boxes, std::string_view transform, const KernelOperand& operand,
                       const View& points) const {
    const bool of_source = &operand == step_.inputs.data(), stores = &operand == step_.outputs.data();
    const Volume& image = of_source ? source_ : result_;
    const int64_t halo = of_source ? depth_taps_ / 2 : 0;
    const auto padding = [&](const WindowAxis& axis) { return backward_ ? 2 - axis.padding : axis.padding; };
    const Shape tiles{1, boxes.count * box_.planes + 2 * halo, box_.rows, box_.columns, image.channels};
    Kernel kernel = kernel_for(stores ? "from_points" : "to_points", boxes, halo);
    kernel.declare_volume("tiles", tiles);
    kernel.declare_divisor("down_boxes", boxes_.rows);
    kernel.declare_divisor("deep_boxes", boxes_.planes);
    kernel.declare_divisor("down_step", depth_taps_ > 1 ? boxes_.planes : 1);
    kernel.declare_divisor("deep_step", depth_taps_ > 1 ? 1 : boxes_.rows);
    kernel.declare_divisor("box_planes", box_.planes);
    kernel.declare_index("height", image.height);
    kernel.declare_index("width", image.width);
    kernel.declare_index("result_height", result_.height);
    kernel.declare_index("result_width", result_.width);
    kernel.declare_index("top", of_source ? padding(geometry_.window[1]) : 0);
    kernel.declare_index("left", of_source ? padding(geometry_.window[2]) : 0);
    stores ? kernel.declare_output("image", operand) : kernel.declare_input("image", operand);
    launch_transform(kernel, transform, tiles.product(), points, kImage,
                     stores ? kLoadPoint : "const Index pixel = place(i, j); return pixel < 0 ? T(0) : image(pixel);",
                     stores ? "if (const Index pixel = place(i, j); pixel >= 0) image(pixel, value);" : kStorePoint);
  }

  Kernel kernel_for_filters(const char* name) const {
    Kernel kernel(recipe_, name, false);
    kernel.declare_volume("filters", {1, depth_taps_, geometry_.outputs(), geometry_.inputs()});
    kernel.declare_index("flips", backward_ ? 1 : 0);
    return kernel;
  }

  View transform_filters() const {
    const View points = recipe_.reserve(kPoints * filters_, DType::Float32);
    Kernel kernel = kernel_for_filters("filters_to_points");
    kernel.declare_input("weight", step_.inputs[1]);
    launch_transform(kernel, "FilterToPoints", filters_, points, kFilter,
                     "return weight((tap(i, j) * inputs + at.channel) * outputs + at.column);", kStorePoint);
    return points;
  }

  /// A part lies as [outputs, taps, inputs].
  void transform_gradients(const Boxes& boxes, const View& points, const View& parts) const {
    Kernel kernel = kernel_for_filters("filters_from_points");
    kernel.declare_pointer("parts", "T", parts);
    launch_transform(kernel, "PointsToFilter", boxes.count * filters_, points, kFilter, kLoadPoint,
                     "parts[((at.sample * outputs + at.column) * taps + tap(i, j)) * inputs + at.channel] = value;");
  }

  /// With the names that kPatch uses.
  Kernel kernel_for_product(const char* name, const Boxes& boxes) const {
    Kernel kernel = kernel_for(name, boxes, depth_taps_ / 2);
    kernel.declare_divisor("box_area", box_.rows * box_.columns);
    kernel.declare_index("patches", patches_of(boxes.count));
    kernel.declare_divisor("stack_planes", boxes_.planes * box_.planes);
    kernel.declare_divisor("sample_planes", source_.depth);
    kernel.declare_divisor("source_channels", source_.channels);
    kernel.declare_divisor("depth_taps", depth_taps_);
    return kernel;
  }

  void multiply_results(const Boxes& boxes, const View& sources, const View& filters, const View& results) const {
    Kernel kernel = kernel_for_product("winograd", boxes);
    kernel.declare_index("source_stride", backward_ ? geometry_.inputs() : 1);
    kernel.declare_index("result_stride", backward_ ? 1 : geometry_.inputs());
    launch_product(kernel,
                   {kPoints,
                    boxes.count * box_.count(),
                    result_.channels,
                    depth_taps_ * source_.channels,
                    {sources, true, source_.channels},
                    {filters, !backward_, geometry_.inputs()},
                    {results, false, result_.channels}},
                   std::string(kPatch).append(kResultPlaces));
  }

  void multiply_gradients(const Boxes& boxes, const View& sources, const View& tiles, const View& gradients) const {
    Kernel kernel = kernel_for_product("winograd_weights", boxes);
    kernel.declare_divisor("boxes", boxes.count);
    launch_product(kernel,
                   {kPoints * boxes.count * depth_taps_,
                    source_.channels,
                    result_.channels,
                    box_.count(),
                    {sources, false, source_.channels},
                    {tiles, false, result_.channels},
                    {gradients, false, result_.channels}},
                   std::string(kPatch).append(kPointGradientPlaces));
  }

  Recipe& recipe_;
  const FusedStep& step_;
  const ConvGeometry& geometry_;
  bool backward_;
  Volume source_, result_;
  /// `filters_` counts those of 3 x 3.
  int64_t depth_taps_, filters_;
  /// The tiles of one box, and how many boxes there are along each axis.
  TileCounts box_;
  TileCounts boxes_{};
};

}  // namespace

void winograd_conv(Recipe& recipe, const FusedStep& step, bool backward) { Winograd(recipe, step, backward).add(); }

}  // namespace tapeline::cuda
