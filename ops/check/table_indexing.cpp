// Cases for the ops that choose elements by their place, and for attention, which chooses them by their content.

#include <cmath>
#include <numeric>

#include "ops/check/table_parts.h"

namespace tapeline::reference {
namespace {

SampleInput indices(const Shape& shape, int64_t length, DType dtype = DType::Int64) {
  return {shape, 0, static_cast<double>(length - 1), dtype};
}

int64_t whole_at(const Array& array, Index index) { return static_cast<int64_t>(at(array, index)); }

template <bool Adds>
Array scattered(A x) {
  Array result = x[0];
  for_each_index(x[1].shape, [&](Index i) {
    double& target = result.values[position(result.shape, with(i, 1, whole_at(x[1], i)))];
    target = Adds ? target + at(x[2], i) : at(x[2], i);
  });
  return result;
}

/// x[0][rows, :, columns] = values, for x of [3, 2, 4] and indices that broadcast to [2, 3].
template <bool Adds>
Array put(A x) {
  Array result = x[0];
  for_each_index({2, 3, 2}, [&](Index i) {
    const Shape chosen{(whole_at(x[1], {i[0], 0}) + 3) % 3, i[2], whole_at(x[2], {i[1]})};
    double& target = result.values[position(result.shape, chosen)];
    target = Adds ? target + at(x[3], i) : at(x[3], i);
  });
  return result;
}

/// The first `count` values along dimension 1 in order, or their places.
Array ordered(const Array& x, int64_t count, bool descending, bool gives_places) {
  return generate(with(x.shape, 1, count), [&](Index i) {
    std::vector<int64_t> places(x.shape[1]);
    std::iota(places.begin(), places.end(), 0);
    std::ranges::stable_sort(places, {}, [&](int64_t j) { return (descending ? -1 : 1) * at(x, with(i, 1, j)); });
    return gives_places ? static_cast<double>(places[i[1]]) : at(x, with(i, 1, places[i[1]]));
  });
}

Array summed(A x) {
  Array result = x[0];
  for_each_index(result.shape, [&](Index i) {
    if (i[1] > 0) result.values[position(result.shape, i)] += at(result, with(i, 1, i[1] - 1));
  });
  return result;
}

OpCase pad_case(const char* name, PadMode mode) {
  const auto inside = [mode](int64_t index, int64_t size) {
    if (mode == PadMode::Replicate) return std::clamp<int64_t>(index, 0, size - 1);
    return index < size ? std::abs(index) : 2 * (size - 1) - index;
  };
  return {name,
          [mode](T x) {
            return pad(x[0], {3, -2, 1, 2}, mode);
          },
          each_of({{2, 3, 3, 4}, {1, 2, 40, 31}, {0, 1, 3, 4}}),
          [inside](A x) {
            const Shape& s = x[0].shape;
            return generate({s[0], s[1], s[2] + 3, s[3] + 1}, [&](Index i) {
              return at(x[0], {i[0], i[1], inside(i[2] - 1, s[2]), inside(i[3] - 3, s[3])});
            });
          }};
}

OpCase shuffle_case(const char* name, int64_t factor, int dims, const std::vector<Shape>& shapes) {
  return {name, [=](T x) { return pixel_shuffle(x[0], factor, dims); }, each_of(shapes),
          [=](A x) {
            Shape shape = x[0].shape;
            const int channel = shape.size() - dims - 1;
            for (int dim = channel + 1; dim < shape.size(); ++dim) {
              shape[channel] /= factor;
              shape[dim] *= factor;
            }
            return generate(shape, [&](Shape i) {
              for (int dim = channel + 1; dim < shape.size(); ++dim) {
                i[channel] = i[channel] * factor + i[dim] % factor;
                i[dim] /= factor;
              }
              return at(x[0], i);
            });
          }};
}

/// For [batch, positions, features]. `bias` gives what is added to the score of a query and a key.
Array attended(A x, double scale, const std::function<double(int64_t, int64_t)>& bias) {
  return generate(with(x[0].shape, 2, x[2].shape[2]), [&](Index i) {
    double total = 0, weights = 0;
    for (int64_t key = 0; key < x[1].shape[1]; ++key) {
      double score = 0;
      for (int64_t f = 0; f < x[0].shape[2]; ++f) score += at(x[0], with(i, 2, f)) * at(x[1], {i[0], key, f});
      const double weight = std::exp(score * scale + bias(i[1], key));
      total += weight * at(x[2], with(i, 1, key));
      weights += weight;
    }
    return weights > 0 ? total / weights : 0;
  });
}

void add_attention_cases(Table& table) {
  const Sample small = inputs({{2, 5, 4}, {2, 3, 4}, {2, 3, 7}});
  const auto masked = [&](const SampleInput& mask) { return Sample{small[0], small[1], small[2], mask}; };
  const size_t first = table.size();
  // clang-format off
  table.insert(table.end(), {
      {"attention", [](T x) { return scaled_dot_product_attention(x[0], x[1], x[2], {.mask = x[3]}); },
       {masked({{5, 3}}), inputs({{3, 19, 9}, {1, 21, 9}, {1, 21, 2}, {1, 21}}), inputs({{0, 2, 4}, {0, 3, 4}, {0, 3, 1}, {2, 3}})},
       [](A x) { return attended(x, 1 / std::sqrt(x[0].shape[2]), [&](int64_t q, int64_t k) { return at(x[3], {q, k}); }); }},
      {"attention_causal",
       [](T x) { return scaled_dot_product_attention(x[0], x[1], x[2], {.is_causal = true, .scale = 0.3}); }, {small},
       [](A x) { return attended(x, 0.3, [](int64_t q, int64_t k) { return k <= q ? 0 : -HUGE_VAL; }); }},
      {"attention_masked", [](T x) { return scaled_dot_product_attention(x[0], x[1], x[2], {.mask = x[3]}); },
       {masked({{5, 3}, 0, 1, DType::Bool}), masked({{5, 1}, 0, 1, DType::Bool})},
       [](A x) { return attended(x, 0.5, [&](int64_t q, int64_t k) { return std::log(at(x[3], {q, k})); }); }},
  });
  // clang-format on
  for (size_t i = first; i < table.size(); ++i) table[i].library_kernels = true;
}

}  // namespace

void add_indexing_cases(Table& table) {
  const Sample subscripted{{{3, 2, 4}}, {{2, 1}, -3, 2, DType::Int64}, indices({3}, 4), {{3, 2}}};
  // clang-format off
  table.insert(table.end(), {
      {"gather", [](T x) { return gather(x[0], 1, x[1]); },
       {{{{3, 5, 4}}, indices({2, 7, 3}, 5)}, {{{2, 3, 300}}, indices({2, 70, 300}, 3, DType::Int16)},
        {{{2, 4}}, indices({2, 0}, 4)}},
       [](A x) { return generate(x[1].shape, [&](Index i) { return at(x[0], with(i, 1, whole_at(x[1], i))); }); }},
      {"index_select", [](T x) { return index_select(x[0], -2, x[1]); },
       {{{{2, 3, 5, 4}}, indices({7}, 5, DType::Int32)}, {{{0, 1, 2, 3}}, indices({1}, 2)}},
       [](A x) {
         return generate(with(x[0].shape, 2, x[1].shape[0]),
                         [&](Index i) { return at(x[0], with(i, 2, whole_at(x[1], {i[2]}))); });
       }},
      {"scatter_add", [](T x) { return scatter_add(x[0], 1, x[1], x[2]); },
       {{{{3, 5, 4}}, indices({2, 7, 3}, 5), {{2, 8, 5}}}, {{{2, 3, 300}}, indices({2, 70, 300}, 3), {{2, 70, 300}}},
        {{{2, 4}}, indices({2, 0}, 4), {{2, 0}}}},
       scattered<true>},
      {"scatter", [](T x) { return scatter(x[0], 1, x[1], x[2]); },
       {{{{3, 5, 4}}, indices({2, 7, 3}, 5), {{2, 8, 5}}}, {{{2, 4}}, indices({2, 0}, 4), {{2, 0}}}}, scattered<false>},
      {"index", [](T x) { return index(x[0], {x[1], {}, x[2]}); }, {subscripted}, [](A x) {
         return generate({2, 3, 2}, [&](Index i) {
           return at(x[0], {(whole_at(x[1], {i[0], 0}) + 3) % 3, i[2], whole_at(x[2], {i[1]})});
         });
       }},
      {"index_put", [](T x) { return index_put(x[0], {x[1], {}, x[2]}, x[3]); }, {subscripted}, put<false>},
      {"index_put_adding", [](T x) { return index_put(x[0], {x[1], {}, x[2]}, x[3], true); }, {subscripted}, put<true>},
      without_gradient({"nonzero", [](T x) { return nonzero(x[0]); }, {{indices({9}, 2)}}, [](A x) {
         Array places{{0, 1}};
         for (int i = 0; i < 9; ++i) places.values.resize(places.shape[0] += x[0].values[i] != 0 ? 1 : 0, i);
         return places;
       }}),
      {"embedding", [](T x) { return embedding(x[0], x[1]); }, {{indices({2, 7}, 5), {{5, 3}}}}, [](A x) {
         return generate({2, 7, 3}, [&](Index i) { return at(x[1], {whole_at(x[0], {i[0], i[1]}), i[2]}); });
       }},
      {"sort", [](T x) { return sort(x[0], 1).values; }, each_of({{2, 7, 3}, {2, 0}}),
       [](A x) { return ordered(x[0], x[0].shape[1], false, false); }},
      {"topk", [](T x) { return topk(x[0], 3, 1).values; }, each_of({{2, 7, 3}}),
       [](A x) { return ordered(x[0], 3, true, false); }},
      without_gradient({"argsort", [](T x) { return argsort(x[0], 1, true); }, {{indices({2, 7, 3}, 3, DType::Int16)}},
                        [](A x) { return ordered(x[0], 7, true, true); }}),
      {.name = "einsum", .call = [](T x) { return einsum("...ij,kjj->k...i", x); }, .samples = {inputs({{2, 3, 4}, {5, 4, 4}})},
       .reference = [](A x) {
         return generate({5, 2, 3}, [&](Index i) {
           double total = 0;
           for (int64_t j = 0; j < 4; ++j) total += at(x[0], {i[1], i[2], j}) * at(x[1], {i[0], j, j});
           return total;
         });
       }, .library_kernels = true},
      without_gradient({"one_hot", [](T x) { return one_hot(x[0], 5); },
                        {{indices({2, 3, 7}, 5, DType::Int16)}, {indices({}, 5)}, {indices({0}, 5)}},
                        [](A x) {
                          Shape shape = x[0].shape;
                          shape.push_back(5);
                          return generate(shape, [&](Shape i) -> double {
                            const int64_t label = i.back();
                            i.erase(i.size() - 1);
                            return whole_at(x[0], i) == label;
                          });
                        }}),
      {"cumsum", [](T x) { return cumsum(x[0], 1); }, each_of({{2, 5, 3, 7}, {3, 60, 301}, {2, 99}, {2, 0}}), summed},
      pad_case("pad_reflect", PadMode::Reflect),
      pad_case("pad_replicate", PadMode::Replicate),
      shuffle_case("pixel_shuffle", 3, 2, {{2, 18, 3, 5}, {9, 1, 1}, {0, 9, 2, 2}}),
      shuffle_case("pixel_shuffle_3d", 2, 3, {{2, 24, 2, 3, 5}}),
  });
  // clang-format on
  add_attention_cases(table);
}

}  // namespace tapeline::reference
