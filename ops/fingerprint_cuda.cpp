#include <fmt/core.h>

#include "framework/cuda/kernel.h"

namespace tapeline::cuda {
namespace {

constexpr int64_t kPositionsPerBlock = 32 * Kernel::kMaxThreads;

/// Leaves the sum of the block's `share(position)` in sums[0].
constexpr const char* kSumShares = R"(__shared__ Bits64 sums[kMaxThreads];
EACH_THREAD_THEN_WAIT(thread) {
Bits64 sum = 0;
const Index step = Index(gridDim.x) * kMaxThreads;
for (Index position = Index(blockIdx.x) * kMaxThreads + thread; position < count; position += step) sum += share(position);
sums[thread] = sum;
}
for (int half = kMaxThreads / 2; half > 0; half /= 2) {
EACH_THREAD_THEN_WAIT(thread) if (thread < half) sums[thread] += sums[thread + half];
}
)";

constexpr const char* kWritePieces =
    "EACH_THREAD(thread) if (thread < kDigestPieces) output(thread, T(int((sums[0] >> 16 * thread) & 0xFFFF)));\n";

}  // namespace

void digest(Recipe& recipe, const Step& step) {
  const KernelOperand& input = step.inputs[0];
  const int64_t blocks = divide_up(input.program.count, kPositionsPerBlock);
  Kernel first(recipe, "digest", input.program.wide);
  first.declare_input("input", input);
  first.declare_index("count", input.program.count);
  const std::string sum_input =
      "const auto share = [&](Index position) { return digest_share(input(position), Bits32(" +
      first.offset(step.attributes.as<Layout>()) + ")); };\n" + kSumShares;
  if (blocks == 1) {
    first.declare_output("output", step.outputs[0]);
    return first.launch(1, Kernel::kMaxThreads, sum_input + kWritePieces);
  }
  const View partials = recipe.reserve(blocks, DType::Int64);
  first.declare_pointer("partials", "Bits64", partials);
  first.launch(blocks, Kernel::kMaxThreads,
               sum_input + "EACH_THREAD(thread) if (thread == 0) partials[blockIdx.x] = sums[0];\n");

  Kernel second(recipe, "digest_blocks", input.program.wide);
  second.declare_pointer("partials", "const Bits64", partials);
  second.declare_index("count", blocks);
  second.declare_output("output", step.outputs[0]);
  second.launch(1, Kernel::kMaxThreads,
                fmt::format("const auto share = [&](Index position) {{ return partials[position]; }};\n{}{}",
                            kSumShares, kWritePieces));
}

}  // namespace tapeline::cuda
