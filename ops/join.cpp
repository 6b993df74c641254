// Ops that only move elements: cat, stack, split, roll, pad, flip and pixel_shuffle.

#include <numeric>

#include "ops/define.h"

namespace tapeline {
namespace {

// Each part is a copy into a slice of the result, which the fuser hands to the kernel that makes the part.
Tensor concatenate(Inputs parts, const Options& options) {
  TAPELINE_CHECK(!parts.empty(), "cat: it needs at least one tensor");
  const int dim = normalize_dim("cat", whole_number(options, "dim"), parts[0].dim());
  Shape shape = parts[0].shape();
  DType dtype = parts[0].dtype();
  std::vector<int64_t> ends;
  for (const Tensor& part : parts) {
    if (part.dim() == shape.size()) shape[dim] = part.size(dim);
    TAPELINE_CHECK(part.shape() == shape, "cat: the shapes {} and {} differ outside dimension {}",
                   to_string(parts[0].shape()), to_string(part.shape()), dim);
    ends.push_back((ends.empty() ? 0 : ends.back()) + part.size(dim));
    dtype = promote(dtype, part.dtype());
  }
  shape[dim] = ends.back();
  const Tensor& largest =
      *std::ranges::max_element(parts, {}, [](const Tensor& part) { return layout_of(part).distinct_count(); });
  Tensor result = allocate_tensor(Layout::dense(shape, dtype, layout_of(largest).memory_order()), engine_of(largest));
  const auto slice_of = [dim, ends](const Tensor& whole, size_t i) {
    return whole.slice(dim, i == 0 ? 0 : ends[i - 1], ends[i]);
  };
  for (size_t i = 0; i < parts.size(); ++i) copy_into(slice_of(result, i), parts[i], Write::Fresh);
  record_gradient(result, parts, {}, [slice_of](const Tensor& g, const auto&, const auto& needed) {
    std::vector<Tensor> gradients(needed.size());
    for (size_t i = 0; i < needed.size(); ++i) gradients[i] = slice_of(g, i);
    return gradients;
  });
  return result;
}

/// Views, whose gradients are joined at once. Those of plain slices would each be filled up with zeros and then added.
std::vector<Tensor> cut(const Tensor& x, int dim, const std::vector<double>& sizes) {
  const auto is_count = [](double size) { return size >= 0 && size == std::floor(size); };
  TAPELINE_CHECK(
      std::ranges::all_of(sizes, is_count) && std::accumulate(sizes.begin(), sizes.end(), 0.0) == x.size(dim),
      "{}: the sizes do not add up to the {} of dimension {}", OpScope::label().name, x.size(dim), dim);
  std::vector<Tensor> parts;
  std::vector<Shape> shapes;
  int64_t end = 0;
  for (const double size : sizes) {
    const int64_t start = std::exchange(end, end + static_cast<int64_t>(size));
    shapes.push_back(parts.emplace_back(x.detach().slice(dim, start, end)).shape());
  }
  record_joint_gradient(parts, {x}, {}, [dim, shapes](std::vector<Tensor> gradients, const auto&, const auto&) {
    const Tensor any = gradients.back();
    gradients.resize(shapes.size());
    for (size_t i = 0; i < shapes.size(); ++i) {
      if (!gradients[i].defined()) gradients[i] = zeros({}, any.dtype(), any.device()).expand(shapes[i]);
    }
    return std::vector{cat(gradients, dim)};
  });
  return parts;
}

int cut_dim(const Tensor& x, const Options& options) {
  return normalize_dim(OpScope::label().name, whole_number(options, "dim"), x.dim());
}

/// Parts of one size, but for a shorter last one.
std::vector<double> even_sizes(double length, double size) {
  TAPELINE_CHECK(std::isfinite(size) && size >= (length == 0 ? 0 : 1), "split: it cannot cut parts of size {}", size);
  std::vector<double> sizes(length == 0 ? 1 : static_cast<size_t>(std::ceil(length / size)), size);
  sizes.back() = length - size * static_cast<double>(sizes.size() - 1);
  return sizes;
}

std::vector<Tensor> split_of(Inputs x, const Options& options) {
  const int dim = cut_dim(x[0], options);
  const std::vector<double> sizes = options.numbers("sizes");
  return cut(x[0], dim, sizes.size() == 1 ? even_sizes(static_cast<double>(x[0].size(dim)), sizes[0]) : sizes);
}

std::vector<Tensor> chunks_of(Inputs x, const Options& options) {
  const int dim = cut_dim(x[0], options);
  const int64_t count = whole_number(options, "chunks");
  TAPELINE_CHECK(count > 0, "chunk: it cannot make {} chunks", count);
  const auto length = static_cast<double>(x[0].size(dim));
  return cut(x[0], dim, length == 0 ? std::vector<double>(count) : even_sizes(length, std::ceil(length / count)));
}

Tensor rolled(Inputs inputs, const Options& options) {
  const Shape shifts = options.integers("shifts"), dims = options.integers("dims");
  TAPELINE_CHECK(shifts.size() == std::max(dims.size(), 1), "roll: the shifts {} do not go with the dimensions {}",
                 to_string(shifts), to_string(dims));
  Tensor x = dims.empty() ? inputs[0].flatten() : inputs[0];
  for (int i = 0; i < shifts.size(); ++i) {
    const int dim = dims.empty() ? 0 : normalize_dim("roll", dims[i], x.dim());
    const int64_t size = x.size(dim), wrapped = size == 0 ? 0 : (shifts[i] % size + size) % size;
    const std::vector<Tensor> parts = cut(x, dim, {static_cast<double>(size - wrapped), static_cast<double>(wrapped)});
    x = cat({parts[1], parts[0]}, dim);
  }
  return x.reshape(inputs[0].shape());
}

constexpr std::array<std::string_view, 3> kPadModes{"constant", "reflect", "replicate"};

/// What padding puts before or after x.
Tensor border_of(const Tensor& x, int dim, int64_t width, bool after, PadMode mode, double value) {
  Shape shape = x.shape();
  shape[dim] = std::max<int64_t>(width, 0);
  if (mode == PadMode::Constant || width <= 0) return full({}, value, x.dtype(), x.device()).expand(shape);
  const int64_t size = x.size(dim);
  TAPELINE_CHECK(size > (mode == PadMode::Reflect ? width : 0),
                 "pad: it cannot {} {} elements of a dimension of size {}", kPadModes[static_cast<int>(mode)], width,
                 size);
  if (mode == PadMode::Replicate) return x.slice(dim, after ? size - 1 : 0, after ? size : 1).expand(shape);
  return flip(after ? x.slice(dim, size - 1 - width, size - 1) : x.slice(dim, 1, width + 1), {dim});
}

Tensor padded(Inputs inputs, const Options& options) {
  const Tensor& x = inputs[0];
  const Shape amounts = options.integers("amounts");
  const auto mode = PadMode(choice(options, "mode", kPadModes));
  Tensor result = x;
  TAPELINE_CHECK(amounts.size() % 2 == 0 && amounts.size() <= 2 * x.dim(),
                 "pad: {} are not pairs of amounts for the shape {}", to_string(amounts), to_string(x.shape()));
  for (int pair = 0; pair < amounts.size() / 2; ++pair) {
    const int dim = x.dim() - 1 - pair;
    const int64_t before = amounts[2 * pair];
    const int64_t after = amounts[2 * pair + 1];
    const int64_t start = std::max<int64_t>(-before, 0);
    const int64_t end = x.size(dim) + std::min<int64_t>(after, 0);
    TAPELINE_CHECK(start <= end, "pad: {} crops more than the shape {} has", to_string(amounts), to_string(x.shape()));
    const Tensor kept = end - start < x.size(dim) ? result.slice(dim, start, end) : result;
    const auto border = [&](int64_t width, bool is_after) {
      return border_of(result, dim, width, is_after, mode, options.number("value"));
    };
    result = before > 0 || after > 0 ? cat({border(before, false), kept, border(after, true)}, dim) : kept;
  }
  return result.shares_storage(x) ? result.clone() : result;
}

Tensor shuffled(Inputs inputs, const Options& options) {
  const Tensor& x = inputs[0];
  const int64_t factor = whole_number(options, "factor"), dims = whole_number(options, "spatial_dims");
  const int channel = x.dim() - 1 - static_cast<int>(dims);
  TAPELINE_CHECK(dims >= 1 && dims <= 3 && channel >= 0 && factor > 0 && factor < 1 << 20,
                 "pixel_shuffle: it cannot enlarge {} spatial dimensions of {} by {}", dims, to_string(x.shape()),
                 factor);
  const int64_t block = Shape::filled(static_cast<int>(dims), factor).product();
  TAPELINE_CHECK(x.size(channel) % block == 0, "pixel_shuffle: {} channels are no multiple of {}", x.size(channel),
                 block);

  // From [batch, C, factors..., sizes...] to [batch, size, factor, size, factor, ..., C], which is channels-last.
  Shape result(std::span(x.shape().begin(), channel));
  Shape split{result.product(), x.size(channel) / block}, order{0};
  for (int dim = 0; dim < dims; ++dim) split.push_back(factor);
  for (int dim = 0; dim < dims; ++dim) {
    split.push_back(x.size(channel + 1 + dim));
    order.push_back(2 + dims + dim);
    order.push_back(2 + dim);
    result.push_back(split.back() * factor);
  }
  order.push_back(1);
  result.push_back(split[1]);
  const Tensor moved = x.reshape(split).permute(order).contiguous().reshape(result).movedim(-1, channel);
  return moved.shares_storage(x) ? moved.clone() : moved;
}

Tensor mirrored(Inputs inputs, const Options& options) {
  const Tensor& x = inputs[0];
  const Shape dims = options.integers("dims");
  Layout layout = layout_of(x);
  std::array<bool, Shape::kMaxRank> flipped{};
  for (const int64_t given : dims) {
    const int dim = normalize_dim("flip", given, x.dim());
    TAPELINE_CHECK(!flipped[dim], "flip: the dimensions {} repeat", to_string(dims));
    flipped[dim] = true;
    layout = layout.sliced(dim, std::max<int64_t>(x.size(dim) - 1, 0), x.size(dim), -1);
  }
  Tensor result = restrided(x, layout).clone();
  record_gradient(result, {x}, {},
                  [dims](const Tensor& g, const auto&, const auto&) { return std::vector{flip(g, dims)}; });
  return result;
}

const Op& kCat =
    define_op({.name = "cat", .arity = -1, .cast_policy = CastPolicy::Promote, .options = {{"dim", 0}}}, concatenate);
const Op& kSplit = define_op({.name = "split", .options = {{"sizes", Shape{1}}, {"dim", 0}}, .composition = split_of});
const Op& kChunk = define_op({.name = "chunk", .options = {{"chunks", 2}, {"dim", 0}}, .composition = chunks_of});
const Op& kRoll = define_op({.name = "roll", .options = {{"shifts", Shape{0}}, {"dims", Shape()}}}, rolled);
const Op& kPad =
    define_op({.name = "pad", .options = {{"amounts", Shape()}, {"value", 0}, {"mode", "constant"}}}, padded);
const Op& kPixelShuffle =
    define_op({.name = "pixel_shuffle", .options = {{"factor", 2}, {"spatial_dims", 2}}}, shuffled);
const Op& kFlip = define_op({.name = "flip", .options = {{"dims", Shape()}}}, mirrored);

}  // namespace

Tensor cat(const std::vector<Tensor>& tensors, int dim) {
  return kCat(std::vector<Operand>(tensors.begin(), tensors.end()), {{"dim", dim}});
}

Tensor stack(const std::vector<Tensor>& tensors, int dim) {
  std::vector<Tensor> parts;
  parts.reserve(tensors.size());
  for (const Tensor& tensor : tensors) parts.push_back(tensor.unsqueeze(dim));
  return cat(parts, dim);
}

std::vector<Tensor> split(const Tensor& x, int64_t size, int dim) { return split(x, std::vector{size}, dim); }

std::vector<Tensor> split(const Tensor& x, const std::vector<int64_t>& sizes, int dim) {
  return kSplit.call({x}, {{"sizes", std::vector<double>(sizes.begin(), sizes.end())}, {"dim", dim}});
}

std::vector<Tensor> chunk(const Tensor& x, int64_t chunks, int dim) {
  return kChunk.call({x}, {{"chunks", chunks}, {"dim", dim}});
}

Tensor roll(const Tensor& x, const Shape& shifts, const Shape& dims) {
  return kRoll({x}, {{"shifts", shifts}, {"dims", dims}});
}

Tensor pad(const Tensor& x, const Shape& amounts, double value) {
  return kPad({x}, {{"amounts", amounts}, {"value", value}});
}

Tensor pad(const Tensor& x, const Shape& amounts, PadMode mode) {
  return kPad({x}, {{"amounts", amounts}, {"mode", std::string(kPadModes[static_cast<int>(mode)])}});
}

Tensor flip(const Tensor& x, const Shape& dims) { return kFlip({x}, {{"dims", dims}}); }

Tensor pixel_shuffle(const Tensor& x, int64_t factor, int spatial_dims) {
  return kPixelShuffle({x}, {{"factor", factor}, {"spatial_dims", spatial_dims}});
}

}  // namespace tapeline
