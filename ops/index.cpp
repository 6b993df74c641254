// Ops that pick or place elements by index, and the check of class labels.

#include <tapeline/kernels.h>

#include <tapeline/losses.h>

#include "framework/engine/engine.h"
#include "ops/define.h"

namespace tapeline {
namespace {

extern const Op& kGather;
extern const Op& kScatterAdd;
extern const Op& kCumsum;

std::string_view op_name() { return OpScope::label().name; }

Axis axis_of(const Tensor& x, const Options& options) {
  TAPELINE_CHECK(x.dim() > 0, "{}: it needs a tensor with at least one dimension", op_name());
  return {normalize_dim(op_name(), whole_number(options, "dim"), x.dim())};
}

/// Cuts each dimension that an `expand` made to one element, but for `spared`.
Tensor without_repeats(Tensor x, int spared = -1) {
  for (int dim = 0; dim < x.dim(); ++dim) {
    if (x.strides()[dim] == 0 && dim != spared) x = x.slice(dim, 0, 1);
  }
  return x;
}

Tensor as_numbers(const Tensor& index, DType dtype, int64_t length) {
  TAPELINE_CHECK(!is_floating(index.dtype()) && index.dtype() != DType::Bool, "{}: an index must be integers, not {}",
                 op_name(), to_string(index.dtype()));
  TAPELINE_CHECK(length > 0 || index.numel() == 0, "{}: it cannot index a dimension of size 0", op_name());
  return without_repeats(index).to(dtype).expand(index.shape());
}

/// The corner of x that has the index's size in each dimension but `spared`.
Tensor corner(Tensor x, const Tensor& index, int spared) {
  const Shape whole = x.shape();
  for (int dim = 0; dim < std::max(x.dim(), index.dim()); ++dim) {
    TAPELINE_CHECK(x.dim() == index.dim() && (dim == spared || index.size(dim) <= whole[dim]),
                   "{}: the index {} does not fit the shape {}", op_name(), to_string(index.shape()), to_string(whole));
    if (dim != spared && index.size(dim) < whole[dim]) x = x.slice(dim, 0, index.size(dim));
  }
  return x;
}

Tensor scattered(const Tensor& source, const Tensor& index, Axis axis, int64_t length);

/// It and `scattered` are each other's gradient.
Tensor gathered(const Tensor& x, const Tensor& index, Axis axis) {
  Tensor result = launch(kGather, {x, index}, {{index.shape(), x.dtype()}}, Attributes(axis))[0];
  record_gradient(result, {x}, {index},
                  [axis, length = x.size(axis.dim)](const Tensor& g, const auto& saved, const auto&) {
                    return std::vector{scattered(g, saved[0], axis, length)};
                  });
  return result;
}

Tensor scattered(const Tensor& source, const Tensor& index, Axis axis, int64_t length) {
  Shape shape = index.shape();
  shape[axis.dim] = length;
  Tensor result = launch(kScatterAdd, {index, source}, {{shape, source.dtype()}}, Attributes(axis))[0];
  record_gradient(result, {source}, {index}, [axis](const Tensor& g, const auto& saved, const auto&) {
    return std::vector{gathered(g, saved[0], axis)};
  });
  return result;
}

Tensor gather_of(Inputs inputs, const Options& options) {
  const Tensor& x = inputs[0];
  const Axis axis = axis_of(x, options);
  const DType exact = exact_dtype(x.dtype(), x.size(axis.dim));
  const Tensor index = as_numbers(inputs[1], exact, x.size(axis.dim));
  return gathered(corner(x, index, axis.dim).to(exact), index, axis).to(x.dtype());
}

Tensor selection_of(Inputs inputs, const Options& options) {
  const Tensor& x = inputs[0];
  const Axis axis = axis_of(x, options);
  TAPELINE_CHECK(inputs[1].dim() <= 1, "index_select: the index must be a vector, not {}",
                 to_string(inputs[1].shape()));
  Shape along = Shape::filled(x.dim(), 1), shape = x.shape();
  along[axis.dim] = shape[axis.dim] = inputs[1].numel();
  const DType exact = exact_dtype(x.dtype(), x.size(axis.dim));
  const Tensor index = as_numbers(inputs[1], exact, x.size(axis.dim)).reshape(along).expand(shape);
  return gathered(x.to(exact), index, axis).to(x.dtype());
}

/// Fills up a `corner` with zeros.
Tensor filled_up(Tensor part, const Shape& whole) {
  for (int dim = 0; dim < whole.size(); ++dim) {
    if (part.size(dim) < whole[dim])
      part = pad(part.movedim(dim, -1), {0, whole[dim] - part.size(dim)}).movedim(-1, dim);
  }
  return part;
}

Tensor scatter_add_of(Inputs inputs, const Options& options) {
  const Tensor& x = inputs[0];
  const Axis axis = axis_of(x, options);
  const DType dtype = promote(x.dtype(), inputs[2].dtype()), exact = exact_dtype(dtype, x.size(axis.dim));
  const Tensor index = as_numbers(inputs[1], exact, x.size(axis.dim));
  corner(x, index, axis.dim);
  const Tensor sums = scattered(corner(inputs[2], index, -1).to(exact), index, axis, x.size(axis.dim));
  return (x.to(exact) + filled_up(sums, x.shape())).to(dtype);
}

// Each place learns the number of the last element that goes to it, and then fetches that.
Tensor scatter_of(Inputs inputs, const Options& options) {
  const Tensor& x = inputs[0];
  const Axis axis = axis_of(x, options);
  const Shape reached = corner(x, inputs[1], axis.dim).shape();
  const int64_t length = x.size(axis.dim), count = inputs[1].size(axis.dim);
  const DType dtype = promote(x.dtype(), inputs[2].dtype()), exact = exact_dtype(dtype, std::max(length, count));
  const Tensor index = without_repeats(as_numbers(inputs[1], exact, length), axis.dim);
  Shape along = Shape::filled(x.dim(), 1), places = index.shape();
  along[axis.dim] = count;
  places[axis.dim] = length;
  const Tensor numbers = (arange(count, exact, x.device()) + 1).reshape(along).expand(index.shape());
  const Tensor last = launch(kScatterAdd, {index, numbers}, {{places, exact}}, Attributes(Axis{axis.dim, true}))[0];
  const Tensor fetched =
      gathered(corner(inputs[2], inputs[1], -1).to(exact), maximum(last - 1, 0).expand(reached), axis);
  return where(filled_up(ne(last, 0).expand(reached), x.shape()), filled_up(fetched, x.shape()).to(dtype), x.to(dtype));
}

Tensor one_hot_of(Inputs inputs, const Options& options) {
  const int64_t classes = whole_number(options, "classes");
  TAPELINE_CHECK(classes > 0, "one_hot: it needs at least one class, not {}", classes);
  const DType exact = exact_dtype(DType::Float32, classes);
  const Tensor labels = as_numbers(inputs[0], exact, classes).unsqueeze(-1);
  const Operand count = checked_class_count(labels, {classes, kIgnoreIndex});
  return map({labels, arange(classes, exact, labels.device()), count}, DType::Float32,
             [](Arg label, Arg own, Arg classes) {
               return where((label >= 0) * (label < classes) + eq(label, kIgnoreIndex), eq(label, own), NAN);
             });
}

Tensor cumsum_of(Inputs inputs, const Options& options) {
  const Tensor x = is_floating(inputs[0].dtype()) ? inputs[0] : inputs[0].to(DType::Float64);
  const Axis axis = axis_of(x, options);
  const Tensor sums = launch(kCumsum, {x}, {{x.shape(), x.dtype()}}, Attributes(axis))[0];
  record_gradient(sums, {x}, {}, [dim = axis.dim](const Tensor& g, const auto&, const auto&) {
    return std::vector{flip(cumsum(flip(g, {dim}), dim), {dim})};
  });
  return is_floating(inputs[0].dtype()) ? sums : sums.to(DType::Int64);
}

const Op& kGather = define_op({.name = "gather", .arity = 2, .options = {{"dim", 0}}}, gather_of);
const Op& kIndexSelect = define_op({.name = "index_select", .arity = 2, .options = {{"dim", 0}}}, selection_of);
const Op& kScatterAdd = define_op(
    {.name = "scatter_add", .arity = 3, .cast_policy = CastPolicy::Promote, .options = {{"dim", 0}}}, scatter_add_of);
const Op& kScatter =
    define_op({.name = "scatter", .arity = 3, .cast_policy = CastPolicy::Promote, .options = {{"dim", 0}}}, scatter_of);
const Op& kOneHot = define_op({.name = "one_hot", .options = {{"classes", 0}}}, one_hot_of);
const Op& kCumsum =
    define_op({.name = "cumsum", .cast_policy = CastPolicy::Float32, .options = {{"dim", 0}}}, cumsum_of);

}  // namespace

Operand checked_class_count(const Tensor& labels, const LabelRange& range) {
  static const Op* const check = new Op({.name = "label check", .is_built_in = true});
  if (labels.numel() == 0 || !engine_of(labels).backend().streams(*check)) return range.classes;
  return launch(*check, {labels}, {{{}, labels.dtype()}}, Attributes(range))[0];
}

Tensor gather(const Tensor& x, int dim, const Tensor& index) { return kGather({x, index}, {{"dim", dim}}); }
Tensor index_select(const Tensor& x, int dim, const Tensor& index) { return kIndexSelect({x, index}, {{"dim", dim}}); }
Tensor one_hot(const Tensor& labels, int64_t classes) { return kOneHot({labels}, {{"classes", classes}}); }
Tensor cumsum(const Tensor& x, int dim) { return kCumsum({x}, {{"dim", dim}}); }

Tensor scatter(const Tensor& x, int dim, const Tensor& index, const Tensor& source) {
  return kScatter({x, index, source}, {{"dim", dim}});
}

Tensor scatter_add(const Tensor& x, int dim, const Tensor& index, const Tensor& source) {
  return kScatterAdd({x, index, source}, {{"dim", dim}});
}

}  // namespace tapeline
