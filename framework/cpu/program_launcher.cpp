// Runs the steps that are maps, reductions and chains of those, on all threads.

#include <tapeline/parallel.h>

#include <bit>
#include <deque>

#include "framework/cpu/launchers.h"
#include "framework/cpu/stream.h"
#include "framework/fusion/locality.h"

namespace tapeline::cpu {
namespace {

/// Enough positions to pay for starting a task.
int64_t task_positions(int64_t count) {
  return count <= 8192 ? count : std::clamp<int64_t>(divide_up(count, std::max(thread_count(), 16)), 2048, 65536);
}

template <class T>
class MapLauncher : public Launcher {
 public:
  explicit MapLauncher(const Program& program) : tiled_(program) {}

  void run(const Bindings& bindings) override {
    const int64_t count = tiled_.program.count;
    parallel_ranges(count, round_up(task_positions(count), tiled_.tile),
                    [&](int64_t begin, int64_t end) { Interpreter<T>(tiled_, bindings).run(begin, end - begin); });
  }

  /// Some whole rows of a chain, on this thread.
  virtual void run_rows(Interpreter<T>& interpreter, const Bindings& /*bindings*/, T* /*workspace*/, int64_t begin,
                        int64_t count) const {
    interpreter.run(begin, count);
  }
  /// After all rows of a chain.
  virtual void finish_rows(const Bindings& /*bindings*/, T* /*workspace*/) const {}
  const TiledProgram& tiled() const { return tiled_; }

 private:
  TiledProgram tiled_;
};

/// Follows docs/order-of-sums.md. A block's totals for some columns are one piece of work.
template <class T>
class ReductionLauncher : public MapLauncher<T> {
 public:
  explicit ReductionLauncher(const Program& program)
      : MapLauncher<T>(program),
        reductions_(program.reductions),
        shape_(program.reduction_shape),
        width_(std::min(shape_.inner, TiledProgram::kMaxTile)) {}

  int64_t workspace_bytes() const override { return reductions_.size() * partial_count() * sizeof(T); }

  void run(const Bindings& bindings) override {
    T* partials = static_cast<T*>(bindings.workspace);
    const int64_t chunks = divide_up(shape_.inner, width_), count = this->tiled().program.count,
                  blocks = shape_.blocks();
    const int64_t blocks_per_task = task_positions(count) * shape_.outer * blocks * chunks / count;
    // A task joins subtrees of blocks itself, so that little is left for the end.
    const int64_t subtree =
        shape_.inner == 1 ? 1
                          : std::bit_floor<uint64_t>(std::clamp<int64_t>(std::min(blocks_per_task, blocks / 4), 1, 8));
    const int64_t subtrees = divide_up(blocks, subtree);
    parallel_ranges(shape_.outer * subtrees * chunks, blocks_per_task / subtree, [&](int64_t begin, int64_t end) {
      Interpreter<T> interpreter(this->tiled(), bindings);
      if (shape_.inner == 1) return fold_rows(interpreter, begin, end, partials);
      const Scratch<T> lanes(reductions_.size() * kLanes * width_);
      for (int64_t unit = begin; unit < end; ++unit) {
        const int64_t place = unit / chunks % subtrees * subtree, first = unit / chunks / subtrees * blocks + place;
        const int64_t parts = std::min(subtree, blocks - place), column = unit % chunks * width_;
        for (int64_t i = 0; i < parts; ++i) fold_block(interpreter, lanes.data(), first + i, column, partials);
        for (size_t i = 0; i < reductions_.size(); ++i) {
          fold(i).tree(partials + i * partial_count() + first * shape_.inner + column, parts,
                       std::min(width_, shape_.inner - column), shape_.inner);
        }
      }
    });
    parallel_ranges(shape_.outer * shape_.inner, round_up(divide_up(16384, subtrees), 16),
                    [&](int64_t begin, int64_t end) { join_subtrees(subtree, partials, begin, end, bindings); });
  }

  void run_rows(Interpreter<T>& interpreter, const Bindings& bindings, T* partials, int64_t begin,
                int64_t count) const override {
    if (shape_.inner > 1) {
      static_assert(kMostChainedColumns <= TiledProgram::kMaxTile, "one tile has to hold a whole row");
      const Scratch<T> lanes(reductions_.size() * kLanes * width_);
      for (int64_t row = begin / width_; row < (begin + count) / width_; row += kPartTerms)
        fold_block(interpreter, lanes.data(), row / kPartTerms, 0, partials);
      return;
    }
    const int64_t first = begin / shape_.length, end = first + count / shape_.length;
    fold_rows(interpreter, first * shape_.blocks(), end * shape_.blocks(), partials);
    join_subtrees(1, partials, first, end, bindings);
  }

  void finish_rows(const Bindings& bindings, T* partials) const override {
    if (shape_.inner > 1) join_subtrees(1, partials, 0, shape_.inner, bindings);
  }

 private:
  static constexpr int64_t kLanes = ReductionShape::kLanes;

  int64_t partial_count() const { return shape_.outer * shape_.blocks() * shape_.inner; }

  const typename Loops<T>::Fold& fold(size_t reduction) const {
    const Primitive primitive = reductions_[reduction].fold;
    const Loops<T>& all = loops<T>();
    return primitive == Primitive::Add ? all.sum : primitive == Primitive::Minimum ? all.minimum : all.maximum;
  }

