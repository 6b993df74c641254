// The table, and its ops that take or move one element at a time.

#include <tapeline/layout.h>
#include <tapeline/math.h>
#include <tapeline/op.h>
#include <tapeline/op_check.h>
#include <tapeline/random.h>

#include <bit>
#include <cmath>

#include "framework/numeric/digest.h"
#include "framework/numeric/philox.h"
#include "ops/check/table_parts.h"

namespace tapeline::reference {
namespace {

using V = const std::vector<double>&;

OpCase unary(const char* name, Tensor (*op)(const Tensor&, const Tensor&), double (*value)(double), double low = -4,
             double high = 4) {
  return pointwise_case(
      name, 1, [op](T x) { return op(x[0], {}); }, [value](V x) { return value(x[0]); }, low, high);
}

OpCase binary(const char* name, Tensor (*op)(const Operand&, const Operand&, const Tensor&),
              double (*value)(double, double), double low = -2, double high = 2) {
  return pointwise_case(
      name, 2, [op](T x) { return op(x[0], x[1], {}); }, [value](V x) { return value(x[0], x[1]); }, low, high);
}

/// The same case on whole numbers from 0 to `high`.
OpCase on(DType dtype, double high, OpCase op) {
  op.name += "_" + to_string(dtype);
  op.dtypes = {DType::Float32};
  for (Sample& sample : op.samples) {
    for (SampleInput& input : sample) input = {input.shape, 0, high, dtype};
  }
  return op;
}

/// Moves elements: `source` gives the index that a result's index reads, and `shape` the result's shape.
OpCase moving(const char* name, TensorFunction call, Shape (*shape)(Index), Shape (*source)(Index index, Index sizes)) {
  return {name, std::move(call), each_of({{2, 3, 5, 7}, {3, 2, 33, 40}, {0, 3, 4, 5}}),
          [=](A x) { return generate(shape(x[0].shape), [&](Index i) { return at(x[0], source(i, x[0].shape)); }); }};
}

/// Keeps the row-major order.
OpCase reshaping(const char* name, TensorFunction call, Shape (*shape)(Index)) {
  return {name, std::move(call), each_of({{2, 3, 1, 7}, {3, 5, 1, 2}, {0, 3, 1, 5}}), [=](A x) {
            return Array{shape(x[0].shape), x[0].values};
          }};
}

Array joined(A parts, int dim) {
  int64_t total = 0;
  for (const Array& part : parts) total += part.shape[dim];
  return generate(with(parts[0].shape, dim, total), [&](Shape index) {
    size_t part = 0;
    while (index[dim] >= parts[part].shape[dim]) index[dim] -= parts[part++].shape[dim];
    return at(parts[part], index);
  });
}

RandomStream test_stream() { return {1, "table"}; }

/// What the op's draw number `draw` from test_stream() gives.
Array uniform(const Shape& shape, int draw = 0) {
  RandomStream stream = test_stream();
  uint64_t key = 0;
  for (int i = 0; i <= draw; ++i) key = stream.bits64();
  return generate(shape, [&](Index index) {
    const int64_t i = position(shape, index);
    return numeric::philox(key, i / 4, 0).word[i % 4] / 256 * 0x1p-24;  // NOLINT(bugprone-integer-division)
  });
}

OpCase random_case(const char* name, Tensor (*call)(const Tensor&), double (*value)(double x, double u, double v)) {
  return {name,
          [call](T x) {
            const RandomScope scope(test_stream());
            return call(x[0]);
          },
          each_of({{3, 5, 7}, {20001}, {}, {0, 2}}),
          [value](A x) {
            const Array u = uniform(x[0].shape), v = uniform(x[0].shape, 1);
            return generate(x[0].shape, [&](Index i) { return value(at(x[0], i), at(u, i), at(v, i)); });
          }};
}

Array digest(A x) {
  uint64_t total = 0;
  for (size_t i = 0; i < x[0].values.size(); ++i) total += numeric::digest_share(static_cast<float>(x[0].values[i]), i);
  return generate({numeric::kDigestPieces}, [&](Index i) { return static_cast<double>(total >> 16 * i[0] & 0xFFFF); });
}

}  // namespace

void add_pointwise_cases(Table& table) {
  const OpCase sum = binary("add", add, [](double a, double b) { return a + b; });
  const OpCase product = binary("mul", mul, [](double a, double b) { return a * b; });
  const OpCase quotient = binary(
      "div", div, [](double a, double b) { return a / b; }, 0.5, 3);
  const OpCase equal = binary(
      "eq", eq, [](double a, double b) -> double { return a == b; }, 1, 1.05);
  const auto comparison = [](const char* name, Tensor (*op)(const Operand&, const Operand&, const Tensor&),
                             double (*value)(double, double)) {
    return without_gradient(binary(name, op, value, 1, 1.05));
  };
  // clang-format off
  table.insert(table.end(), {
      sum, product, quotient, without_gradient(equal),
      on(DType::Int64, 1e9, sum), on(DType::UInt8, 100, sum), on(DType::Int16, 150, product), on(DType::Int32, 3, equal),
      binary("sub", sub, [](double a, double b) { return a - b; }),
      binary("pow", pow, [](double a, double b) { return std::pow(a, b); }, 0.25, 2),
      binary("minimum", minimum, [](double a, double b) { return std::min(a, b); }),
      binary("maximum", maximum, [](double a, double b) { return std::max(a, b); }),
      comparison("ne", ne, [](double a, double b) -> double { return a != b; }),
      comparison("lt", lt, [](double a, double b) -> double { return a < b; }),
      comparison("le", le, [](double a, double b) -> double { return a <= b; }),
      comparison("gt", gt, [](double a, double b) -> double { return a > b; }),
      comparison("ge", ge, [](double a, double b) -> double { return a >= b; }),
      unary("neg", neg, [](double x) { return -x; }),
      unary("abs", abs, [](double x) { return std::abs(x); }),
      unary("floor", floor, [](double x) { return std::floor(x); }),
      unary("square", square, [](double x) { return x * x; }),
      unary("sqrt", sqrt, [](double x) { return std::sqrt(x); }, 0.1),
      unary("exp", exp, [](double x) { return std::exp(x); }),
      unary("log", log, [](double x) { return std::log(x); }, 0.1),
      unary("erf", erf, [](double x) { return std::erf(x); }),
      unary("sin", sin, [](double x) { return std::sin(x); }),
      unary("cos", cos, [](double x) { return std::cos(x); }),
      unary("relu", relu, [](double x) { return std::max(x, 0.0); }),
      unary("sigmoid", sigmoid, [](double x) { return 1 / (1 + std::exp(-x)); }),
      unary("tanh", tanh, [](double x) { return std::tanh(x); }),
      unary("silu", silu, [](double x) { return x / (1 + std::exp(-x)); }),
      unary("gelu", gelu, [](double x) { return x * std::erfc(-x / std::sqrt(2.0)) / 2; }),
      unary("ceil", ceil, [](double x) { return std::ceil(x); }),
      unary("trunc", trunc, [](double x) { return std::trunc(x); }),
      unary("round", round, [](double x) { return std::nearbyint(x); }),
      unary("sign", sign, [](double x) -> double { return (x > 0) - (x < 0); }),
      unary("rsqrt", rsqrt, [](double x) { return 1 / std::sqrt(x); }, 0.1),
      unary("expm1", expm1, [](double x) { return std::expm1(x); }),
      unary("log1p", log1p, [](double x) { return std::log1p(x); }, -0.9),
      unary("gelu_tanh", gelu_tanh, [](double x) {
        return x / 2 * (1 + std::tanh(std::sqrt(2 / math::kPi) * (x + 0.044715 * x * x * x)));
      }),
      unary("selu", selu, [](double x) { return 1.0507009873554805 * (x > 0 ? x : 1.6732632423543772 * std::expm1(x)); }),
      unary("mish", mish, [](double x) { return x * std::tanh(std::log1p(std::exp(x))); }),
      unary("logsigmoid", logsigmoid, [](double x) { return -std::log1p(std::exp(-x)); }),
      unary("relu6", relu6, [](double x) { return std::clamp(x, 0.0, 6.0); }, -2, 8),
      unary("hardsigmoid", hardsigmoid, [](double x) { return std::clamp(x / 6 + 0.5, 0.0, 1.0); }),
      unary("hardswish", hardswish, [](double x) { return x * std::clamp(x / 6 + 0.5, 0.0, 1.0); }),
      pointwise_case("hardtanh", 1, [](T x) { return hardtanh(x[0], -0.3, 1.1); },
                     [](V x) { return std::clamp(x[0], -0.3, 1.1); }),
      pointwise_case("elu", 1, [](T x) { return elu(x[0], 0.7); },
                     [](V x) { return x[0] > 0 ? x[0] : 0.7 * std::expm1(x[0]); }),
      pointwise_case("celu", 1, [](T x) { return celu(x[0], 0.7); },
                     [](V x) { return x[0] > 0 ? x[0] : 0.7 * std::expm1(x[0] / 0.7); }),
      pointwise_case("softplus", 1, [](T x) { return softplus(x[0], 3, 5); },
                     [](V x) { return 3 * x[0] > 5 ? x[0] : std::log1p(std::exp(3 * x[0])) / 3; }),
      {"prelu", [](T x) { return prelu(x[0], x[1]); }, {inputs({{2, 3, 5}, {3}}), inputs({{2, 3, 5}, {1}})},
       [](A x) { return generate(x[0].shape, [&](Index i) { return at(x[0], i) * (at(x[0], i) > 0 ? 1 : at(x[1], {i[1]})); }); }},
      {"feature_dropout", [](T x) {
         const RandomScope scope(test_stream());
         return feature_dropout(x[0], 0.25);
       },
       each_of({{3, 5, 2, 7}}), [](A x) {
         const Array u = uniform({3, 5, 1, 1});
         return generate(x[0].shape, [&](Index i) { return at(u, i) < 0.25 ? 0 : at(x[0], i) / 0.75; });
       }},
      on(DType::UInt8, 2, unary("logical_not", logical_not, [](double x) -> double { return x == 0; })),
      pointwise_case("leaky_relu", 1, [](T x) { return leaky_relu(x[0], 0.2); },
                     [](V x) { return x[0] > 0 ? x[0] : 0.2 * x[0]; }),
      pointwise_case("numbers", 1, [](T x) { return (3 - pow(x[0], 3)) / 2 + clamp(x[0], -1, 0.5); },
                     [](V x) { return (3 - x[0] * x[0] * x[0]) / 2 + std::clamp(x[0], -1.0, 0.5); }),
      pointwise_case("clamp", 3, [](T x) { return clamp(x[0], x[1], x[2]); },
                     [](V x) { return std::min(std::max(x[0], x[1]), x[2]); }),
      pointwise_case("lerp", 3, [](T x) { return lerp(x[0], x[1], x[2]); },
                     [](V x) { return x[0] + x[2] * (x[1] - x[0]); }),
      pointwise_case("lerp_by_number", 2, [](T x) { return lerp(x[0], x[1], 0.7); },
                     [](V x) { return x[0] + 0.7 * (x[1] - x[0]); }),
      pointwise_case("where", 3, [](T x) { return where(gt(x[0], 0), x[1], x[2]); },
                     [](V x) { return x[0] > 0 ? x[1] : x[2]; }),
      pointwise_case("cast", 1, [](T x) { return x[0].to(DType::BFloat16).to(DType::Float16).to(x[0].dtype()); },
                     [](V x) { return x[0]; }),
      without_gradient(pointwise_case("cast_to_whole", 1, [](T x) { return x[0].to(DType::Int16); },
                                      [](V x) { return std::trunc(x[0]); }, -90, 90)),
      without_gradient(pointwise_case("isfinite", 1, [](T x) { return isfinite(log(floor(x[0]))); },
                                      [](V x) -> double { return x[0] >= 1; })),
      on(DType::Bool, 1, pointwise_case("logical_and", 2, [](T x) { return logical_and(x[0], x[1]); },
                                        [](V x) -> double { return x[0] != 0 && x[1] != 0; })),
      on(DType::Int16, 2, pointwise_case("logical_or", 2, [](T x) { return logical_or(x[0], x[1]); },
                                         [](V x) -> double { return x[0] != 0 || x[1] != 0; })),
      without_gradient(pointwise_case("in_place", 2, [](T x) { return add(x[0], x[1], zeros_like(x[0] * x[1])); },
                                      [](V x) { return x[0] + x[1]; })),
      without_gradient(random_case("rand", [](const Tensor& x) { return rand(x.shape(), x.dtype(), x.device()); },
                                   [](double, double u, double) { return u; })),
      without_gradient(random_case("randn", [](const Tensor& x) { return randn(x.shape(), x.dtype(), x.device()); },
          [](double, double u, double v) { return std::sqrt(-2 * std::log(1 - u)) * std::cos(2 * math::kPi * v); })),
      random_case("dropout", [](const Tensor& x) {
                    const Shape order = channels_last_order(x.dim());  // The order of its draws.
                    return dropout(x.permute(inverse_order(order)), 0.25).permute(order);
                  },
                  [](double x, double u, double) { return u < 0.25 ? 0 : x / 0.75; }),
      without_gradient({"digest", [](T x) { return find_op("digest")({x[0].to(DType::Float32)}); },
                        each_of({{3, 5, 7}, {70001}, {0}}), digest}),
  });
  // clang-format on
}

void add_view_cases(Table& table) {
  const auto same_shape = [](Index s) { return s; };
  // clang-format off
  table.insert(table.end(), {
      reshaping("reshape", [](T x) { return x[0].reshape({x[0].size(3), x[0].size(0), x[0].size(1)}); },
                [](Index s) { return Shape{s[3], s[0], s[1]}; }),
      reshaping("flatten", [](T x) { return x[0].flatten(1); }, [](Index s) { return Shape{s[0], s[1] * s[3]}; }),
      reshaping("squeeze", [](T x) { return x[0].squeeze(2).unsqueeze(-1); },
                [](Index s) { return Shape{s[0], s[1], s[3], 1}; }),
      reshaping("clone", [](T x) { return x[0].clone(); }, same_shape),
      moving("contiguous", [](T x) { return x[0].contiguous().contiguous(MemoryFormat::ChannelsLast); }, same_shape,
             [](Index i, Index) { return i; }),
      moving("permute", [](T x) { return x[0].permute({2, 0, -1, 1}); },
             [](Index s) { return Shape{s[2], s[0], s[3], s[1]}; },
             [](Index i, Index) { return Shape{i[1], i[3], i[0], i[2]}; }),
      moving("transpose", [](T x) { return x[0].transpose(1, -1); },
             [](Index s) { return Shape{s[0], s[3], s[2], s[1]}; },
             [](Index i, Index) { return Shape{i[0], i[3], i[2], i[1]}; }),
      moving("movedim", [](T x) { return x[0].movedim(0, 2); }, [](Index s) { return Shape{s[1], s[2], s[0], s[3]}; },
             [](Index i, Index) { return Shape{i[2], i[0], i[1], i[3]}; }),
      moving("slice", [](T x) { return x[0].slice(3, 1, -1, 2).slice(2, -3, 99); },
             [](Index s) { return Shape{s[0], s[1], 3, (s[3] - 1) / 2}; },
             [](Index i, Index s) { return Shape{i[0], i[1], s[2] - 3 + i[2], 1 + 2 * i[3]}; }),
      moving("select", [](T x) { return x[0].select(1, -1); }, [](Index s) { return Shape{s[0], s[2], s[3]}; },
             [](Index i, Index s) { return Shape{i[0], s[1] - 1, i[1], i[2]}; }),
      moving("expand", [](T x) { return x[0].slice(2, 0, 1).expand({2, -1, -1, 3, -1}); },
             [](Index s) { return Shape{2, s[0], s[1], 3, s[3]}; },
             [](Index i, Index) { return Shape{i[1], i[2], 0, i[4]}; }),
      moving("flip", [](T x) { return flip(x[0], {1, -1}); }, same_shape,
             [](Index i, Index s) { return Shape{i[0], s[1] - 1 - i[1], i[2], s[3] - 1 - i[3]}; }),
      moving("roll", [](T x) { return roll(x[0], {-1, 9}, {1, -1}); }, same_shape,
             [](Index i, Index s) { return Shape{i[0], (i[1] + 1) % s[1], i[2], (i[3] + 9 * s[3] - 9) % s[3]}; }),
      moving("split", [](T x) { return chunk(split(x[0], 2, 2)[1], 2, 2)[1]; }, [](Index s) { return with(s, 2, 1); },
             [](Index i, Index) { return with(i, 2, 3); }),
      {"pad", [](T x) { return pad(x[0], {2, -1, 0, 3}, 0.5); }, each_of({{2, 3, 5}, {1, 40, 71}, {0, 2, 2}}),
       [](A x) {
         const Shape& s = x[0].shape;
         return generate({s[0], s[1] + 3, s[2] + 1},
                         [&](Index i) { return i[1] >= s[1] || i[2] < 2 ? 0.5 : at(x[0], with(i, 2, i[2] - 2)); });
       }},
      {"cat", [](T x) { return cat(x, 1); },
       {inputs({{2, 3, 5, 7}, {2, 1, 5, 7}, {2, 0, 5, 7}, {2, 17, 5, 7}}), inputs({{3, 2}}), inputs({{0, 2}, {0, 1}})},
       [](A x) { return joined(x, 1); }},
      {"stack", [](T x) { return stack(x, -1); }, {inputs({{3, 5}, {3, 5}}), inputs({{}, {}, {}})},
       [](Arrays x) {
         for (Array& part : x) part.shape.push_back(1);
         return joined(x, x[0].shape.size() - 1);
       }},
  });
  // clang-format on
}

}  // namespace tapeline::reference

namespace tapeline {

const std::vector<OpCase>& op_table() {
  static const std::vector<OpCase> kTable = [] {
    using namespace reference;
    Table table;
    for (const auto add_cases :
         {add_pointwise_cases, add_view_cases, add_reduction_cases, add_norm_cases, add_loss_cases, add_product_cases,
          add_resizing_cases, add_indexing_cases, add_sampling_cases}) {
      add_cases(table);
    }
    return table;
  }();
  return kTable;
}

}  // namespace tapeline
