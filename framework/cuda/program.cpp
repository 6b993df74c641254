// A Program as kernels: one for a map, and for reductions one over the terms and then as many as the tree needs.
// They follow docs/order-of-sums.md, whose blocks are called parts here.

#include <tapeline/check.h>

#include <bit>

#include "framework/cuda/kernel.h"

namespace tapeline::cuda {
namespace {

constexpr int kWarpBits = 5;
constexpr int kBlockBits = std::countr_zero(unsigned{Launch::kThreads});
/// How many totals of the pass before a thread joins by itself.
constexpr int64_t kTreeRows = 8;
/// A lane's loop with so few loads is unrolled, so that enough of them are under way at once.
constexpr size_t kMaxUnrolledLoads = 3;

constexpr const char* kPass = R"(const Team team{{int(column_bits), int(lane_bits), int(part_bits)}};
const Seat<Index> at = team.seat(thread, part_teams, column_teams);
const Index column = at.column * {columns};
const bool inside = at.outer < outer && column < inner;
{gather}{folds}if (!inside || !at.leads) return;
const Index position = (at.outer * part_teams + (at.part >> part_bits)) * inner + column;
{stores})";

constexpr const char* kChains =
    R"(const Index next = (at.part + 1) * {terms}, end = !inside ? 0 : next < length ? next : length;
PRAGMA(unroll {unroll})
for (Index row = at.part * {terms} + at.lane * {own_lanes}; row < end; row += {lanes}) {{
const Index position = (at.outer * length + row) * inner + column;
{step}}}
)";

constexpr const char* kTree = R"(const Pack<T, 1> lanes{0}{{fold_tree<{1}, {2}>(
totals{0} + (inside ? at.outer * length * inner + column : 0), inner, at.part * {2}, inside ? length : 0)}};
)";

/// As in prelude.cuh.
struct Team {
  int column_bits = 0, lane_bits = 0, part_bits = 0;
};

/// How many bits it takes to number `count` things, but no more than `most`.
int bits_for(int64_t count, int most) { return std::min<int>(std::bit_width<uint64_t>(count - 1), most); }

std::string fold_of(const Program::Reduction& reduction) {
  return fmt::format("Primitive({})", static_cast<int>(reduction.fold));
}

void add_tree(Recipe& recipe, const Program& program, const std::vector<View>& totals, int64_t length);

/// `gather` leaves each thread's totals in lanes0, lanes1, ..., for `columns` columns of one of `parts` parts.
void add_pass(Recipe& recipe, Kernel& kernel, const Program& program, const Team& team, int64_t parts, int columns,
              const std::string& gather) {
  const ReductionShape& shape = program.reduction_shape;
  const int64_t part_teams = divide_up(parts, 1 << team.part_bits);
  const int64_t column_teams = divide_up(shape.inner / columns, 1 << team.column_bits);
  kernel.declare_index("outer", shape.outer);
  kernel.declare_index("inner", shape.inner);
  kernel.declare_index("column_bits", team.column_bits);
  kernel.declare_index("lane_bits", team.lane_bits);
  kernel.declare_index("part_bits", team.part_bits);
  kernel.declare_divisor("part_teams", part_teams);
  kernel.declare_divisor("column_teams", column_teams);
  if (columns == 1) kernel.unpack();
  std::vector<View> targets;
  std::string folds, stores;
  for (const Program::Reduction& reduction : program.reductions) {
    const size_t i = targets.size();
    targets.push_back(part_teams == 1 ? reduction.target
                                      : recipe.reserve(shape.outer * part_teams * shape.inner,
                                                       program.wide ? DType::Float64 : DType::Float32));
    folds += fmt::format("const auto total{0} = team.fold<{1}, {2}>(lanes{0});\n", i, fold_of(reduction), columns);
    stores += kernel.store(targets[i], fmt::format("total{}.value[i]", i));
  }
  kernel.launch_threads(shape.outer * part_teams * column_teams << (team.column_bits + team.lane_bits + team.part_bits),
                        fmt::format(kPass, fmt::arg("columns", columns), fmt::arg("gather", gather),
                                    fmt::arg("folds", folds), fmt::arg("stores", kernel.for_each(stores))));
  if (part_teams > 1) add_tree(recipe, program, targets, part_teams);
}

/// Goes on with the tree, over totals of [outer, length, inner].
void add_tree(Recipe& recipe, const Program& program, const std::vector<View>& totals, int64_t length) {
  Kernel kernel(recipe, "tree", program.wide);
  kernel.declare_index("length", length);
  std::string gather;
  for (size_t i = 0; i < totals.size(); ++i) {
    kernel.declare_pointer(fmt::format("totals{}", i), "const T", totals[i]);
    gather += fmt::format(kTree, i, fold_of(program.reductions[i]), kTreeRows);
  }
  // The totals are few and in the cache, so saving a pass counts for more than reading whole rows.
  const int64_t parts = divide_up(length, kTreeRows);
  Team team{.part_bits = bits_for(parts, kBlockBits)};
  team.column_bits = bits_for(program.reduction_shape.inner, kBlockBits - team.part_bits);
  add_pass(recipe, kernel, program, team, parts, 1, gather);
}

/// A thread runs the chains of one pack: of neighbouring columns, or if there is only one, of neighbouring lanes.
void add_reductions(Recipe& recipe, const Program& program) {
  const ReductionShape& shape = program.reduction_shape;
  Kernel kernel(recipe, "reduce", program.wide);
  const int width = kernel.pack(shape.inner == 1 ? shape.length : shape.inner, {&program});
  const int own_lanes = shape.inner == 1 ? width : 1, columns = width / own_lanes;
  kernel.declare_index("length", shape.length);
  std::string gather, step = kernel.statements(program);
  for (size_t i = 0; i < program.reductions.size(); ++i) {
    const std::string fold = fold_of(program.reductions[i]);
    gather += fmt::format("Values lanes{} = filled<width>(identity<{}, T>());\n", i, fold);
    step +=
        fmt::format("lanes{0}.value[i] = apply<{1}>(lanes{0}.value[i], v{2});\n", i, fold, program.reductions[i].value);
  }
  const bool unrolls = width > 1 && program.stores.empty() && program.loads.size() <= kMaxUnrolledLoads;
  gather += fmt::format(kChains, fmt::arg("terms", kPartTerms), fmt::arg("lanes", ReductionShape::kLanes),
                        fmt::arg("own_lanes", own_lanes), fmt::arg("unroll", unrolls ? 4 : 1),
                        fmt::arg("step", kernel.for_each(step)));
  Team team{.lane_bits = bits_for(std::min(shape.length, ReductionShape::kLanes) / own_lanes, kBlockBits)};
  // Few lanes fit one warp beside a whole cache line of columns, and then need no barrier.
  team.column_bits = bits_for(shape.inner / columns, (team.lane_bits <= 2 ? kWarpBits : kBlockBits) - team.lane_bits);
  team.part_bits = bits_for(shape.blocks(), kBlockBits - team.column_bits - team.lane_bits);
  add_pass(recipe, kernel, program, team, shape.blocks(), columns, gather);
}

}  // namespace

void add_program(Recipe& recipe, const Program& program) {
  if (!program.reductions.empty()) return add_reductions(recipe, program);
  Kernel kernel(recipe, "map", program.wide);
  kernel.pack(program.count, {&program});
  kernel.launch_over(program.count, kernel.for_each(kernel.statements(program)));
}

}  // namespace tapeline::cuda