  /// Blocks that are runs of positions. Short ones share a tile.
  void fold_rows(Interpreter<T>& interpreter, int64_t block, int64_t end, T* partials) const {
    const int64_t blocks = shape_.blocks();
    for (int64_t rows = 0; block < end; block += rows) {
      const int64_t first = block % blocks * kPartTerms, length = std::min(kPartTerms, shape_.length - first);
      const int64_t alike = blocks == 1 ? end - block : std::min(end - block, (shape_.length - first) / length);
      rows = std::min(alike, TiledProgram::kMaxTile / length);
      interpreter.run_tile(block / blocks * shape_.length + first, rows * length);
      for (size_t i = 0; i < reductions_.size(); ++i)
        fold(i).rows(partials + i * partial_count() + block, interpreter.value(reductions_[i].value), rows, length);
    }
  }

  /// `block` counts through all of `outer`. The lanes lie one after another, so folding rows into them is a flat loop.
  void fold_block(Interpreter<T>& interpreter, T* lanes, int64_t block, int64_t column, T* partials) const {
    const int64_t columns = std::min(width_, shape_.inner - column);
    const int64_t first_row = block % shape_.blocks() * kPartTerms;
    const int64_t rows = std::min(kPartTerms, shape_.length - first_row);
    const int64_t start = (block / shape_.blocks() * shape_.length + first_row) * shape_.inner + column;
    for (size_t i = 0; i < reductions_.size(); ++i) {
      loops<T>().load[static_cast<int>(dtype_of<T>())](lanes + i * kLanes * width_, &fold(i).neutral,
                                                       {1, std::min(rows, kLanes) * columns, 0, 0});
    }
    const int64_t at_once = columns == shape_.inner ? rows : 1;
    for (int64_t row = 0; row < rows; row += at_once)
      interpreter.run(start + row * shape_.inner, at_once * columns, nullptr, nullptr, lanes + row % kLanes * columns);
    for (size_t i = 0; i < reductions_.size(); ++i) {
      T* totals = lanes + i * kLanes * width_;
      for (int64_t half = kLanes / 2; half > 0; half /= 2)
        fold(i).pairs(totals, totals, totals + half * columns, nullptr,
                      std::clamp<int64_t>(rows - half, 0, half) * columns);
      std::copy_n(totals, columns, partials + i * partial_count() + block * shape_.inner + column);
    }
  }

  /// For a range of results. Each run of `subtree` blocks has its total in the first.
  void join_subtrees(int64_t subtree, T* partials, int64_t begin, int64_t end, const Bindings& bindings) const {
    const int64_t blocks = shape_.blocks(), inner = shape_.inner;
    for (int64_t count = 0; begin < end; begin += count) {
      count = blocks == 1 ? end - begin : std::min(end - begin, inner - begin % inner);
      for (size_t i = 0; i < reductions_.size(); ++i) {
        T* totals = partials + i * partial_count() + begin / inner * blocks * inner + begin % inner;
        fold(i).tree(totals, divide_up(blocks, subtree), count, subtree * inner);
        store_range(reductions_[i].target, bindings, begin, count, totals);
      }
    }
  }

  const std::vector<Program::Reduction>& reductions_;
  ReductionShape shape_;
  int64_t width_;
};

template <class T>
std::unique_ptr<MapLauncher<T>> prepare_in(const Program& program) {
  if (program.reductions.empty()) return std::make_unique<MapLauncher<T>>(program);
  return std::make_unique<ReductionLauncher<T>>(program);
}

class ChainLauncher : public Launcher {
 public:
  explicit ChainLauncher(const FusedStep& step) : links_(step.inputs) {
    for (const KernelOperand& link : links_) {
      folds_columns_ = folds_columns_ || link.program.reduction_shape.inner > 1;
      starts_.push_back(starts_.back() + launchers_.emplace_back(prepare_in<float>(link.program))->workspace_bytes());
      longest_row_ = std::max(longest_row_, link.shape[1]);
    }
  }

  int64_t workspace_bytes() const override { return starts_.back(); }

  void run(const Bindings& bindings) override {
    // So few rows that fetching the next overlaps with the later links, but whole vectors or blocks of them.
    const int64_t rows = links_[0].shape[0], few = divide_up(4096, longest_row_);
    const int64_t at_once = round_up(few, folds_columns_ ? kPartTerms : few > 4 ? 16 : 1);
    const int64_t grain = round_up(divide_up(task_positions(rows * longest_row_), longest_row_), at_once);
    const auto workspace = [&](size_t i) {
      return reinterpret_cast<float*>(static_cast<std::byte*>(bindings.workspace) + starts_[i]);
    };
    parallel_ranges(rows, grain, [&](int64_t begin, int64_t end) {
      std::deque<Interpreter<float>> interpreters;
      for (const auto& launcher : launchers_) interpreters.emplace_back(launcher->tiled(), bindings);
      for (; begin < end; begin += at_once) {
        for (size_t i = 0; i < links_.size(); ++i) {
          const int64_t row = links_[i].shape[1];
          launchers_[i]->run_rows(interpreters[i], bindings, workspace(i), begin * row,
                                  std::min(at_once, end - begin) * row);
        }
      }
    });
    for (size_t i = 0; i < links_.size(); ++i) launchers_[i]->finish_rows(bindings, workspace(i));
  }

 private:
  const std::vector<KernelOperand>& links_;
  std::vector<std::unique_ptr<MapLauncher<float>>> launchers_;
  /// Of each link's workspace, in bytes.
  std::vector<int64_t> starts_{0};
  int64_t longest_row_ = 1;
  bool folds_columns_ = false;
};

}  // namespace

std::unique_ptr<Launcher> prepare_program(const Program& program) {
  if (program.wide) return prepare_in<double>(program);
  return prepare_in<float>(program);
}

std::unique_ptr<Launcher> prepare_chain(const FusedStep& step) { return std::make_unique<ChainLauncher>(step); }

}  // namespace tapeline::cpu
