#include "framework/xla/contents.h"

#include <numeric>
#include <utility>

namespace tapeline::xla {
namespace {

/// A view's elements in the order in which they lie, each once.
struct Walk {
  explicit Walk(const Layout& view) : layout{.offset = view.offset} {
    for (const int64_t dim : view.memory_order()) {
      const int64_t size = view.shape[dim], stride = view.strides[dim];
      if (size == 1 || stride == 0) continue;
      if (stride < 0) {
        reversed.push_back(dims.size());
        layout.offset += (size - 1) * stride;
      }
      dims.push_back(dim);
      layout.shape.push_back(size);
      layout.strides.push_back(std::abs(stride));
    }
  }

  /// Its strides are positive, and descend.
  Layout layout;
  /// For each of its dimensions, that of the view.
  Shape dims;
  Shape reversed;
};

/// A strided slice of the buffer, once that has the shape `whole`.
struct Slice {
  Shape whole, starts, sizes, steps;
};

// Each dimension gets the longest rows that divide both its stride and the rows of the one before it.
std::optional<Slice> slice_for(const Layout& walk, int64_t count) {
  Slice slice;
  int64_t row = count, offset = walk.offset;
  for (int dim = 0; dim < walk.rank() || row > 1; ++dim) {
    if (dim == Shape::kMaxRank) return std::nullopt;
    const int64_t size = dim < walk.rank() ? walk.shape[dim] : 1, stride = dim < walk.rank() ? walk.strides[dim] : 1;
    const int64_t inner = std::gcd(row, stride);
    slice.whole.push_back(row / inner);
    slice.starts.push_back(offset / inner);
    slice.sizes.push_back(size);
    slice.steps.push_back(stride / inner);
    if (slice.starts.back() + (size - 1) * slice.steps.back() >= slice.whole.back()) return std::nullopt;
    offset %= inner;
    row = inner;
  }
  return slice;
}

/// Keeps the walk's dimensions apart if it can, which spares XLA reshapes.
std::optional<Slice> best_slice(const Layout& walk, int64_t count) {
  const std::optional<Slice> apart = slice_for(walk, count);
  return apart ? apart : slice_for(walk.collapsed(), count);
}

Value offsets_of(const Layout& walk, Builder& builder) {
  return builder.positions({Element::I64, walk.shape}, walk.strides, walk.offset);
}

/// The elements at their places in a buffer that is otherwise zero.
Value placed(const Value& elements, const Layout& walk, int64_t count) {
  if (const std::optional<Slice> found = best_slice(walk, count))
    return spread(reshape(elements, found->sizes), found->whole, found->starts, found->steps);
  return scatter(elements.builder->constant({elements.element, {count}}, {0}), offsets_of(walk, *elements.builder),
                 elements);
}

/// The part's value with the view's dimensions in another order.
Value reordered(const Value& value, const Shape& from, Shape to) {
  const Shape place = inverse_order(from);
  for (int64_t& dim : to) dim = place[dim];
  return transpose(value, to);
}

}  // namespace

const Value& Contents::whole() {
  store_parts();
  if (!whole_) whole_ = before_();
  return *whole_;
}

Value Contents::flat() { return reshape(whole(), {count_}); }

Value Contents::read(const Layout& view) {
  const Walk walk(view);
  const std::optional<Slice> found = best_slice(walk.layout, count_);
  const Value elements = found ? slice(reshape(whole(), found->whole), found->starts, found->sizes, found->steps)
                               : take(flat(), 0, offsets_of(walk.layout, *whole().builder));
  Shape dims = walk.dims, order;
  std::ranges::sort(dims);
  for (const int64_t dim : dims) order.push_back(std::ranges::find(walk.dims, dim) - walk.dims.begin());
  return broadcast(transpose(reverse(reshape(elements, walk.layout.shape), walk.reversed), order), view.shape, dims);
}

void Contents::write(const Layout& view, const Shape& order, const Value& value, bool fresh) {
  if (fresh) return parts_.push_back({view, order, value});
  store_parts();
  store({view, order, value});
}

void Contents::store(const Part& part) {
  const Walk walk(part.view);
  const Value elements =
      reverse(reshape(reordered(part.value, part.order, part.view.memory_order()), walk.layout.shape), walk.reversed);
  if (elements.shape.product() == count_) {
    whole_ = elements;
    return;
  }
  // Not dynamic_update_slice: XLA's CPU runs that in place even when the update is a mirrored view of the same buffer.
  const Value is_written = placed(elements.builder->constant({Element::I1, elements.shape}, {1}), walk.layout, count_);
  whole_ = select(is_written, placed(elements, walk.layout, count_), reshape(whole(), is_written.shape));
}

void Contents::store_parts() {
  for (int dim = 0; parts_.size() > 1 && dim < parts_[0].view.rank(); ++dim) {
    if (const std::optional<Part> joined = joined_parts(dim)) parts_ = {*joined};
  }
  for (const Part& part : std::exchange(parts_, {})) store(part);
}

std::optional<Contents::Part> Contents::joined_parts(int dim) const {
  Layout view = parts_[0].view.sliced(dim, 0, 0);
  for (const Part& part : parts_) {
    if (part.view != view.sliced(dim, view.shape[dim], part.view.shape[dim])) return std::nullopt;
    view.shape[dim] += part.view.shape[dim];
  }
  const Shape order = view.memory_order();
  Values values;
  for (const Part& part : parts_) values.push_back(reordered(part.value, part.order, order));
  return Part{view, order, concatenate(values, static_cast<int>(inverse_order(order)[dim]))};
}

}  // namespace tapeline::xla
