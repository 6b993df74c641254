#include <tapeline/ops.h>

#include "framework/tensor/op_scope.h"
#include "framework/tensor/record.h"
#include "framework/tensor/tape.h"

namespace tapeline {
namespace {

const Op& kSum = register_composite("sum", CastPolicy::Float32);
const Op& kMean = register_composite("mean", CastPolicy::Float32);
const Op& kVar = register_composite("var", CastPolicy::Float32);
const Op& kAmax = register_composite("amax", CastPolicy::Fallthrough);
const Op& kAmin = register_composite("amin", CastPolicy::Fallthrough);
const Op& kArgmax = register_composite("argmax", CastPolicy::Fallthrough);
const Op& kSoftmax = register_composite("softmax", CastPolicy::Float32);
const Op& kLogSoftmax = register_composite("log_softmax", CastPolicy::Float32);

/// One call of a reduction: its input after autocast, and its dimensions, checked and sorted.
struct Call {
  Call(const Op& op, Tensor input, const Shape& given) : x(std::move(input)), scope(op, {&x}) {
    for (const int64_t dim : given) {
      const int index = normalize_dim(op.name(), dim, std::max(x.dim(), 1));
      if (x.dim() > 0) dims.push_back(index);
    }
    if (given.empty()) dims = natural_order(x.dim());
    std::ranges::sort(dims);
    TAPELINE_CHECK(std::ranges::adjacent_find(dims) == dims.end(), "{}: the dimensions {} repeat", op.name(),
                   to_string(given));
  }

  double count() const {
    int64_t result = 1;
    for (const int64_t dim : dims) result *= x.shape()[dim];
    return static_cast<double>(result);
  }

  /// The input in the dtype that it is summed in.
  Tensor widened() const {
    TAPELINE_CHECK(is_floating(x.dtype()), "{}: it needs a floating-point input, not {}", OpScope::label().name,
                   to_string(x.dtype()));
    return x.to(accumulator_dtype(x.dtype()));
  }

  Tensor shaped(const Tensor& result, bool keepdim) const {
    if (keepdim) return result;
    Shape shape = result.shape();
    for (int i = dims.size() - 1; i >= 0; --i) shape.erase(static_cast<int>(dims[i]));
    return result.reshape(shape);
  }

  Tensor x;
  OpScope scope;
  Shape dims;
};

Tensor total(const Tensor& x, const Shape& dims) {
  Tensor result = reduce(x, dims, Primitive::Add, is_floating(x.dtype()) ? x.dtype() : DType::Int64);
  record_gradient(result, {x}, {}, [shape = x.shape()](const Tensor& g, const auto&, const auto&) {
    return std::vector{g.expand(shape)};
  });
  return result;
}

Tensor extremum(const Call& call, Primitive fold, bool keepdim) {
  const Tensor result = reduce(call.x, call.dims, fold, call.x.dtype());
  // Equal extremes share the gradient.
  record_gradient(
      result, {call.x}, {call.x, result}, [dims = call.dims](const Tensor& g, const auto& saved, const auto&) {
        const Tensor chosen = eq(saved[0], saved[1]);
        const Tensor ties = reduce(chosen, dims, Primitive::Add, accumulator_dtype(g.dtype()));
        return std::vector{map({chosen, g, ties}, g.dtype(), [](const Exprs& v) { return v[0] * (v[1] / v[2]); })};
      });
  return call.shaped(result, keepdim);
}

/// The largest value, and the sum of exp(x - largest).
std::pair<Tensor, Tensor> softmax_terms(const Call& call) {
  const Tensor x = call.widened();
  const Tensor largest = reduce(x, call.dims, Primitive::Maximum, x.dtype());
  const Tensor powers = map({x, largest}, x.dtype(), [](const Exprs& v) { return exp(v[0] - v[1]); });
  return {largest, reduce(powers, call.dims, Primitive::Add, x.dtype())};
}

}  // namespace

Tensor sum(const Tensor& x, const Shape& dims, bool keepdim) {
  const Call call(kSum, x, dims);
  return call.shaped(total(call.x, call.dims), keepdim);
}

Tensor mean(const Tensor& x, const Shape& dims, bool keepdim) {
  const Call call(kMean, x, dims);
  return call.shaped((total(call.widened(), call.dims) / call.count()).to(call.x.dtype()), keepdim);
}

Tensor var(const Tensor& x, const Shape& dims, int correction, bool keepdim) {
  const Call call(kVar, x, dims);
  const Tensor wide = call.widened();
  const Tensor squares = square(wide - total(wide.detach(), call.dims) / call.count());
  return call.shaped((total(squares, call.dims) / std::max(0.0, call.count() - correction)).to(call.x.dtype()),
                     keepdim);
}

Tensor amax(const Tensor& x, const Shape& dims, bool keepdim) {
  return extremum({kAmax, x, dims}, Primitive::Maximum, keepdim);
}

Tensor amin(const Tensor& x, const Shape& dims, bool keepdim) {
  return extremum({kAmin, x, dims}, Primitive::Minimum, keepdim);
}

Tensor argmax(const Tensor& x, int dim, bool keepdim) {
  const Call call(kArgmax, x.detach(), {dim});
  const DType index_dtype = call.count() < 0x1p24 ? DType::Float32 : DType::Float64;
  Shape along = Shape::filled(x.dim(), 1);
  for (const int64_t axis : call.dims) along[axis] = x.shape()[axis];
  const Tensor indices = arange(along.product(), index_dtype, x.device()).reshape(along);
  const Tensor largest = reduce(call.x, call.dims, Primitive::Maximum, call.x.dtype());
  const Tensor candidates = map({call.x, largest, indices, call.count()}, index_dtype,
                                [](const Exprs& v) { return where(eq(v[0], v[1]) + ne(v[0], v[0]), v[2], v[3]); });
  return call.shaped(reduce(candidates, call.dims, Primitive::Minimum, index_dtype).to(DType::Int64), keepdim);
}

Tensor softmax(const Tensor& x, int dim) {
  const Call call(kSoftmax, x, {dim});
  if (x.numel() == 0) return call.x.clone();
  const auto [largest, total] = softmax_terms(call);
  Tensor result = map({call.x, largest, total}, call.x.dtype(), [](const Exprs& v) { return exp(v[0] - v[1]) / v[2]; });
  record_gradient(result, {call.x}, {result}, [dims = call.dims](const Tensor& g, const auto& saved, const auto&) {
    const DType wide = accumulator_dtype(g.dtype());
    const Tensor dot =
        reduce(map({saved[0], g}, wide, [](const Exprs& v) { return v[0] * v[1]; }), dims, Primitive::Add, wide);
    return std::vector{map({saved[0], g, dot}, g.dtype(), [](const Exprs& v) { return v[0] * (v[1] - v[2]); })};
  });
  return result;
}

Tensor log_softmax(const Tensor& x, int dim) {
  const Call call(kLogSoftmax, x, {dim});
  if (x.numel() == 0) return call.x.clone();
  const auto [largest, total] = softmax_terms(call);
  Tensor result = map({call.x, largest, log(total)}, call.x.dtype(), [](const Exprs& v) { return v[0] - v[1] - v[2]; });
  record_gradient(result, {call.x}, {result}, [dims = call.dims](const Tensor& g, const auto& saved, const auto&) {
    const Tensor all = reduce(g, dims, Primitive::Add, accumulator_dtype(g.dtype()));
    return std::vector{map({saved[0], g, all}, g.dtype(), [](const Exprs& v) { return v[1] - exp(v[0]) * v[2]; })};
  });
  return result;
}

}  // namespace tapeline
