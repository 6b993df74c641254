// Views, which share their base's storage, and their gradients.

#include <tapeline/tensor.h>

#include "framework/autograd/tape.h"
#include "framework/engine/engine.h"
#include "framework/engine/op_scope.h"
#include "framework/engine/record.h"

namespace tapeline {
namespace {

/// `arguments` are what the view's shape does not tell of it. `undo` turns the view's gradient into the base's.
template <class Undo>
Tensor taped_view(const char* name, const Tensor& base, const Layout& layout, const Shape& arguments, Undo undo) {
  Tensor view = restrided(base, layout);
  if (Capture* capture = current_capture) capture->tensor_made(name, base, view, {{"arguments", arguments}});
  if (grad_enabled() && base.requires_grad()) {
    const OpScope scope(name);
    record_gradient(view, {base}, {},
                    [undo](const Tensor& gradient, const auto&, const auto&) { return std::vector{undo(gradient)}; });
  }
  return view;
}

}  // namespace

Tensor Tensor::detach() const {
  Tensor view = restrided(*this, layout_of(*this));
  if (Capture* capture = current_capture) capture->tensor_copied(*this, view);
  return view;
}

Tensor Tensor::reshape(Shape shape) const {
  Shape target = shape;
  if (auto* free = std::ranges::find(target, -1); free != target.end()) {
    *free = 1;
    *free = target.product() > 0 ? numel() / target.product() : -1;
  }
  TAPELINE_CHECK(target.product() == numel() && std::ranges::none_of(target, [](int64_t size) { return size < 0; }),
                 "reshape: {} cannot become {}", to_string(this->shape()), to_string(shape));
  const std::optional<Layout> layout = layout_of(*this).reshaped(target);
  if (!layout) return contiguous().reshape(target);
  return taped_view("reshape", *this, *layout, {}, [old = this->shape()](const Tensor& g) { return g.reshape(old); });
}

Tensor Tensor::flatten(int first, int last) const {
  if (dim() == 0) return reshape({1});
  first = normalize_dim("flatten", first, dim());
  last = normalize_dim("flatten", last, dim());
  TAPELINE_CHECK(first <= last, "flatten: dimension {} comes after {}", first, last);
  Shape target = shape();
  for (; last > first; --last) {
    target[first] *= target[last];
    target.erase(last);
  }
  return reshape(target);
}

Tensor Tensor::permute(const Shape& order) const {
  Shape dims;
  for (const int64_t entry : order) dims.push_back(normalize_dim("permute", entry, dim()));
  TAPELINE_CHECK(std::ranges::is_permutation(dims, natural_order(dim())), "permute: {} is no order of {} dimensions",
                 to_string(order), dim());
  return taped_view("permute", *this, layout_of(*this).permuted(dims), dims,
                    [dims](const Tensor& g) { return g.permute(inverse_order(dims)); });
}

Tensor Tensor::transpose(int first, int second) const {
  Shape order = natural_order(dim());
  std::swap(order[normalize_dim("transpose", first, dim())], order[normalize_dim("transpose", second, dim())]);
  return permute(order);
}

Tensor Tensor::movedim(int source, int destination) const {
  Shape order = natural_order(dim());
  source = normalize_dim("movedim", source, dim());
  order.erase(source);
  order.insert(normalize_dim("movedim", destination, dim()), source);
  return permute(order);
}

Tensor Tensor::unsqueeze(int dim) const {
  Shape target = shape();
  target.insert(normalize_dim("unsqueeze", dim, this->dim() + 1), 1);
  return reshape(target);
}

Tensor Tensor::squeeze(int dim) const {
  Shape target = shape();
  dim = normalize_dim("squeeze", dim, this->dim());
  if (target[dim] == 1) target.erase(dim);
  return reshape(target);
}

Tensor Tensor::expand(const Shape& shape) const {
  Shape target = shape;
  for (int from_end = 1; from_end <= std::min(dim(), target.size()); ++from_end) {
    if (target[target.size() - from_end] == -1) target[target.size() - from_end] = size(-from_end);
  }
  TAPELINE_CHECK(std::ranges::none_of(target, [](int64_t size) { return size < 0; }) &&
                     broadcast_shapes("expand", this->shape(), target) == target,
                 "expand: {} cannot become {}", to_string(this->shape()), to_string(shape));
  return taped_view("expand", *this, layout_of(*this).expanded(target), {}, [](const Tensor& g) { return g; });
}

Tensor Tensor::slice(int dim, int64_t start, int64_t end, int64_t step) const {
  dim = normalize_dim("slice", dim, this->dim());
  TAPELINE_CHECK(step > 0, "slice: the step must be positive, not {}", step);
  const Shape as_given = {dim, start, end, step};
  const int64_t length = size(dim);
  const auto bounded = [&](int64_t index) {
    return std::clamp<int64_t>(index < 0 ? index + length : index, 0, length);
  };
  start = bounded(start);
  end = std::max(start, bounded(end));
  step = std::min(step, length + 1);
  const Layout layout = layout_of(*this).sliced(dim, start, divide_up(end - start, step), step);
  return taped_view("slice", *this, layout, as_given, [=, whole = shape()](const Tensor& g) {
    Tensor result = allocate_tensor(Layout::dense(whole, g.dtype(), layout_of(g).memory_order()), engine_of(g));
    copy_into(result, 0, Write::Fresh);
    result.slice(dim, start, end, step).copy_(g.detach());
    record_gradient(result, {g}, {}, [=](const Tensor& outer, const auto&, const auto&) {
      return std::vector{outer.slice(dim, start, end, step)};
    });
    return result;
  });
}

Tensor Tensor::select(int dim, int64_t index) const {
  dim = normalize_dim("select", dim, this->dim());
  TAPELINE_CHECK(index >= -size(dim) && index < size(dim), "select: there is no index {} in dimension {} of {}", index,
                 dim, to_string(shape()));
  if (index < 0) index += size(dim);
  return slice(dim, index, index + 1).squeeze(dim);
}

}  // namespace tapeline
