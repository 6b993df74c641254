#include <tapeline/op_check.h>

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
    EXPECT_TRUE(reached.contains(op->name()) || op->name().starts_with("test_"))
        << op->name() << " has no entry in the op table";
  }
}

}  // namespace
}  // namespace tapeline
