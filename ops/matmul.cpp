#include <tapeline/ops.h>

#include "framework/cpu/stream.h"
#include "framework/tensor/op_scope.h"
#include "framework/tensor/record.h"
#include "ops/cpu/product.h"

namespace tapeline {
namespace {

std::vector<TensorSpec> product_shape(const std::vector<TensorSpec>& inputs, const Options& /*options*/) {
  const Shape& a = inputs[0].shape;
  const Shape& b = inputs[1].shape;
  TAPELINE_CHECK(a.size() == 3 && b.size() == 3 && a[0] == b[0] && a[2] == b[1], "matmul: cannot multiply {} by {}",
                 to_string(a), to_string(b));
  TAPELINE_CHECK(is_floating(inputs[0].dtype) && inputs[0].dtype == inputs[1].dtype,
                 "matmul: it needs floating-point inputs, not {}", to_string(inputs[0].dtype));
  return {{{a[0], a[1], b[2]}, inputs[0].dtype}};
}

std::vector<Tensor> product_gradient(const GradientCall& call) {
  return {call.needed[0] ? matmul(call.gradient, call.inputs[1].transpose(1, 2)) : Tensor(),
          call.needed[1] ? matmul(call.inputs[0].transpose(1, 2), call.gradient) : Tensor()};
}

/// [B, M, K] times [B, K, N].
const Op& kMatmul = register_op({
    .name = "matmul",
    .arity = 2,
    .cast_policy = CastPolicy::Lower,
    .deterministic = true,
    .shape_rule = product_shape,
    .gradient = product_gradient,
});

const Op& kLinear = register_composite("linear", CastPolicy::Lower);

template <class T>
void matmul_on_cpu(const cpu::StreamCall& call) {
  const int64_t batch = call.inputs[0].shape()[0];
  const int64_t rows = call.inputs[0].shape()[1];
  const int64_t depth = call.inputs[0].shape()[2];
  const int64_t columns = call.inputs[1].shape()[2];
  const int64_t stride = cpu::padded_stride(columns);
  const cpu::Scratch<T> right(batch * depth * stride);
  cpu::parallel_ranges(batch * depth, cpu::kStreamGrain / stride, [&](int64_t begin, int64_t end) {
    cpu::Reader<T> reader(call, 1);
    std::fill(&right[begin * stride], &right[end * stride], T(0));
    for (int64_t row = begin; row < end; ++row) reader.read(row * columns, columns, &right[row * stride]);
  });

  constexpr int64_t kBlockRows = 48;
  const int64_t blocks = divide_up(rows, kBlockRows);
  cpu::parallel_for(batch * blocks, [&](int64_t task) {
    const int64_t first = task / blocks * rows + task % blocks * kBlockRows;
    const int64_t count = std::min(kBlockRows, rows - task % blocks * kBlockRows);
    cpu::Reader<T> reader(call, 0);
    cpu::Writer<T> writer(call, 0);
    const cpu::Scratch<T> left(count * depth);
    const cpu::Scratch<T> result(count * stride);
    cpu::Product<T> product{.rows = count,
                            .columns = columns,
                            .a_row_stride = depth,
                            .b_stride = stride,
                            .c = result.data(),
                            .c_stride = stride};
    product.add(reader.view(first * depth, count * depth, left.data()), &right[task / blocks * depth * stride], depth);
    cpu::multiply(product);
    for (int64_t row = 0; row < count; ++row) writer.write((first + row) * columns, columns, &result[row * stride]);
  });
}

[[maybe_unused]] const auto& kMatmulOnCpu =
    cpu::stream_kernels().add("matmul", {matmul_on_cpu<float>, matmul_on_cpu<double>});

Shape without_last_two(const Shape& shape) { return Shape(std::span(shape.begin(), shape.end() - 2)); }

Shape followed_by(Shape shape, const Shape& more) {
  for (const int64_t size : more) shape.push_back(size);
  return shape;
}

}  // namespace

Tensor matmul(const Tensor& a, const Tensor& b) {
  Tensor left = a;
  Tensor right = b;
  const OpScope scope(kMatmul, {&left, &right});
  TAPELINE_CHECK(a.dim() > 0 && b.dim() > 0 && a.size(-1) == b.size(b.dim() == 1 ? 0 : -2),
                 "matmul: cannot multiply {} by {}", to_string(a.shape()), to_string(b.shape()));
  if (b.dim() == 1) return matmul(left, right.unsqueeze(1)).squeeze(-1);
  if (a.dim() == 1) return matmul(left.unsqueeze(0), right).squeeze(-2);

  const DType dtype = promote(left.dtype(), right.dtype());
  const Shape batch = broadcast_shapes("matmul", without_last_two(a.shape()), without_last_two(b.shape()));
  const Shape result = followed_by(batch, {a.size(-2), b.size(-1)});
  // One right matrix makes the whole left batch one tall matrix.
  if (b.dim() == 2)
    return kMatmul({left.to(dtype).flatten(0, -2).unsqueeze(0), right.to(dtype).unsqueeze(0)}).reshape(result);
  const auto batched = [&](const Tensor& x) {
    const Shape matrix = x.shape().from(x.dim() - 2);
    return x.to(dtype).expand(followed_by(batch, matrix)).reshape(followed_by({batch.product()}, matrix));
  };
  return kMatmul({batched(left), batched(right)}).reshape(result);
}

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  Tensor input = x;
  Tensor matrix = weight;
  Tensor shift = bias;
  const OpScope scope(kLinear, {&input, &matrix, &shift});
  TAPELINE_CHECK(weight.dim() == 2 && x.dim() > 0 && x.size(-1) == weight.size(1),
                 "linear: the input {} does not go with the weight {}", to_string(x.shape()),
                 to_string(weight.shape()));
  const Tensor product = matmul(input, matrix.transpose(0, 1));
  return shift.defined() ? product + shift : product;
}

}  // namespace tapeline
