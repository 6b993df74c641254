// Sums, means and extremes over dimensions, and softmax.

#include "ops/define.h"

namespace tapeline {
namespace {

/// A reduction's input, and its dimensions, checked and sorted.
struct Reduced {
  Reduced(Inputs inputs, const Options& options) : x(inputs[0]), keepdim(options.flag("keepdim")) {
    const std::string_view op = OpScope::label().name;
    const Shape given = options.has("dim") ? Shape{whole_number(options, "dim")} : options.integers("dims");
    for (const int64_t dim : given) {
      const int index = normalize_dim(op, dim, std::max(x.dim(), 1));
      if (x.dim() > 0) dims.push_back(index);
    }
    if (given.empty()) dims = natural_order(x.dim());
    std::ranges::sort(dims);
    TAPELINE_CHECK(std::ranges::adjacent_find(dims) == dims.end(), "{}: the dimensions {} repeat", op,
                   to_string(given));
    for (const int64_t dim : dims) count *= static_cast<double>(x.shape()[dim]);
  }

  /// The input in the dtype that it is summed in.
  Tensor widened() const {
    TAPELINE_CHECK(is_floating(x.dtype()), "{}: it needs a floating-point input, not {}", OpScope::label().name,
                   to_string(x.dtype()));
    return x.to(accumulator_dtype(x.dtype()));
  }

  Tensor shaped(const Tensor& result) const {
    if (keepdim) return result;
    Shape shape = result.shape();
    for (int i = dims.size() - 1; i >= 0; --i) shape.erase(static_cast<int>(dims[i]));
    return result.reshape(shape);
  }

  Tensor x;
  bool keepdim;
  Shape dims;
  double count = 1;
};

Tensor total(const Tensor& x, const Shape& dims) {
  return taped_sum(x, dims, is_floating(x.dtype()) ? x.dtype() : DType::Int64);
}

Tensor sum_of(const Reduced& r, const Options& /*options*/) { return r.shaped(total(r.x, r.dims)); }

Tensor mean_of(const Reduced& r, const Options& /*options*/) {
  return r.shaped((total(r.widened(), r.dims) / r.count).to(r.x.dtype()));
}

Tensor variance_of(const Reduced& r, const Options& options) {
  const Tensor wide = r.widened();
  // A large mean is rounded by more than a small spread can bear, so what is left of it is taken off as well.
  const Tensor offsets = wide.detach() - total(wide.detach(), r.dims) / r.count;
  const Tensor centred = offsets - total(offsets, r.dims) / r.count, squares = square(centred);
  // The centred values add up to zero, so the mean plays a part only from the second derivative on.
  record_gradient(squares, {wide}, {centred, wide}, [dims = r.dims](const Tensor& g, const auto& saved, const auto&) {
    const Tensor x = grad_enabled() ? in_place_of(saved[1] - mean(saved[1], dims, true), saved[0]) : saved[0];
    return std::vector{taped_map({x, g}, g.dtype(), [](Arg x, Arg g) { return 2 * x * g; })};
  });
  return r.shaped((total(squares, r.dims) / std::max(0.0, r.count - options.number("correction"))).to(r.x.dtype()));
}

template <Primitive Fold>
Tensor extremum_of(const Reduced& r, const Options& /*options*/) {
  const Tensor result = reduce(r.x, r.dims, Fold, r.x.dtype());
  // Equal extremes share the gradient.
  record_gradient(result, {r.x}, {r.x, result}, [dims = r.dims](const Tensor& g, const auto& saved, const auto&) {
    const Tensor chosen = eq(saved[0], saved[1]);
    const Tensor ties = reduce(chosen, dims, Primitive::Add, accumulator_dtype(g.dtype()));
    return std::vector{
        taped_map({chosen, g, ties}, g.dtype(), [](Arg chosen, Arg g, Arg ties) { return chosen * (g / ties); })};
  });
  return r.shaped(result);
}

Tensor argmax_of(const Reduced& r, const Options& /*options*/) {
  const DType index_dtype = r.count < 0x1p24 ? DType::Float32 : DType::Float64;
  Shape along = Shape::filled(r.x.dim(), 1);
  for (const int64_t axis : r.dims) along[axis] = r.x.shape()[axis];
  const Tensor indices = arange(along.product(), index_dtype, r.x.device()).reshape(along);
  const Tensor largest = reduce(r.x, r.dims, Primitive::Maximum, r.x.dtype());
  const Tensor candidates =
      map({r.x, largest, indices, r.count}, index_dtype,
          [](Arg x, Arg largest, Arg index, Arg end) { return where(eq(x, largest) + ne(x, x), index, end); });
  return r.shaped(reduce(candidates, r.dims, Primitive::Minimum, index_dtype).to(DType::Int64));
}

struct SoftmaxTerms {
  explicit SoftmaxTerms(const Reduced& r) {
    const Tensor x = r.widened();
    largest = reduce(x, r.dims, Primitive::Maximum, x.dtype());
    powers = map({x, largest}, x.dtype(), [](Arg x, Arg largest) { return exp(x - largest); });
    total = reduce(powers, r.dims, Primitive::Add, x.dtype());
  }

