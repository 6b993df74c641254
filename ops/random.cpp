#include <tapeline/math.h>
#include <tapeline/ops.h>
#include <tapeline/random.h>

#include "framework/cpu/stream.h"
#include "framework/tensor/op_scope.h"
#include "framework/tensor/record.h"
#include "ops/cpu/row_loops.h"

namespace tapeline {
namespace {

/// Its one input is the int64 key. Element i is word i % 4 of Philox's block i / 4.
const Op& kUniform = register_op({
    .name = "uniform",
    .deterministic = true,
    .options = {{"shape", Shape()}},
    .shape_rule =
        [](const std::vector<TensorSpec>& inputs, const Options& options) {
          TAPELINE_CHECK(inputs[0].dtype == DType::Int64 && inputs[0].shape.empty(),
                         "uniform: its key must be one int64");
          return std::vector<TensorSpec>{{options.integers("shape")}};
        },
});

void uniform_on_cpu(const cpu::StreamCall& call) {
  const auto key = static_cast<uint64_t>(*call.direct<int64_t>(call.inputs[0]));
  constexpr int64_t kRun = 2048;
  cpu::parallel_ranges(call.outputs[0].shape().product(), 8 * kRun, [&](int64_t begin, int64_t end) {
    cpu::Writer<float> writer(call, 0);
    const cpu::Scratch<float> values(kRun);
    for (; begin < end; begin += kRun) {
      const int64_t count = std::min(kRun, end - begin);
      cpu::fill_uniform(values.data(), key, begin / 4, divide_up(count, 4));
      writer.write(begin, count, values.data());
    }
  });
}

[[maybe_unused]] const auto& kUniformOnCpu = cpu::stream_kernels().add("uniform", {uniform_on_cpu, nullptr});

const Op& kDropout = register_op({
    .name = "dropout",
    .arity = 3,
    .expression = [](const Exprs& x, const Options&) { return where(x[1], x[0] * x[2], 0); },
    .derivative =
        [](const Exprs& x, const Expr& g, const Options&) {
          return Exprs{where(x[1], g * x[2], 0), 0, where(x[1], g * x[0], 0)};
        },
});

Tensor uniform(const Shape& shape, const Device& device) {
  const std::vector key{static_cast<int64_t>(current_random_stream().bits64())};
  return kUniform({Tensor::from(key, {}, device)}, {{"shape", shape}});
}

}  // namespace

Tensor rand(const Shape& shape, DType dtype, const Device& device) {
  const OpScope scope("rand");
  TAPELINE_CHECK(is_floating(dtype), "rand: it needs a floating-point dtype, not {}", to_string(dtype));
  // On a grid that the dtype holds, so that rounding cannot reach 1.
  const double steps = dtype == DType::BFloat16 ? 0x1p8 : dtype == DType::Float16 ? 0x1p11 : 0x1p24;
  return map({uniform(shape, device)}, dtype, [&](const Exprs& u) { return floor(u[0] * steps) * (1 / steps); });
}

Tensor randn(const Shape& shape, DType dtype, const Device& device) {
  const OpScope scope("randn");
  TAPELINE_CHECK(is_floating(dtype), "randn: it needs a floating-point dtype, not {}", to_string(dtype));
  return map({uniform(shape, device), uniform(shape, device)}, dtype,
             [](const Exprs& u) { return sqrt(-2 * log(1 - u[0])) * cos(2 * math::kPi * u[1]); });
}

Tensor dropout(const Tensor& x, double probability, bool training) {
  TAPELINE_CHECK(probability >= 0 && probability <= 1, "dropout: the probability {} is not from 0 to 1", probability);
  if (!training || probability == 0) return x;
  Tensor input = x;
  const OpScope scope(kDropout, {&input});
  const Shape order = layout_of(x).memory_order();
  const Tensor draws = uniform(layout_of(x).permuted(order).shape, x.device()).permute(inverse_order(order));
  return kDropout({input, ge(draws, probability), probability < 1 ? 1 / (1 - probability) : 0.0});
}

}  // namespace tapeline
