// Matrix products, with broadcasting over the batch.

#include <tapeline/kernels.h>

#include "ops/define.h"

namespace tapeline {
namespace {

Shape without_last_two(const Shape& shape) { return Shape(std::span(shape.begin(), shape.end() - 2)); }

Shape followed_by(Shape shape, const Shape& more) {
  for (const int64_t size : more) shape.push_back(size);
  return shape;
}

extern const Op& kMatmul;

/// Whether the CPU, whose kernels read rows, should take x's matrices as their transposes.
bool lies_by_columns(const Tensor& x) {
  const Shape& strides = layout_of(x).strides;
  return x.device().type == "cpu" && x.size(-2) > 1 && x.size(-1) > 1 && strides[x.dim() - 2] == 1 &&
         strides.back() > 1;
}

Tensor batched_product(const Tensor& a, const Tensor& b) {
  const Transposes transposes{lies_by_columns(a), lies_by_columns(b)};
  const auto turned = [](const Tensor& x, bool turns) { return turns ? x.detach().transpose(1, 2) : x; };
  Tensor result = launch(kMatmul, {turned(a, transposes.left), turned(b, transposes.right)},
                         {{{a.size(0), a.size(1), b.size(2)}, a.dtype()}}, Attributes(transposes))[0];
  record_gradient(result, {a, b}, {a, b}, [transposes](const Tensor& g, const auto& saved, const auto& needed) {
    // Each gradient lies as its factor does, which gives the same bits.
    const auto times = [](const Tensor& a, const Tensor& b, bool by_columns) {
      return by_columns ? batched_product(b.transpose(1, 2), a.transpose(1, 2)).transpose(1, 2) : batched_product(a, b);
    };
    return std::vector{needed[0] ? times(g, saved[1].transpose(1, 2), transposes.left) : Tensor(),
                       needed[1] ? times(saved[0].transpose(1, 2), g, transposes.right) : Tensor()};
  });
  return result;
}

Tensor product(Inputs inputs, const Options& /*options*/) {
  const DType dtype = promote(inputs[0].dtype(), inputs[1].dtype());
  const Tensor a = inputs[0].to(dtype), b = inputs[1].to(dtype);
  TAPELINE_CHECK(a.dim() > 0 && b.dim() > 0 && a.size(-1) == b.size(b.dim() == 1 ? 0 : -2),
                 "matmul: cannot multiply {} by {}", to_string(a.shape()), to_string(b.shape()));
  TAPELINE_CHECK(is_floating(dtype), "matmul: it needs floating-point inputs, not {}", to_string(dtype));
  if (b.dim() == 1) return matmul(a, b.unsqueeze(1)).squeeze(-1);
  if (a.dim() == 1) return matmul(a.unsqueeze(0), b).squeeze(-2);

  const Shape batch = broadcast_shapes("matmul", without_last_two(a.shape()), without_last_two(b.shape()));
  const Shape result = followed_by(batch, {a.size(-2), b.size(-1)});
  // One right matrix makes the whole left batch one tall matrix.
  if (b.dim() == 2) return batched_product(a.flatten(0, -2).unsqueeze(0), b.unsqueeze(0)).reshape(result);
  const auto batched = [&](const Tensor& x) {
    // Where joining the batch takes a copy, that keeps the order of each matrix.
    const int first = lies_by_columns(x) ? -2 : -1;
    const Tensor rows = x.transpose(first, -1);
    const Shape matrix = rows.shape().from(x.dim() - 2);
    return rows.expand(followed_by(batch, matrix)).reshape(followed_by({batch.product()}, matrix)).transpose(first, -1);
  };
  const Tensor left = batched(a);
  return batched_product(left, batched(b)).reshape(result);
}

Tensor affine(Inputs inputs, const Options& /*options*/) {
  const Tensor &x = inputs[0], &weight = inputs[1], &bias = inputs[2];
  TAPELINE_CHECK(weight.dim() == 2 && x.dim() > 0 && x.size(-1) == weight.size(1),
                 "linear: the input {} does not go with the weight {}", to_string(x.shape()),
                 to_string(weight.shape()));
  const Tensor y = matmul(x, weight.transpose(0, 1));
  return bias.defined() ? y + bias : y;
}

const Op& kMatmul = define_op({.name = "matmul", .arity = 2, .cast_policy = CastPolicy::Lower}, product);
const Op& kLinear =
    define_op({.name = "linear", .arity = 3, .cast_policy = CastPolicy::Lower, .optional_inputs = 1}, affine);

}  // namespace

Tensor matmul(const Tensor& a, const Tensor& b) { return kMatmul({a, b}); }
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias) { return kLinear({x, weight, bias}); }

}  // namespace tapeline
