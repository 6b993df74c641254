// Graphs on OpenXLA's CPU plugin, against the CPU device. Each graph costs a compilation, so a test records all its
// cases before it reads any.
#include <tapeline/capture.h>
#include <tapeline/layout.h>
#include <tapeline/op.h>
#include <tapeline/op_check.h>
#include <tapeline/random.h>

#include "framework/engine/engine.h"
#include "framework/xla/lowering.h"
#include "tests/framework/support.h"
#include "tests/xla/support.h"

namespace tapeline {
namespace {

using testing::HasSubstr;
using testing::Not;
using Tensors = std::vector<Tensor>;
using Computation = std::function<Tensors(const Device&)>;

class XlaLowering : public EngineTest {};

std::vector<Values> results_on(const Device& device, const Computation& compute) {
  const RandomScope random(RandomStream(0, "xla"));
  Tensors results = compute(device);
  for (Tensor& result : results) result = result.defined() ? result.detach().contiguous() : zeros({0});
  std::vector<Values> all;
  for (const Tensor& result : results) all.push_back(values(result.to(Device{})));
  return all;
}

/// The tolerance is relative to a result's largest value, and 0 asks for the same bits.
void expect_cpu_values(const Computation& compute, double tolerance = 0) {
  const auto expected = results_on({}, compute), found = results_on(kXla, compute);
  ASSERT_EQ(found.size(), expected.size());
  for (size_t result = 0; result < found.size(); ++result) {
    ASSERT_EQ(found[result].size(), expected[result].size());
    double largest = expected[result].size() < 16 ? 1 : 1e-3;
    for (const double value : expected[result])
      largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
    const auto agree = [&](double a, double b) { return same(a, b) || std::abs(a - b) < tolerance * largest; };
    const auto [a, b] = std::ranges::mismatch(found[result], expected[result], agree);
    if (a != found[result].end())
      ADD_FAILURE() << "result " << result << " is " << *a << " at " << a - found[result].begin() << ", not " << *b;
  }
}

std::string text_of(const std::function<Tensor()>& record) {
  struct Lowering : Capture {
    Lowering() : Capture(Mode::Dry) {}
    void run_graph(Executable& /*executable*/, const tapeline::Run& run) override { text = xla::lower(run.graph).text; }
    std::string text;
  } lowering;
  Tensor result;
  lowering.watch([&] { result = record(); });
  return lowering.text;
}

Tensor counting(const Shape& shape, const Device& device) {
  return arange(shape.product(), DType::Float32, device).reshape(shape);
}

/// Each op's first sample and some others, but not those that are large for the sake of the CPU's tuned kernels.
/// TAPELINE_TEST_EXHAUSTIVE=1 takes all, in minutes.
bool is_chosen(const OpCase& op, size_t sample) {
  if (std::getenv("TAPELINE_TEST_EXHAUSTIVE") != nullptr || sample == 0) return true;
  const auto is_small = [](const SampleInput& input) { return input.shape.product() < 2000; };
  return std::ranges::all_of(op.samples[sample], is_small) && sample % (op.library_kernels ? 2 : 4) == 0;
}

TEST_F(XlaLowering, FollowsTheCpuOnTheOpTable) {
  const std::map<DType, double> tolerances{
      {DType::Float64, 1e-10}, {DType::Float32, 3e-5}, {DType::Float16, 4e-3}, {DType::BFloat16, 3e-2}};
  size_t turn = 0;
  for (const OpCase& op : op_table()) {
    for (size_t i = 0; i < op.samples.size(); ++i) {
      if (!is_chosen(op, i)) continue;
      const DType dtype = op.dtypes[turn++ % op.dtypes.size()];
      SCOPED_TRACE(testing::Message() << op.name << ", sample " << i << " in " << to_string(dtype));
      expect_cpu_values([&](const Device& device) { return run_sample(op, op.samples[i], dtype, device); },
                        tolerances.at(dtype));
    }
  }
}

Tensor random_view(Tensor x, RandomStream& random) {
  for (int64_t steps = 1 + random.below(4); steps > 0; --steps) {
    const int dim = static_cast<int>(random.below(x.dim())), other = static_cast<int>(random.below(x.dim()));
    const int64_t kind = random.below(4), start = random.below(x.size(dim)) / 2, step = 1 + random.below(3);
    Shape shape = x.shape();
    std::swap(shape[dim], shape[other]);
    x = kind == 0 ? x.transpose(dim, other) : kind == 1 ? x.reshape(shape) : x.slice(dim, start, x.size(dim), step);
  }
  return x;
}

TEST_F(XlaLowering, ReadsAndWritesRandomViews) {
  expect_cpu_values([](const Device& device) {
    RandomStream random(0, "views");
    Tensors results;
    for (int i = 0; i < 40; ++i) {
      const Tensor base = counting({1 + random.below(4), 1 + random.below(6), 1 + random.below(7)}, device);
      const Tensor view = random_view(base, random);
      const int dim = static_cast<int>(random.below(3));
      view.copy_(flip(view, {dim}) + 1000);
      results.push_back(base);
      results.push_back(cat({view, view.slice(dim, 0, 1), -view}, dim));
    }
    return results;
  });
}

TEST_F(XlaLowering, GathersOnlyWhereNoSliceWillDo) {
  const Tensor x = counting({2, 5, 7, 9}, kXla);
  const std::string text = text_of([&] {
    const Tensor view = flip(x.slice(3, 1, 9, 2).slice(1, 0, 5, 3), {2}).movedim(1, -1);
    return cat({view, view.slice(1, 2, 3).expand(view.shape())}, -1);
  });
  EXPECT_THAT(text, testing::AllOf(HasSubstr("slice"), HasSubstr("concatenate"), Not(HasSubstr("gather"))));

  // These rows start in the middle of the storage's.
  const auto shifted = [](const Tensor& flat) { return flat.slice(0, 3, 15).reshape({3, 4}).slice(1, 0, 3); };
  EXPECT_THAT(text_of([&] { return -shifted(counting({16}, kXla)); }), HasSubstr("gather"));
  expect_cpu_values([&](const Device& device) {
    const Tensor flat = counting({16}, device);
    shifted(flat).copy_(shifted(flat) * 10);
    return Tensors{flat};
  });
}

TEST_F(XlaLowering, KeepsUpsamplingInFloat32AndGathersItsGradient) {
  const std::string text = text_of([] {
    const Tensor x = counting({1, 2, 3, 3}, kXla).to(DType::BFloat16).set_requires_grad();
    const AutocastScope autocast("xla");
    const Tensor y = upsample(x, {.scale_factor = {2}, .mode = UpsampleMode::Linear});
    EXPECT_EQ(y.dtype(), DType::Float32);
    sum(y).backward();
    return x.grad();
  });
  EXPECT_THAT(text, testing::AllOf(HasSubstr("gather"), Not(HasSubstr("scatter"))));
}

TEST_F(XlaLowering, GivesTheRandomNumbersAndFingerprintsOfTheCpu) {
  expect_cpu_values([](const Device& device) {
    return Tensors{rand({3, 1001}, DType::Float32, device), rand({}, DType::BFloat16, device),
                   dropout(ones({2, 3, 5, 7}, DType::Float32, device), 0.5)};
  });
  const auto fingerprint = [](const Device& device) {
    Tensors tensors;
    for (const DType dtype : {DType::Bool, DType::Int64, DType::BFloat16, DType::Float32, DType::Float64})
      tensors.push_back(
          vector_of({-0.0, NAN, 1e-40, HUGE_VAL, 3, -7.5}, dtype).reshape({2, 3}).transpose(0, 1).to(device));
    return Fingerprint(tensors).read();
  };
  EXPECT_EQ(fingerprint(kXla), fingerprint({}));
}

TEST_F(XlaLowering, TreatsTiesAndSpecialValuesAsTheCpuDoes) {
  expect_cpu_values([](const Device& device) {
    const Tensor x =
        vector_of({1, 1, NAN, 2, NAN, -HUGE_VAL, -HUGE_VAL, -HUGE_VAL, HUGE_VAL, -2.5, 300.5, -0.5}).to(device);
    Tensors results{
        relu(x),     maximum(x, 1), minimum(1, x), amax(x.reshape({4, 3}), {1}), amin(x.reshape({4, 3}), {1}),
        isfinite(x), where(x, 1, 2)};
    for (const DType dtype : {DType::Bool, DType::UInt8, DType::Int16, DType::Int32, DType::Float16})
      results.push_back(x.to(dtype));
    const Tensor line = x.reshape({1, 1, 12}).detach().set_requires_grad();
    const Tensor pooled = max_pool(line, {3}, {2}, {1});
    pooled.backward(counting(pooled.shape(), device) + 1);
    results.insert(results.end(), {pooled, line.grad(), upsample(line, {.size = {24}, .mode = UpsampleMode::Linear})});
    return results;
  });
}

TEST_F(XlaLowering, KeepsRoundingsUnlessItAllowsExcessPrecision) {
  const auto small_sum = [] {
    const Tensor x = vector_of({1, 0x1p-10, 1, 1}, DType::BFloat16).reshape({1, 1, 4}).to(kXla);
    Tensor result = conv(x, x.slice(2, 2, 4));
    result = result.to(DType::Float32);
    return values(result.to(Device{}))[0] - 1;
  };
  EXPECT_EQ(small_sum(), 0);
  EXPECT_FALSE(mock::allows_excess_precision);
  set_fusion({.emulate_precision_casts = false});
  EXPECT_THAT(small_sum(), testing::AnyOf(0, 0x1p-10));
  EXPECT_TRUE(mock::allows_excess_precision);
  set_fusion({.enabled = false, .emulate_precision_casts = false});
  EXPECT_EQ(small_sum(), 0);
}

TEST_F(XlaLowering, AsksForFullFloat32UnlessNotDeterministic) {
  const Tensor x = counting({1, 1, 3, 3}, kXla);
  EXPECT_THAT(text_of([&] { return conv(x, x) + matmul(x, x); }), Not(HasSubstr("DEFAULT")));
  EXPECT_THAT(text_of([&] { return conv(x.to(DType::BFloat16), x.to(DType::BFloat16)); }), HasSubstr("DEFAULT"));
  set_deterministic(false);
  EXPECT_THAT(text_of([&] { return conv(x, x) + matmul(x, x); }), Not(HasSubstr("HIGHEST")));
}

TEST_F(XlaLowering, RunsCustomExpressionsAndRefusesKernelsByName) {
  const Op& expression = register_op({.name = "test_bump", .expression = [](const Exprs& x, const Options&) {
                                        return where(x[0] > 2, erf(x[0] / 9), floor(x[0] * 1.5));
                                      }});
  expect_cpu_values([&](const Device& device) { return Tensors{expression({counting({7}, device)})}; }, 1e-6);

  OpDefinition opaque{.name = "test_on_cpu", .deterministic = true};
  opaque.shape_rule = [](const std::vector<TensorSpec>& inputs, const Options&) { return inputs; };
  opaque.kernels["cpu"] = [](const KernelCall&) { ADD_FAILURE() << "a kernel ran"; };
  const Op& on_cpu = register_op(opaque);
  opaque.name = "test_on_xla";
  opaque.kernels["xla"] = opaque.kernels["cpu"];
  const Op& on_xla = register_op(opaque);
  expect_errors<InputError>(
      {{"the op 'test_on_cpu' has no kernel for the device type 'xla'", [&] { on_cpu({counting({2}, kXla)}); }},
       {"the op 'test_on_xla' has no XLA form", [&] { values(on_xla({counting({2}, kXla)})); }}});
}

TEST_F(XlaLowering, FindsTheFirstOpThatIsNotFinite) {
  Trace trace(Trace::Mode::FindNonFinite);
  const Tensor result = tanh(log(relu(counting({3}, kXla))));
  EXPECT_EQ(trace.report().first_non_finite.value_or(OpReport()).name, "log");
  EXPECT_EQ(result.select(0, 1).item(), 0);
}

TEST_F(XlaLowering, ReportsAFailedRunAndGoesOn) {
  const Tensor x = counting({3}, kXla), lost = x + 1;
  mock::fail_once = true;
  expect_errors<SystemError>({{"XLA could not run a graph: the mock refuses", evaluate}});
  expect_errors({{"this tensor has no values", [&] { lost.to_vector(); }}});
  EXPECT_EQ(values(x + 1), (Values{1, 2, 3}));
}

TEST_F(XlaLowering, RunsOnAnotherDeviceOfThePlugin) {
  EXPECT_EQ(values(counting({3}, {"xla", 1}) + 1), (Values{1, 2, 3}));
  expect_errors<InputError>({{"xla:99 is not available", [] { require_device({"xla", 99}); }}});
}

TEST_F(XlaLowering, KeepsAnExecutableThatTheEngineHasDropped) {
  const Tensor x = counting({3}, kXla);
  values(x * 2);
  for (int64_t size = 1; size <= Engine::kMaxCachedPlans; ++size)
    text_of([&] { return zeros({size}, DType::Float32, kXla); });
  const int64_t before = mock::counts.compilations;
  EXPECT_EQ(values(x * 3), (Values{0, 3, 6}));
  EXPECT_EQ(mock::counts.compilations, before);
}

}  // namespace
}  // namespace tapeline
