// sort, argsort and topk. Equal values keep their order and NaN is the largest, so there is only one right result.

#include <bit>

#include "framework/engine/engine.h"
#include "ops/define.h"

namespace tapeline {
namespace {

extern const Op& kArgsort;

/// For a device without the kernel: Batcher's bitonic network, on the rows of a matrix. Each pass is one formula.
Tensor order_by_network(const Tensor& rows, bool descending, DType place_dtype) {
  const int64_t length = rows.size(1), size = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(length)));
  // The padding comes last even among equal values, by its places.
  Tensor keys = pad(descending ? -rows : rows, {0, size - length}, descending ? HUGE_VAL : NAN);
  Tensor places = arange(size, place_dtype, rows.device()).expand(keys.shape()).contiguous();
  const Tensor is_second = arange(2, DType::Float32, rows.device()).unsqueeze(1);
  const auto swaps = [descending](Arg key, Arg place, Arg other_key, Arg other_place, Arg is_second) {
    const Expr is_nan = ne(key, key), other_is_nan = ne(other_key, other_key);
    const Expr by_key = where(is_nan + other_is_nan, descending ? other_is_nan : is_nan, other_key < key);
    return ne(where(eq(key, other_key) + is_nan * other_is_nan, other_place < place, by_key), is_second);
  };
  for (int64_t run = 2; run <= size; run *= 2) {
    for (int64_t gap = run / 2; gap > 0; gap /= 2) {
      keys = keys.reshape({-1, 2, gap});
      places = places.reshape({-1, 2, gap});
      // Two sorted halves meet in mirror image, which spares the network its descending runs.
      const Shape mirrored = gap == run / 2 ? Shape{1, 2} : Shape{1};
      const Tensor other_keys = flip(keys, mirrored), other_places = flip(places, mirrored);
      const Tensor swapped = map({keys, places, other_keys, other_places, is_second}, DType::Bool, swaps);
      keys = where(swapped, other_keys, keys);
      places = where(swapped, other_places, places);
    }
  }
  return places.reshape({-1, size});
}

/// The places of the first `count` values in order, along the options' dimension.
Tensor ordered_places(const Tensor& x, const Options& options, bool descending, std::optional<int64_t> count = {}) {
  const std::string_view op = OpScope::label().name;
  const int dim = normalize_dim(op, whole_number(options, "dim"), std::max(x.dim(), 1));
  const Tensor lines = x.dim() == 0 ? x.detach().unsqueeze(0) : x.detach().movedim(dim, -1);
  Shape shape = lines.shape();
  const int64_t length = shape.back(), kept = shape.back() = count.value_or(length);
  TAPELINE_CHECK(kept >= 0 && kept <= length, "{}: there are no {} values among {}", op, kept, length);
  Tensor places = zeros(shape, DType::Int64, x.device());
  if (shape.product() > 0) {
    const DType exact = exact_dtype(x.dtype(), length);
    const Tensor rows = lines.to(exact).reshape({-1, length});
    const Tensor order =
        engine_of(x).backend().streams(kArgsort)
            ? launch(kArgsort, {rows}, {{{rows.size(0), kept}, exact}}, Attributes(SortOrder{descending}))[0]
            : order_by_network(rows, descending, exact).slice(1, 0, kept);
    places = order.to(DType::Int64).reshape(shape);
  }
  return x.dim() == 0 ? places.reshape({}) : places.movedim(-1, dim);
}

Tensor argsort_of(Inputs x, const Options& options) {
  return ordered_places(x[0], options, options.flag("descending"));
}

std::vector<Tensor> with_values(const Tensor& x, const Tensor& places, const Options& options) {
  return {x.dim() == 0 ? x.clone() : gather(x, static_cast<int>(options.number("dim")), places), places};
}

std::vector<Tensor> sort_of(Inputs x, const Options& options) {
  return with_values(x[0], argsort_of(x, options), options);
}

std::vector<Tensor> topk_of(Inputs x, const Options& options) {
  return with_values(x[0], ordered_places(x[0], options, options.flag("largest"), whole_number(options, "k")), options);
}

Options sort_options(int dim = -1, bool descending = false) { return {{"dim", dim}, {"descending", descending}}; }

const Op& kArgsort = define_op({.name = "argsort", .options = sort_options()}, argsort_of);
const Op& kSort = define_op({.name = "sort", .options = sort_options(), .composition = sort_of});
const Op& kTopk =
    define_op({.name = "topk", .options = {{"k", 1}, {"dim", -1}, {"largest", true}}, .composition = topk_of});

}  // namespace

Tensor argsort(const Tensor& x, int dim, bool descending) { return kArgsort({x}, sort_options(dim, descending)); }
Chosen sort(const Tensor& x, int dim, bool descending) {
  return as_chosen(kSort.call({x}, sort_options(dim, descending)));
}

Chosen topk(const Tensor& x, int64_t k, int dim, bool largest) {
  return as_chosen(kTopk.call({x}, {{"k", k}, {"dim", dim}, {"largest", largest}}));
}

}  // namespace tapeline
