#include <tapeline/layout.h>

#include <tapeline/check.h>

#include <cstdlib>

namespace tapeline {
namespace {

/// The lowest and the highest offset.
std::pair<int64_t, int64_t> extent(const Layout& layout) {
  std::pair result{layout.offset, layout.offset};
  for (int dim = 0; dim < layout.rank(); ++dim) {
    const int64_t reach = (layout.shape[dim] - 1) * layout.strides[dim];
    (reach < 0 ? result.first : result.second) += reach;
  }
  return result;
}

}  // namespace

Layout Layout::dense(const Shape& shape, DType dtype, const Shape& order) {
  Layout layout{shape, shape, 0, dtype};
  int64_t stride = 1;
  for (int i = shape.size() - 1; i >= 0; --i) {
    const int64_t size = shape[order[i]];
    TAPELINE_CHECK(size >= 0, "the shape {} has a negative size", to_string(shape));
    layout.strides[order[i]] = stride;
    TAPELINE_CHECK(!__builtin_mul_overflow(stride, std::max<int64_t>(size, 1), &stride) && stride < (int64_t{1} << 56),
                   "the shape {} is too large", to_string(shape));
  }
  return layout;
}

Layout Layout::dense(const Shape& shape, DType dtype) { return dense(shape, dtype, natural_order(shape.size())); }

Shape Layout::memory_order() const {
  Shape order = natural_order(rank());
  const auto matters = [&](int dim) { return shape[dim] > 1 && strides[dim] != 0; };
  for (int i = 0; i < rank(); ++i) {
    for (int j = i + 1; j < rank(); ++j) {
      if (matters(i) && matters(j) && std::abs(strides[order[j]]) > std::abs(strides[order[i]])) {
        std::swap(order[i], order[j]);
      }
    }
  }
  return order;
}

bool Layout::is_contiguous() const {
  const Layout flat = collapsed();
  return shape.product() <= 1 || (flat.rank() == 1 && flat.strides[0] == 1);
}

bool Layout::is_broadcast() const { return distinct_count() < shape.product(); }

int64_t Layout::distinct_count() const {
  int64_t count = 1;
  for (int dim = 0; dim < rank(); ++dim) count *= strides[dim] == 0 ? std::min<int64_t>(shape[dim], 1) : shape[dim];
  return count;
}

Layout Layout::permuted(const Shape& order) const {
  Layout result = *this;
  for (int dim = 0; dim < rank(); ++dim) {
    result.shape[dim] = shape[order[dim]];
    result.strides[dim] = strides[order[dim]];
  }
  return result;
}

Layout Layout::sliced(int dim, int64_t start, int64_t count, int64_t step) const {
  Layout result = *this;
  result.offset += start * strides[dim];
  result.shape[dim] = count;
  result.strides[dim] *= step;
  return result;
}

Layout Layout::expanded(const Shape& target) const {
  Layout result{target, Shape::filled(target.size(), 0), offset, dtype};
  const int added = target.size() - rank();
  for (int dim = 0; dim < rank(); ++dim) {
    if (shape[dim] == target[dim + added]) result.strides[dim + added] = strides[dim];
  }
  return result;
}

Layout Layout::collapsed() const {
  Layout result{{}, {}, offset, dtype};
  for (int dim = 0; dim < rank(); ++dim) {
    if (shape[dim] == 1) continue;
    if (!result.shape.empty() && result.strides.back() == strides[dim] * shape[dim]) {
      result.shape.back() *= shape[dim];
      result.strides.back() = strides[dim];
    } else {
      result.shape.push_back(shape[dim]);
      result.strides.push_back(strides[dim]);
    }
  }
  return result.shape.empty() ? Layout{{1}, {1}, offset, dtype} : result;
}

std::optional<Layout> Layout::reshaped(const Shape& target) const {
  Layout result = dense(target, dtype);
  result.offset = offset;
  if (target.product() == 0) return result;
  // Each new dimension has to be a factor of one run of evenly spaced elements.
  const Layout runs = collapsed();
  int run = runs.rank() - 1;
  int64_t used = 1;
  for (int dim = target.size() - 1; dim >= 0; --dim) {
    if (used == runs.shape[run] && target[dim] > 1) {
      --run;
      used = 1;
    }
    result.strides[dim] = runs.strides[run] * used;
    used *= target[dim];
    if (runs.shape[run] % used != 0) return std::nullopt;
  }
  return result;
}

int64_t Layout::offset_of(int64_t index) const {
  int64_t result = offset;
  for (int dim = rank() - 1; dim > 0; --dim) {
    const auto [outer, place] = long_divide(index, shape[dim]);
    result += place * strides[dim];
    index = outer;
  }
  return result + index * strides[0];
}

Shape natural_order(int rank) {
  Shape order;
  for (int dim = 0; dim < rank; ++dim) order.push_back(dim);
  return order;
}

Shape channels_last_order(int rank) {
  Shape order = natural_order(rank);
  if (rank > 2) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

Shape inverse_order(const Shape& order) {
  Shape inverse = order;
  for (int dim = 0; dim < order.size(); ++dim) inverse[order[dim]] = dim;
  return inverse;
}

Shape broadcast_shapes(std::string_view op, const Shape& a, const Shape& b) {
  Shape result = a.size() >= b.size() ? a : b;
  const Shape& other = a.size() >= b.size() ? b : a;
  for (int dim = 0; dim < other.size(); ++dim) {
    int64_t& size = result[result.size() - other.size() + dim];
    TAPELINE_CHECK(size == other[dim] || size == 1 || other[dim] == 1, "{}: the shapes {} and {} do not broadcast", op,
                   to_string(a), to_string(b));
    if (size == 1) size = other[dim];
  }
  return result;
}

int normalize_dim(std::string_view op, int64_t dim, int rank) {
  TAPELINE_CHECK(dim >= -rank && dim < rank, "{}: there is no dimension {} among {}", op, dim, rank);
  return static_cast<int>(dim < 0 ? dim + rank : dim);
}

bool overlap(const Layout& a, const Layout& b) {
  if (a.shape.product() == 0 || b.shape.product() == 0) return false;
  const auto [a_low, a_high] = extent(a);
  const auto [b_low, b_high] = extent(b);
  if (a_high < b_low || b_high < a_low) return false;
  // Interleaved views, such as two ranges of channels, are told apart by their elements.
  std::vector<bool> in_a(a_high - a_low + 1);
  for (int64_t i = 0, count = a.shape.product(); i < count; ++i) in_a[a.offset_of(i) - a_low] = true;
  for (int64_t i = 0, count = b.shape.product(); i < count; ++i) {
    const int64_t offset = b.offset_of(i);
    if (offset >= a_low && offset <= a_high && in_a[offset - a_low]) return true;
  }
  return false;
}

}  // namespace tapeline