  Tensor largest, powers, total;
};

Tensor softmax_of(const Reduced& r, const Options& /*options*/) {
  if (r.x.numel() == 0) return r.x.clone();
  const auto [largest, powers, total] = SoftmaxTerms(r);
  // Dividing in place stores the powers, which the planner would otherwise compute twice.
  map_into(powers, {powers, total}, positional<2>([](Arg power, Arg total) { return power / total; }), Write::InPlace);
  Tensor y = powers.to(r.x.dtype());
  record_gradient(y, {r.x}, {y}, [dims = r.dims](const Tensor& g, const auto& saved, const auto&) {
    const DType wide = accumulator_dtype(g.dtype());
    const Tensor dot = taped_sum(taped_map({saved[0], g}, wide, std::multiplies()), dims, wide);
    return std::vector{taped_map({saved[0], g, dot}, g.dtype(), [](Arg y, Arg g, Arg dot) { return y * (g - dot); })};
  });
  return y;
}

Tensor log_softmax_of(const Reduced& r, const Options& /*options*/) {
  if (r.x.numel() == 0) return r.x.clone();
  const auto [largest, powers, total] = SoftmaxTerms(r);
  Tensor y = map({r.x, largest, log(total)}, r.x.dtype(),
                 [](Arg x, Arg largest, Arg log_total) { return x - largest - log_total; });
  record_gradient(y, {r.x}, {y}, [dims = r.dims](const Tensor& g, const auto& saved, const auto&) {
    const Tensor all = taped_sum(g, dims, accumulator_dtype(g.dtype()));
    return std::vector{
        taped_map({saved[0], g, all}, g.dtype(), [](Arg y, Arg g, Arg all) { return g - exp(y) * all; })};
  });
  return y;
}

const Op& reduction(const char* name, CastPolicy policy, Tensor (*result)(const Reduced&, const Options&),
                    const Options& defaults = {{"dims", Shape()}, {"keepdim", false}}) {
  const auto composition = [result](Inputs x, const Options& options) {
    return std::vector{result({x, options}, options)};
  };
  return define_op({.name = name, .cast_policy = policy, .options = defaults, .composition = composition});
}

const Op& kSum = reduction("sum", CastPolicy::Float32, sum_of);
const Op& kMean = reduction("mean", CastPolicy::Float32, mean_of);
const Op& kVar =
    reduction("var", CastPolicy::Float32, variance_of, {{"dims", Shape()}, {"correction", 1}, {"keepdim", false}});
const Op& kAmax = reduction("amax", CastPolicy::Fallthrough, extremum_of<Primitive::Maximum>);
const Op& kAmin = reduction("amin", CastPolicy::Fallthrough, extremum_of<Primitive::Minimum>);
const Op& kArgmax = reduction("argmax", CastPolicy::Fallthrough, argmax_of, {{"dim", 1}, {"keepdim", false}});
const Op& kSoftmax = reduction("softmax", CastPolicy::Float32, softmax_of, {{"dim", 1}});
const Op& kLogSoftmax = reduction("log_softmax", CastPolicy::Float32, log_softmax_of, {{"dim", 1}});

Options along(const Shape& dims, bool keepdim) { return {{"dims", dims}, {"keepdim", keepdim}}; }

}  // namespace

Tensor sum(const Tensor& x, const Shape& dims, bool keepdim) { return kSum({x}, along(dims, keepdim)); }
Tensor mean(const Tensor& x, const Shape& dims, bool keepdim) { return kMean({x}, along(dims, keepdim)); }
Tensor amax(const Tensor& x, const Shape& dims, bool keepdim) { return kAmax({x}, along(dims, keepdim)); }
Tensor amin(const Tensor& x, const Shape& dims, bool keepdim) { return kAmin({x}, along(dims, keepdim)); }
Tensor argmax(const Tensor& x, int dim, bool keepdim) { return kArgmax({x}, {{"dim", dim}, {"keepdim", keepdim}}); }
Tensor softmax(const Tensor& x, int dim) { return kSoftmax({x}, {{"dim", dim}}); }
Tensor log_softmax(const Tensor& x, int dim) { return kLogSoftmax({x}, {{"dim", dim}}); }

Tensor var(const Tensor& x, const Shape& dims, int correction, bool keepdim) {
  return kVar({x}, {{"dims", dims}, {"correction", correction}, {"keepdim", keepdim}});
}

}  // namespace tapeline
