// Indexing by tensors, as Python's x[:, rows, columns] does it, on top of the kernels of index.cpp.

#include "ops/define.h"

namespace tapeline {
namespace {

/// A tensor whose indexed dimensions are joined into one, and the places along that which the indices choose.
struct Subscript {
  Subscript(Tensor x, std::span<const Tensor> indices) {
    const std::string_view op = OpScope::label().name;
    int next = 0;
    for (const Tensor& index : indices) {
      if (!index.defined()) {
        ++next;
      } else if (index.dtype() != DType::Bool) {
        TAPELINE_CHECK(!is_floating(index.dtype()), "{}: an index must be integers or bool, not {}", op,
                       to_string(index.dtype()));
        add(x, next++, index);
      } else {
        if (index.dim() == 0) x = x.unsqueeze(next);
        const Tensor mask = index.dim() == 0 ? index.unsqueeze(0) : index, found = nonzero(mask);
        for (int axis = 0; axis < mask.dim(); ++axis) {
          add(x, next, found.select(1, axis));
          TAPELINE_CHECK(mask.size(axis) == x.size(next++), "{}: the mask {} does not fit the shape {}", op,
                         to_string(mask.shape()), to_string(x.shape()));
        }
      }
    }
    TAPELINE_CHECK(!dims.empty(), "{}: it needs at least one index", op);

    // As in NumPy, the indices' shape stands where they do if they are neighbours, and otherwise in front.
    dim = dims.back() - dims[0] < dims.size() ? static_cast<int>(dims[0]) : 0;
    for (int axis = 0; axis < x.dim(); ++axis) {
      if (std::ranges::count(dims, axis) == 0) order.push_back(axis);
    }
    for (int i = 0; i < dims.size(); ++i) order.insert(dim + i, dims[i]);
    lines = x.permute(order);
    permuted = lines.shape();
    lines = lines.flatten(dim, dim + dims.size() - 1);
    chosen = lines.shape();
    chosen.erase(dim);
    for (int i = 0; i < places.dim(); ++i) chosen.insert(dim + i, places.size(i));
    places = places.flatten();
  }

  void add(const Tensor& x, int axis, const Tensor& index) {
    TAPELINE_CHECK(axis < x.dim(), "{}: there are too many indices for the shape {}", OpScope::label().name,
                   to_string(x.shape()));
    const int64_t size = x.size(axis);
    const Tensor given = index.to(x.device()).to(DType::Int64);
    const Tensor fits = logical_and(ge(given, -size), lt(given, size));
    const Tensor from_start = where(logical_and(lt(given, 0), fits), given + size, given);
    // The joined dimension would hide an index that is out of range. On the CPU this look-up fails for it, and on other
    // devices the place stays negative.
    const Tensor own =
        index_select(arange(size, DType::Int64, x.device()), 0, from_start.flatten()).reshape(index.shape());
    places = places.defined() ? where(logical_and(fits, ge(places, 0)), places * size + own, -1) : where(fits, own, -1);
    dims.push_back(axis);
  }

  /// The indexed dimensions of x.
  Shape dims;
  /// x is put in this `order`, which gives the shape `permuted`, and is then flattened to `lines`.
  Shape order, permuted;
  Tensor lines;
  /// The joined dimension, and a vector of places along it.
  int dim = 0;
  Tensor places;
  /// The shape of what the indices choose.
  Shape chosen;
};

Tensor subscripted(Inputs inputs, const Options& /*options*/) {
  const Subscript at(inputs[0], std::span(inputs).subspan(1));
  return index_select(at.lines, at.dim, at.places).reshape(at.chosen);
}

Tensor assigned(Inputs inputs, const Options& options) {
  const Subscript at(inputs[0], std::span(inputs).subspan(2));
  Tensor values = inputs[1].to(at.lines.device()).to(at.lines.dtype());
  while (values.dim() > at.chosen.size() && values.size(0) == 1) values = values.squeeze(0);
  TAPELINE_CHECK(broadcast_shapes("index_put", values.shape(), at.chosen) == at.chosen,
                 "index_put: the values {} do not fit the chosen {}", to_string(values.shape()), to_string(at.chosen));
  Shape shape = at.lines.shape(), along = Shape::filled(shape.size(), 1);
  shape[at.dim] = along[at.dim] = at.places.numel();
  const Tensor places = at.places.reshape(along).expand(shape), source = values.expand(at.chosen).reshape(shape);
  const Tensor lines = (options.flag("accumulate") ? scatter_add : scatter)(at.lines, at.dim, places, source);
  return lines.reshape(at.permuted).permute(inverse_order(at.order)).reshape(inputs[0].shape());
}

Tensor nonzero_places(Inputs inputs, const Options& /*options*/) {
  const Tensor& x = inputs[0];
  const std::vector<uint8_t> is_set = ne(x, 0).to_vector<uint8_t>();
  const Shape strides = Layout::dense(x.shape(), x.dtype()).strides;
  std::vector<int64_t> places;
  for (int64_t i = 0; i < std::ssize(is_set); ++i) {
    for (int dim = 0; is_set[i] != 0 && dim < x.dim(); ++dim) places.push_back(i / strides[dim] % x.shape()[dim]);
  }
  return Tensor::from(places, {std::ranges::count(is_set, 1), x.dim()}, x.device());
}

Tensor embedded(Inputs inputs, const Options& options) {
  const Tensor &indices = inputs[0], &weight = inputs[1];
  TAPELINE_CHECK(weight.dim() == 2, "embedding: the weight {} is no matrix", to_string(weight.shape()));
  Shape shape = indices.shape();
  shape.push_back(weight.size(1));
  Tensor rows = index_select(weight, 0, indices.flatten()).reshape(shape);
  for (const int64_t fixed : options.integers("padding_idx")) {
    TAPELINE_CHECK(fixed >= -weight.size(0) && fixed < weight.size(0), "embedding: the weight {} has no row {}",
                   to_string(weight.shape()), fixed);
    rows = where(eq(indices, fixed < 0 ? fixed + weight.size(0) : fixed).unsqueeze(-1), rows.detach(), rows);
  }
  return rows;
}

constexpr int kMostIndices = Shape::kMaxRank;

const Op& kIndex =
    define_op({.name = "index", .arity = 1 + kMostIndices, .optional_inputs = kMostIndices}, subscripted);
const Op& kIndexPut = define_op({.name = "index_put",
                                 .arity = 2 + kMostIndices,
                                 .options = {{"accumulate", false}},
                                 .optional_inputs = kMostIndices},
                                assigned);
const Op& kNonzero = define_op({.name = "nonzero"}, nonzero_places);
const Op& kEmbedding = define_op({.name = "embedding", .arity = 2, .options = {{"padding_idx", Shape()}}}, embedded);

std::vector<Operand> with_indices(std::vector<Operand> first, const std::vector<Tensor>& indices) {
  first.insert(first.end(), indices.begin(), indices.end());
  return first;
}

}  // namespace

Tensor index(const Tensor& x, const std::vector<Tensor>& indices) { return kIndex(with_indices({x}, indices)); }
Tensor nonzero(const Tensor& x) { return kNonzero({x}); }

Tensor index_put(const Tensor& x, const std::vector<Tensor>& indices, const Tensor& values, bool accumulate) {
  return kIndexPut(with_indices({x, values}, indices), {{"accumulate", accumulate}});
}

Tensor embedding(const Tensor& indices, const Tensor& weight, std::optional<int64_t> padding_idx) {
  return kEmbedding({indices, weight}, {{"padding_idx", padding_idx ? Shape{*padding_idx} : Shape()}});
}

}  // namespace tapeline
