// A Program as kernels: one for a map, and one or two for reductions, in the order that ReductionShape describes.

#include "framework/base/check.h"
#include "framework/cuda/kernel.h"

namespace tapeline::cuda {
namespace {

static_assert(ReductionShape::kWidth <= Kernel::kMaxThreads);

/// Their lanes fit the 48 KiB of shared memory that a block may declare.
constexpr size_t kMaxReductions = 12;

constexpr const char* kFoldLanes =
    R"(const Reduction<Index> reduction{{outer, length, lanes, block_rows, inner, blocks, width}};
__shared__ T totals[{count}][kMaxThreads];
EACH_THREAD_THEN_WAIT(thread) {{
const Lane<Index> lane = reduction.lane(thread);
for (Index position = lane.first; position < lane.end; position += width.value) {{
{rows}}}
}}
for (int round = 0; (1 << round) < lanes; ++round) {{
EACH_THREAD_THEN_WAIT(thread) {{
const int upper = thread + reduction.fold_distance(thread, round);
if (upper == thread) continue;
{pairs}}}
}}
EACH_THREAD(thread) {{
const Lane<Index> lane = reduction.lane(thread);
if (lane.peers == 0 || lane.number > 0) continue;
const Index position = lane.result;
{results}}}
)";

constexpr const char* kFoldBlocks = R"({{
const T* partial = partials{number} + position / inner * blocks * inner + position % inner;
double total = partial[0];
for (Index block = 1; block < blocks; ++block) total = apply<Primitive({fold})>(total, double(partial[block * inner]));
{store}}}
)";

/// Gives each block of rows one total in each of `targets`.
void fold_lanes(Recipe& recipe, const Program& program, const std::vector<View>& targets) {
  const ReductionShape& shape = program.reduction_shape;
  const int64_t width = shape.lanes() * shape.inner;
  Kernel kernel(recipe, "reduce", program.wide);
  kernel.declare_index("outer", shape.outer);
  kernel.declare_index("length", shape.length);
  kernel.declare_index("lanes", shape.lanes());
  kernel.declare_index("block_rows", shape.block_rows());
  kernel.declare_divisor("inner", shape.inner);
  kernel.declare_divisor("blocks", shape.blocks());
  kernel.declare_divisor("width", width);
  std::string rows = kernel.statements(program), pairs, results;
  for (size_t i = 0; i < targets.size(); ++i) {
    const std::string total = fmt::format("totals[{}][thread]", i);
    const std::string fold = fmt::format("apply<Primitive({})>", static_cast<int>(program.reductions[i].fold));
    rows += fmt::format("{0} = position == lane.first ? v{2} : {1}({0}, v{2});\n", total, fold,
                        program.reductions[i].value);
    pairs += fmt::format("{0} = {1}({0}, totals[{2}][upper]);\n", total, fold, i);
    results += kernel.store(targets[i], total);
  }
  const int threads = shape.lanes() == 1 ? Kernel::kMaxThreads : Kernel::kMaxThreads / width * width;
  kernel.launch(divide_up(shape.outer * shape.blocks() * width, threads), threads,
                fmt::format(kFoldLanes, fmt::arg("count", targets.size()), fmt::arg("rows", rows),
                            fmt::arg("pairs", pairs), fmt::arg("results", results)));
}

void fold_blocks(Recipe& recipe, const Program& program, const std::vector<View>& partials) {
  const ReductionShape& shape = program.reduction_shape;
  Kernel kernel(recipe, "fold_blocks", program.wide);
  kernel.declare_divisor("inner", shape.inner);
  kernel.declare_index("blocks", shape.blocks());
  std::string body;
  for (size_t i = 0; i < partials.size(); ++i) {
    const Program::Reduction& reduction = program.reductions[i];
    kernel.declare_pointer(fmt::format("partials{}", i), "T", partials[i]);
    body += fmt::format(kFoldBlocks, fmt::arg("number", i), fmt::arg("fold", static_cast<int>(reduction.fold)),
                        fmt::arg("store", kernel.store(reduction.target, "T(total)")));
  }
  kernel.launch_over(shape.outer * shape.inner, body);
}

}  // namespace

void add_program(Recipe& recipe, const Program& program) {
  if (program.reductions.empty()) {
    Kernel kernel(recipe, "map", program.wide);
    return kernel.launch_over(program.count, kernel.statements(program));
  }
  if (program.reductions.size() > kMaxReductions) {
    // The stores come last, since they may overwrite what both parts load.
    Program first = program, rest = program;
    first.stores.clear();
    first.reductions.resize(kMaxReductions);
    rest.reductions.erase(rest.reductions.begin(), rest.reductions.begin() + kMaxReductions);
    add_program(recipe, first);
    return add_program(recipe, rest);
  }
  const ReductionShape& shape = program.reduction_shape;
  std::vector<View> targets;
  targets.reserve(program.reductions.size());
  for (const Program::Reduction& reduction : program.reductions) {
    targets.push_back(shape.blocks() == 1 ? reduction.target
                                          : recipe.reserve(shape.outer * shape.blocks() * shape.inner,
                                                           program.wide ? DType::Float64 : DType::Float32));
  }
  fold_lanes(recipe, program, targets);
  if (shape.blocks() > 1) fold_blocks(recipe, program, targets);
}

}  // namespace tapeline::cuda
