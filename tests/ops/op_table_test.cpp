#include <tapeline/op_check.h>

#include <tapeline/random.h>

#include "framework/autograd/tape.h"
#include "tests/framework/outside_device.h"
#include "tests/framework/support.h"

namespace tapeline {
namespace {

class OpTable : public testing::TestWithParam<size_t> {};

TEST_P(OpTable, PassesEveryCheck) {
  std::string failures;
  for (const std::string& failure : check_op(op_table()[GetParam()])) failures += failure + "\n";
  EXPECT_TRUE(failures.empty()) << failures;
}

// A gradient is a function like any other, so differences can judge its own. The sine makes it depend on the result.
TEST_P(OpTable, HasARightSecondDerivative) {
  const OpCase& op = op_table()[GetParam()];
  if (!op.differentiable || op.name == "cast" || std::ranges::count(op.dtypes, DType::Float64) == 0) return;
  const RandomScope random(RandomStream(1, "second derivative"));
  std::vector<Tensor> inputs;
  for (const auto& [shape, low, high, fixed_dtype, requires_grad] : op.samples[0]) {
    const bool is_whole = fixed_dtype && !is_floating(*fixed_dtype);
    const Tensor drawn = low + rand(shape, DType::Float64) * (high - low + (is_whole ? 1 : 0));
    inputs.push_back((is_whole ? floor(drawn) : drawn).to(fixed_dtype.value_or(DType::Float64)));
    inputs.back().set_requires_grad(requires_grad && !fixed_dtype);
  }
  const auto gradients = [&](std::vector<Tensor> x) {
    const ScopedValue on_tape(taping, true);
    std::vector<Tensor> wanted, flat;
    for (size_t i = 0; i < x.size(); ++i) {
      if (inputs[i].requires_grad()) wanted.push_back(x[i].set_requires_grad());
    }
    const Tensor result = sum(sin(op.call(x) + 0.3));
    for (const Tensor& each : grad({result}, wanted, {.create_graph = true, .allow_unused = true})) {
      if (each.defined()) flat.push_back(each.flatten());
    }
    return cat(flat);
  };
  if (std::ranges::none_of(inputs, &Tensor::requires_grad)) return;
  EXPECT_THAT(gradcheck(gradients, inputs, {.max_elements = 6}), testing::IsEmpty());
}

INSTANTIATE_TEST_SUITE_P(, OpTable, testing::Range<size_t>(0, op_table().size()),
                         [](const auto& entry) { return op_table()[entry.param].name; });

TEST(OpTableCoverage, ReachesEveryRegisteredOp) {
  const Device device = OutsideBackend::device();
  Trace trace(Trace::Mode::PlanOnly);
  for (const OpCase& op : op_table()) {
    const std::vector<Tensor> results = run_sample(op, op.samples[0], DType::Float32, device);
    evaluate();
  }
  std::set<std::string> reached = OutsideBackend::kernels;
  for (const KernelReport& kernel : trace.report().kernels) {
    for (const OpReport& op : kernel.ops) reached.insert(op.name);
  }
  for (const Op* op : registered_ops()) {
    EXPECT_TRUE(reached.contains(op->name()) || reached.contains(op->name() + "_backward") ||
                op->name().starts_with("test_"))
        << op->name() << " has no entry in the op table";
  }
}

}  // namespace
}  // namespace tapeline
