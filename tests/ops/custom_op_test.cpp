// Ops as a user writes them, and the checks that must tell right ones from wrong ones.

#include <tapeline/eigen.h>
#include <tapeline/op_check.h>
#include <tapeline/random.h>

#include <cstring>

#include "tests/framework/outside_device.h"
#include "tests/framework/support.h"

namespace tapeline {
namespace {

using Inputs = const std::vector<Tensor>&;
using CustomOp = EngineTest;

/// x^3, whose derivative is right for a `slope` of 3.
const Op& kCube = register_op({
    .name = "test_cube",
    .options = {{"slope", 3}},
    .expression = [](const Exprs& x, const Options&) { return x[0] * x[0] * x[0]; },
    .derivative = [](const Exprs& x, const Expr& g,
                     const Options& options) { return Exprs{g * x[0] * x[0] * options.number("slope")}; },
});

OpCase cube_case(double slope, double offset = 0) {
  return pointwise_case(
      "cube", 1,
      [=](Inputs x) {
        return kCube({x[0]}, {{"slope", slope}});
      },
      [=](const Values& x) { return x[0] * x[0] * x[0] + offset; });
}

/// An opaque op with one float32 kernel, which doubles its input and adds `extra`.
OpDefinition doubling(
    const std::string& name, float (*extra)() = [] { return 0.0F; }) {
  return {.name = name,
          .deterministic = true,
          .shape_rule = [](const std::vector<TensorSpec>& inputs, const Options&) { return inputs; },
          .kernels = {{"cpu",
                       [extra](const KernelCall& call) {
                         as_array(call.outputs[0]) = as_array(call.inputs[0]) * 2 + extra();
                       }}},
          .gradient = [](const GradientCall& call) { return std::vector{call.gradient * 2}; }};
}

OpCase doubling_case(const Op& op) {
  OpCase result = pointwise_case(
      op.name(), 1, [&op](Inputs x) { return op({x[0]}); }, [](const Values& x) { return 2 * x[0]; });
  result.dtypes = {DType::Float32};
  return result;
}

bool mentions(const std::vector<std::string>& failures, const char* words) {
  return std::ranges::any_of(failures, [&](const std::string& line) { return line.find(words) != std::string::npos; });
}

TEST_F(CustomOp, AnExpressionPassesAndFuses) {
  expect_all(
      {{"cpu", check_op(cube_case(3)).empty()}, {"device", check_op(cube_case(3), OutsideBackend::device()).empty()}});
  const Tensor x = vector_of({1, 2});
  Trace trace(Trace::Mode::Profile);
  EXPECT_EQ(sum(kCube({x + 1})).item(), 35);
  EXPECT_EQ(trace.report().kernels.size(), 1);
}

TEST_F(CustomOp, AnOpaqueOpPassesWithOnlyFloat32) {
  OpCase op = doubling_case(register_op(doubling("test_double")));
  EXPECT_TRUE(check_op(op).empty());
  EXPECT_TRUE(mentions(check_op(op, OutsideBackend::device()), "no kernel for the device type 'outside'"));
  op.dtypes = {DType::Float64};
  EXPECT_TRUE(mentions(check_op(op), "took a float64 tensor for float32"));
}

TEST_F(CustomOp, TheChecksFindEachKindOfFault) {
  const auto failures = [](const OpDefinition& definition) { return check_op(doubling_case(register_op(definition))); };
  OpDefinition steep = doubling("test_steep"), other_device = doubling("test_other_device");
  steep.gradient = [](const GradientCall& call) { return std::vector{call.gradient * 2.002}; };
  other_device.kernels["outside"] = doubling("", [] { return 1e-6F; }).kernels["cpu"];
  OpCase elsewhere = doubling_case(register_op(other_device));
  const bool differs = mentions(check_op(elsewhere, OutsideBackend::device()), "against the CPU");
  elsewhere.library_kernels = true;
  OpCase by_layout = cube_case(3);
  by_layout.call = [](Inputs x) { return x[0].is_contiguous() ? kCube({x[0]}) : x[0] * 1; };
  expect_all({{"value", mentions(check_op(cube_case(3, 1e-6)), "against the reference, the result")},
              {"derivative", mentions(check_op(cube_case(3.001)), "the gradient of input 0")},
              {"opaque gradient", mentions(failures(steep), "the gradient of input 0")},
              {"layout", mentions(check_op(by_layout), "strided") && mentions(check_op(by_layout), "channels-last")},
              {"threads", mentions(failures(doubling("test_threads", [] { return thread_count() == 3 ? 1e-6F : 0; })),
                                   "on 3 threads")},
              {"fusion", mentions(failures(doubling("test_fusion", [] { return fusion().enabled ? 0 : 1e-6F; })),
                                  "without fusion")},
              {"instruction set",
               instruction_sets().size() == 1 ||
                   !failures(doubling("test_isa", [] { return instruction_set() == "portable" ? 1e-6F : 0; })).empty()},
              {"device", differs && check_op(elsewhere, OutsideBackend::device()).empty()},
              {"no case", !check_op({}).empty()}});
}

TEST_F(CustomOp, GradcheckTellsRightFromWrong) {
  const Tensor x = leaf({0.5, -1, 2}), y = leaf({0, 1, 3});
  const auto with_slope = [](double slope) {
    return [=](Inputs in) { return relu(in[1]) * dropout(in[1], 0.5) + kCube({in[0]}, {{"slope", slope}}); };
  };
  const std::vector<std::string> wrong = gradcheck(with_slope(3.001), {x, y});
  expect_all({{"right", gradcheck(with_slope(3), {x, y}).empty()},
              {"wrong", wrong.size() == 1 && mentions(wrong, "input 0")},
              {"cut off", !gradcheck([](Inputs in) { return in[0].detach() * 2; }, {x}).empty()},
              {"only kinks", !gradcheck([](Inputs in) { return abs(in[0]); }, {leaf({0, 0, 0})}).empty()},
              {"nothing to check", !gradcheck(with_slope(3), {x.detach(), y.detach()}).empty()},
              {"the inputs stay as they were", !x.grad().defined()}});
}

TEST_F(CustomOp, OneGradientThatIsNotFiniteIsFoundAmongMany) {
  for (const double wrong : Values{HUGE_VAL, NAN, 1e200}) {
    const Op& op = register_op({
        .name = "test_gradient_of_" + std::to_string(wrong),
        .gradient =
            [wrong](const GradientCall& call) {
              const Tensor gradient = call.gradient * 2;
              gradient.slice(0, 1234, 1235).fill_(wrong);
              return std::vector{gradient};
            },
        .composition = [](Inputs x, const Options&) { return std::vector{x[0] * 2}; },
    });
    OpCase doubled = doubling_case(op);
    doubled.samples = {{{.shape = {5000}}}};
    doubled.dtypes = {DType::Float64};
    EXPECT_TRUE(mentions(check_op(doubled), "the gradient of input 0")) << wrong;
    EXPECT_FALSE(gradcheck(doubled.call, {randn({5000}).set_requires_grad()}).empty()) << wrong;
  }
}

TEST_F(CustomOp, ACompositionReducesFusesAndMayBringItsGradient) {
  OpDefinition definition{.name = "test_length", .cast_policy = CastPolicy::Float32};
  definition.composition = [](Inputs x, const Options&) {
    const Tensor length = sqrt(sum(square(x[0])));
    return std::vector{length, x[0] / length};
  };
  const Op& taped = register_op(definition);
  definition.name = "test_length_with_gradient";
  definition.gradient = [](const GradientCall& call) { return std::vector{10 * call.gradient * call.outputs[1]}; };
  for (const auto& [op, factor] : {std::pair(&taped, 1), std::pair(&register_op(definition), 10)}) {
    const Tensor x = leaf({3, 4});
    (*op)({x}).backward();
    EXPECT_LT(distance(values(x.grad()), {0.6 * factor, 0.8 * factor}), 1e-6);
    const AutocastScope autocast;
    Trace trace(Trace::Mode::Profile);
    const Tensor length = (*op)({ones({9}, DType::BFloat16)});
    EXPECT_TRUE(length.dtype() == DType::Float32 && length.item() == 3 && trace.report().kernels.size() <= 2);
  }
}

/// The mean and the mean square of each row, and a third result that only saves a value for the gradient.
const Op& kMoments = register_op({
    .name = "test_moments",
    .gradient =
        [](const GradientCall& call) {
          const Tensor& x = call.inputs[0];
          return std::vector{(call.gradients[0] / x.size(1) + call.gradients[1] * call.outputs[2]).expand(x.shape())};
        },
    .composition =
        [](Inputs x, const Options&) {
          return std::vector{mean(x[0], {1}, true), mean(square(x[0]), {1}, true), 2 * x[0] / x[0].size(1)};
        },
    .differentiable_outputs = 2,
});

TEST_F(CustomOp, SeveralResultsCarryGradients) {
  for (const Values& weights : {Values{1, 0}, Values{0, 1}, Values{3, -0.5}}) {
    const auto call = [=](Inputs x) {
      const std::vector<Tensor> moments = kMoments.call({x[0]});
      EXPECT_FALSE(moments[2].requires_grad());
      if (weights[0] == 0 || weights[1] == 0) return moments[weights[0] == 0 ? 1 : 0];
      return moments[0] * (weights[0] - 1) + moments[1] * weights[1] + moments[0];
    };
    const auto reference = [=](const std::vector<Array>& x) {
      Array result{{2, 1}, Values(2)};
      for (size_t i = 0; i < 10; ++i)
        result.values[i / 5] += (weights[0] + weights[1] * x[0].values[i]) * x[0].values[i] / 5;
      return result;
    };
    const OpCase op{"moments", call, {{{.shape = {2, 5}}}}, reference, {DType::Float64, DType::Float32}};
    EXPECT_THAT(check_op(op), testing::IsEmpty());
    EXPECT_THAT(check_op(op, OutsideBackend::device()), testing::IsEmpty());
  }
}

TEST_F(CustomOp, AutocastReachesThePartsOfACompositionWithoutAPolicy) {
  const Op& block = register_op({.name = "test_block", .arity = 2, .composition = [](Inputs x, const Options&) {
                                   const Tensor y = conv(x[0], x[1]);
                                   return std::vector{y, upsample(y, {.scale_factor = {2}})};
                                 }});
  const auto dtypes_under = [&](const CastPolicies& policies) {
    const AutocastScope autocast("cpu", {.policies = policies});
    const Tensor weight = ones({1, 1, 1, 1}).set_requires_grad();
    const std::vector<Tensor> results = block.call({ones({1, 1, 2, 2}), weight});
    sum(results[1]).backward();
    EXPECT_EQ(weight.grad().item(), 16);
    return std::pair(results[0].dtype(), results[1].dtype());
  };
  EXPECT_EQ(dtypes_under({}), std::pair(DType::BFloat16, DType::Float32));
  EXPECT_EQ(dtypes_under({{"test_block", CastPolicy::Float32}}), std::pair(DType::Float32, DType::Float32));

  const auto count_pairs = [](Inputs x, const Options&) {
    return std::vector{matmul(one_hot(x[0], 2), one_hot(x[0], 2))};
  };
  const Op& on_labels =
      register_op({.name = "test_on_labels", .cast_policy = CastPolicy::Float32, .composition = count_pairs});
  const AutocastScope autocast;
  EXPECT_EQ(on_labels({ones({2}, DType::Int16)}).dtype(), DType::Float32);
}

TEST_F(CustomOp, MayTakeAndGiveEveryDtype) {
  const Op& copy = register_op({
      .name = "test_copy_twice",
      .deterministic = true,
      .shape_rule =
          [](const std::vector<TensorSpec>& x, const Options&) {
            return std::vector{x[0], x[0]};
          },
      .kernels = {{"cpu",
                   [](const KernelCall& call) {
                     for (const TensorData& output : call.outputs)
                       std::memcpy(output.data, call.inputs[0].data, output.shape.product() * size_of(output.dtype));
                   }}},
  });
  for (const bool fused : {true, false}) {
    set_fusion({.enabled = fused});
    for (int dtype = 0; dtype <= static_cast<int>(DType::Float64); ++dtype) {
      const Tensor x = vector_of({1, 0, 1}, static_cast<DType>(dtype));
      const Tensor kept = copy({x}), passed_on = copy.call({x})[1] * 2.5;
      EXPECT_TRUE(kept.dtype() == x.dtype() && values(kept) == values(x)) << to_string(x.dtype());
      EXPECT_EQ(values(passed_on), (Values{2.5, 0, 2.5})) << to_string(x.dtype());
    }
  }
}

// In a process of its own, since the name stays taken.
TEST(CustomOpDeathTest, MayTakeTheNameOfABuiltInOne) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto both_work = [] {
    register_op(doubling("cumsum"));
    return values(find_op("cumsum")({ones({2})})) == Values{2, 2} && values(cumsum(ones({2}), 0)) == Values{1, 2};
  };
  EXPECT_EXIT(std::_Exit(both_work() ? 0 : 1), testing::ExitedWithCode(0), "");
}

TEST_F(CustomOp, BuiltInOpsAreCalledByNameAsByFunction) {
  const Tensor x = randn({1, 2, 6, 6}).set_requires_grad(), weight = randn({3, 2, 3, 3}).set_requires_grad();
  const Tensor y = conv(x, weight, {}, {.stride = {2}}), pooled = max_pool(x, {2});
  const Options stride{{"stride", Shape{2}}};
  const std::vector<Tensor> gradients = find_op("conv_backward").call({y, x, weight}, stride);
  y.backward(y);
  expect_all(
      {{"conv", values(find_op("conv")({x, weight}, stride)) == values(y)},
       {"conv_backward", values(gradients[0]) == values(x.grad()) && values(gradients[1]) == values(weight.grad())},
       {"max_pool", values(find_op("max_pool")({x})) == values(pooled)},
       {"sum", values(find_op("sum")({x}, {{"dims", Shape{1}}})) == values(sum(x, {1}))}});
  x.set_grad({});
  pooled.backward(pooled);
  EXPECT_EQ(values(find_op("max_pool_backward")({pooled, x})), values(x.grad()));
}

// Under a sanitizer this also shows a kernel whose inputs' shapes go unchecked.
TEST_F(CustomOp, EveryOpGivesAResultOrAnErrorForAnyInputs) {
  RandomStream random(0, "inputs");
  const std::vector<Tensor> tensors{zeros({}, DType::Int64),
                                    zeros({2}, DType::Int64),
                                    rand({2}),
                                    rand({2, 2}),
                                    rand({0, 2}),
                                    rand({2, 2, 3}),
                                    zeros({2, 2, 4}, DType::Int64),
                                    rand({2, 2, 4}),
                                    rand({2, 2, 4, 4}),
                                    rand({2, 2, 2, 2}),
                                    ones({2, 4, 4}, DType::Int16)};
  const Options needed{{"size", Shape{3}}, {"amounts", Shape{1, 1}}, {"classes", 2}, {"factor", 1}};
  for (const Op* op : registered_ops()) {
    if (op->name().starts_with("test_")) continue;
    const OpDefinition& definition = op->definition();
    Options options;
    for (const auto& [name, value] : needed.values()) {
      if (definition.options.has(name)) options.set(name, value);
    }
    if (op->name() == "affine_grid") options.set("size", Shape{2, 1, 3, 3});
    int results = 0;
    for (int attempt = 0; attempt < (definition.expression ? 10 : 1000); ++attempt) {
      std::vector<Operand> inputs;
      while (std::ssize(inputs) < std::abs(definition.arity)) {
        const bool optional = std::ssize(inputs) >= std::abs(definition.arity) - definition.optional_inputs;
        inputs.emplace_back(optional && random.below(definition.optional_inputs + 1) > 0
                                ? Tensor()
                                : tensors[random.below(std::ssize(tensors))]);
      }
      if (definition.options.has("training")) options.set("training", attempt % 2);
      try {
        values((*op)(inputs, options));
        ++results;
      } catch (const Error&) {
      }
    }
    EXPECT_TRUE(results > 0 || op->name() == "conv_backward") << op->name();
  }
}

TEST_F(CustomOp, ANondeterministicOpIsRefusedByName) {
  OpDefinition definition = doubling("test_racy");
  definition.deterministic = false;
  const Op& op = register_op(definition);
  expect_errors<InputError>({{"'test_racy' does not declare itself deterministic", [&] { op({ones({})}); }}});
  set_deterministic(false);
  EXPECT_EQ(op({ones({})}).item(), 2);
}

TEST_F(CustomOp, ExplainsMisuse) {
  OpDefinition opaque = doubling("test_without_gradient");
  opaque.gradient = {};
  const Op& without_gradient = register_op(opaque);
  const Op& without_derivative =
      register_op({.name = "test_without_derivative", .expression = kCube.definition().expression});
  const Op& reading = register_op(doubling("test_reading", [] { return static_cast<float>(ones({}).item()); }));
  const Tensor x = leaf({1});
  evaluate();
  Tensor lost;
  expect_errors({{"'test_without_gradient' has no gradient", [&] { without_gradient({x}).backward(); }},
                 {"'test_without_derivative' has no gradient", [&] { without_derivative({x}).backward(); }},
                 {"'test_cube' is already taken", [] { register_op(doubling("test_cube")); }},
                 {"no op 'cube'", [] { find_op("cube"); }},
                 {"takes 1 inputs, not 2",
                  [&] {
                    kCube({x, x});
                  }},
                 {"slop",
                  [&] {
                    kCube({x}, {{"slop", 1}});
                  }},
                 {"a kernel may not", [&] { (lost = reading({x})).item(); }},
                 {"the run that was to compute them failed", [&] { lost.item(); }}});
  EXPECT_EQ((x + 1).item(), 2);
}

TEST(Eigen, ViewsATensorAsAMatrix) {
  std::vector<float> numbers{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
  const TensorData data{numbers.data(), {2, 3, 2}};
  as_matrix(data, 2)(4, 1) = -1;
  EXPECT_TRUE(as_matrix(data).cols() == 6 && as_matrix(data)(1, 2) == 8 && numbers[9] == -1);
  expect_errors({{"as_matrix: ", [&] { as_matrix(data, 4); }}, {"float64", [&] { as_array<double>(data); }}});
}

}  // namespace
}  // namespace tapeline
