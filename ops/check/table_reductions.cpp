// Ops over groups of elements: reductions, norms and losses.

#include <tapeline/losses.h>

#include <cmath>
#include <numeric>

#include "ops/check/table_parts.h"

namespace tapeline::reference {
namespace {

using V = const std::vector<double>&;
using Statistic = double (*)(V);

double total(V x) { return std::accumulate(x.begin(), x.end(), 0.0); }
double average(V x) { return total(x) / static_cast<double>(x.size()); }
double largest(V x) { return *std::ranges::max_element(x); }

double spread(V x) {
  const double middle = average(x);
  double squares = 0;
  for (const double value : x) squares += (value - middle) * (value - middle);
  return squares / static_cast<double>(x.size());
}

double unbiased_spread(V x) { return spread(x) * static_cast<double>(x.size()) / (static_cast<double>(x.size()) - 1); }

double log_sum_exp(V x) {
  double powers = 0;
  for (const double value : x) powers += std::exp(value);
  return std::log(powers);
}

/// The dimensions stay, with size 1.
Array reduced(const Array& x, const Shape& dims, Statistic statistic) {
  Array result{x.shape};
  for (const int64_t dim : dims) result.shape[dim] = 1;
  std::vector<std::vector<double>> groups(result.shape.product());
  size_t next = 0;
  for_each_index(x.shape, [&](Index i) { groups[position(result.shape, i)].push_back(x.values[next++]); });
  for (V group : groups) result.values.push_back(statistic(group));
  return result;
}

Shape dims_from(int first, int rank) {
  Shape dims;
  for (int dim = first; dim < rank; ++dim) dims.push_back(dim);
  return dims;
}

using Reduction = std::function<Tensor(const Tensor&, const Shape& dims, bool keepdim)>;

void add_reduction(Table& table, const std::string& name, const Reduction& op, Statistic statistic) {
  table.push_back({name, [op](T x) { return op(x[0], {1}, true); },
                   each_of({{2, 3, 5, 7}, {3, 1100}, {2, 70, 530}, {0, 3, 2}}),
                   [=](A x) { return reduced(x[0], {1}, statistic); }});
  table.push_back({name + "_apart",
                   [op](T x) {
                     return op(x[0], {-1, 0, 2}, false);
                   },
                   each_of({{2, 3, 5, 7}, {3, 17, 20, 19}}),
                   [=](A x) {
                     return Array{{x[0].shape[1]}, reduced(x[0], {0, 2, 3}, statistic).values};
                   }});
  table.push_back({name + "_of_all", [op](T x) { return op(x[0], {}, false); }, each_of({{3, 5}, {2, 3, 3001}}),
                   [=](A x) {
                     return Array{{}, {statistic(x[0].values)}};
                   }});
}

Array log_probabilities(const Array& x) {
  const Array sums = reduced(x, {1}, log_sum_exp);
  return generate(x.shape, [&](Index i) { return at(x, i) - at(sums, i); });
}

Array exponentials(Array x) {
  for (double& value : x.values) value = std::exp(value);
  return x;
}

Array standardized(const Array& x, const Shape& dims) {
  const Array means = reduced(x, dims, average), variances = reduced(x, dims, spread);
  return generate(x.shape, [&](Index i) { return (at(x, i) - at(means, i)) / std::sqrt(at(variances, i) + 1e-5); });
}

/// With x[1] as the channels' weights, and x[2] as their biases.
Array affine(const Array& normal, A x) {
  return generate(normal.shape, [&](Index i) { return at(normal, i) * x[1].values[i[1]] + x[2].values[i[1]]; });
}

Shape batch_dims(const Array& x) { return with(dims_from(1, x.shape.size()), 0, 0); }

std::vector<Sample> norm_samples() {
  std::vector<Sample> samples;
  for (const Shape& shape : {Shape{3, 4, 5, 7}, Shape{2, 6, 9}, Shape{2, 18, 3, 9, 11}, Shape{0, 4, 3}}) {
    samples.push_back(inputs({shape, {shape[1]}, {shape[1]}}));
  }
  // A mean that is large beside the spread.
  samples.push_back({{{2, 4, 41}, 100, 120}, {{4}}, {{4}}});
  return samples;
}

constexpr int64_t kIgnored = -1;

/// Logits, labels, and class weights.
std::vector<Sample> label_samples() {
  std::vector<Sample> samples;
  for (const Shape& shape : {Shape{2, 3, 5, 7}, Shape{9, 4}, Shape{2, 2, 5, 17, 19}, Shape{0, 3, 2}}) {
    Shape pixels = shape;
    pixels.erase(1);
    samples.push_back({{shape, -3, 3},
                       {pixels, kIgnored, static_cast<double>(shape[1] - 1), DType::Int16},
                       {{shape[1]}, 0.5, 2, DType::Float32}});
  }
  return samples;
}

double label_at(A x, Shape index) {
  index.erase(1);
  return at(x[1], index);
}

Array ratio(double sum, double weight) { return {{}, {weight == 0 ? 0 : sum / weight}}; }

Array focal(A x, double gamma, bool weighted) {
  const Array logs = log_probabilities(x[0]);
  double sum = 0, weights = 0;
  for_each_index(logs.shape, [&](Index i) {
    if (label_at(x, i) != static_cast<double>(i[1])) return;
    const double weight = weighted ? x[2].values[i[1]] : 1;
    sum -= weight * at(logs, i) * std::pow(1 - std::exp(at(logs, i)), gamma);
    weights += weight;
  });
  return ratio(sum, weights);
}

Array dice(A x) {
  const Array p = exponentials(log_probabilities(x[0]));
  std::vector<double> shared(p.shape[1]), sizes(p.shape[1]), scores;
  for_each_index(p.shape, [&](Index i) {
    if (label_at(x, i) == kIgnored) return;
    const double truth = label_at(x, i) == static_cast<double>(i[1]) ? 1 : 0;
    shared[i[1]] += at(p, i) * truth;
    sizes[i[1]] += at(p, i) + truth;
  });
  for (size_t c = 1; c < shared.size(); ++c) scores.push_back((2 * shared[c] + 1) / (sizes[c] + 1));
  return {{}, {1 - average(scores)}};
}

OpCase elementwise_loss(const char* name, Tensor (*op)(const Tensor&, const Tensor&, const Tensor&),
                        double (*loss)(double x, double target)) {
  return {name,
          [op](T x) { return op(x[0], x[1], x.size() > 2 ? x[2] : Tensor()); },
          {inputs({{2, 3, 5}, {2, 3, 5}}),
           inputs({{0, 3}, {0, 3}}),
           {{{2, 3, 5, 7}}, {{2, 3, 5, 7}, 0, 1}, {{2, 1, 5, 7}, 0, 1, DType::Bool}},
           {{{2, 3}}, {{2, 3}}, {{2, 1}, 0, 0, DType::Bool}}},
          [loss](A x) {
            double sum = 0, count = 0;
            for_each_index(x[0].shape, [&](Index i) {
              const double scored = x.size() > 2 ? at(x[2], i) : 1;
              sum += scored * loss(at(x[0], i), at(x[1], i));
              count += scored;
            });
            return ratio(sum, count);
          }};
}

}  // namespace

void add_reduction_cases(Table& table) {
  add_reduction(table, "sum", sum, total);
  add_reduction(table, "mean", mean, average);
  add_reduction(table, "amax", amax, largest);
  add_reduction(table, "amin", amin, [](V x) { return *std::ranges::min_element(x); });
  add_reduction(
      table, "var", [](const Tensor& x, const Shape& dims, bool keepdim) { return var(x, dims, 1, keepdim); },
      unbiased_spread);
  const std::vector<Sample> samples = each_of({{2, 3, 5, 7}, {3, 1100}, {4, 1}, {0, 3, 2}});
  const Statistic first_largest = [](V x) { return static_cast<double>(std::ranges::max_element(x) - x.begin()); };
  table.insert(table.end(), {
                                {"sum_of_whole_numbers_or_none",
                                 [](T x) { return sum(x[0], {1}, true); },
                                 {{{{3, 700}, -1e8, 1e8, DType::Int32}}, {{{2, 900}, 0, 1, DType::Bool}}, {{{3, 0}}}},
                                 [](A x) { return reduced(x[0], {1}, total); }},
                                without_gradient({"argmax", [](T x) { return argmax(x[0], 1, true); }, samples,
                                                  [=](A x) { return reduced(x[0], {1}, first_largest); }}),
                                {"log_softmax", [](T x) { return log_softmax(x[0], 1); }, samples,
                                 [](A x) { return log_probabilities(x[0]); }},
                                {"softmax", [](T x) { return softmax(x[0], 1); }, samples,
                                 [](A x) { return exponentials(log_probabilities(x[0])); }},
                            });
}

void add_norm_cases(Table& table) {
  table.push_back({"batch_norm", [](T x) { return batch_norm(x[0], {}, {}, x[1], x[2], true); }, norm_samples(),
                   [](A x) { return affine(standardized(x[0], batch_dims(x[0])), x); }});
  table.push_back({"instance_norm", [](T x) { return instance_norm(x[0], x[1], x[2]); }, norm_samples(),
                   [](A x) { return affine(standardized(x[0], dims_from(2, x[0].shape.size())), x); }});
  table.push_back({"group_norm", [](T x) { return group_norm(x[0], 2, x[1], x[2]); }, norm_samples(),
                   [](A x) {
                     const Shape& shape = x[0].shape;
                     const Array grouped{{shape[0], 2, shape.from(1).product() / 2}, x[0].values};
                     return affine({shape, standardized(grouped, {2}).values}, x);
                   }});
  table.push_back(
      {"layer_norm",
       [](T x) { return layer_norm(x[0], x[1].shape(), x[1], x[2]); },
       {inputs({{2, 3, 5, 7}, {5, 7}, {5, 7}}), inputs({{4, 600}, {600}, {600}}), inputs({{0, 3}, {3}, {3}})},
       [](A x) {
         const int rank = x[0].shape.size();
         const Array normal = standardized(x[0], dims_from(rank - x[1].shape.size(), rank));
         return generate(normal.shape, [&](Index i) { return at(normal, i) * at(x[1], i) + at(x[2], i); });
       }});

  const std::vector<Sample> with_statistics{
      {{{3, 4, 5, 7}}, {{4}}, {{4}}, {{4}, -1, 1, DType::Float32}, {{4}, 0.5, 2, DType::Float32}}};
  table.push_back({"batch_norm_outside_training", [](T x) { return batch_norm(x[0], x[3], x[4], x[1], x[2]); },
                   with_statistics,
                   [](A x) {
                     const auto normal = [&](Index i) {
                       return (at(x[0], i) - x[3].values[i[1]]) / std::sqrt(x[4].values[i[1]] + 1e-5);
                     };
                     return affine(generate(x[0].shape, normal), x);
                   }});
  table.push_back(
      {"batch_norm_running_statistics",
       [](T x) {
         batch_norm(x[0], x[3], x[4], {}, {}, true, 0.25);
         return stack({x[3], x[4]});
       },
       with_statistics,
       [](A x) {
         const Arrays batch{reduced(x[0], batch_dims(x[0]), average), reduced(x[0], batch_dims(x[0]), unbiased_spread)};
         return generate({2, 4},
                         [&](Index i) { return 0.75 * x[3 + i[0]].values[i[1]] + 0.25 * batch[i[0]].values[i[1]]; });
       },
       {DType::Float32, DType::Float16, DType::BFloat16},
       false});
}

void add_loss_cases(Table& table) {
  table.insert(table.end(),
               {
                   {"cross_entropy", [](T x) { return cross_entropy(x[0], x[1], {}, kIgnored); }, label_samples(),
                    [](A x) { return focal(x, 0, false); }},
                   {"cross_entropy_weighted", [](T x) { return cross_entropy(x[0], x[1], x[2], kIgnored); },
                    label_samples(), [](A x) { return focal(x, 0, true); }},
                   {"cross_entropy_soft",
                    [](T x) { return cross_entropy(x[0], x[1], {}, kIgnored, 0.2); },
                    {{{{2, 3, 5}}, {{2, 3, 5}, 0, 1}}},
                    [](A x) {
                      double total = 0;
                      for_each_index(x[0].shape, [&](Index i) {
                        double powers = 0;
                        for (int64_t c = 0; c < 3; ++c) powers += std::exp(at(x[0], with(i, 1, c)));
                        total += (0.8 * at(x[1], i) + 0.2 / 3) * (std::log(powers) - at(x[0], i));
                      });
                      return Array{{}, {total / 10}};
                    }},
                   {"focal", [](T x) { return focal_loss(x[0], x[1], 1.5, kIgnored); }, label_samples(),
                    [](A x) { return focal(x, 1.5, false); }},
                   {"dice", [](T x) { return dice_loss(x[0], x[1], kIgnored); }, label_samples(), dice},
                   elementwise_loss("bce", binary_cross_entropy_with_logits,
                                    [](double x, double t) {
                                      return t * std::log1p(std::exp(-x)) + (1 - t) * std::log1p(std::exp(x));
                                    }),
                   elementwise_loss("mse", mse_loss, [](double x, double t) { return (x - t) * (x - t); }),
                   elementwise_loss("l1", l1_loss, [](double x, double t) { return std::abs(x - t); }),
               });
}

}  // namespace tapeline::reference
