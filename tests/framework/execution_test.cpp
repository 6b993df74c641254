// The fuser, the plan cache, the memory planner and Trace.

#include <tapeline/capture.h>
#include <tapeline/random.h>

#include "framework/engine/engine.h"
#include "framework/executor/memory.h"
#include "tests/framework/outside_device.h"
#include "tests/framework/support.h"

namespace tapeline {
namespace {

using Execution = EngineTest;
using Names = std::vector<std::string>;

TraceReport traced(const std::function<Tensor()>& program, Trace::Mode mode = Trace::Mode::Profile) {
  Trace trace(mode);
  const Tensor result = program();
  return trace.report();
}

Names names(const KernelReport& kernel) {
  Names result;
  for (const OpReport& op : kernel.ops) result.push_back(op.name);
  return result;
}

int64_t bytes_written(const TraceReport& report) {
  int64_t total = 0;
  for (const KernelReport& kernel : report.kernels) total += kernel.bytes_written;
  return total;
}

TEST_F(Execution, FusesAChainIntoItsReduction) {
  const Tensor x = rand({100, 100});
  const auto chain = [&] { return sum(relu(x * 2 + x.select(0, 0))); };
  const TraceReport fused = traced(chain);
  set_fusion({.enabled = false});
  const TraceReport unfused = traced(chain);
  ASSERT_TRUE(fused.kernels.size() == 1 && unfused.kernels.size() == 4);
  expect_all(
      {{"ops", names(fused.kernels[0]) == Names{"mul", "add", "relu", "sum"}},
       {"bytes", fused.kernels[0].bytes_read == 40400 && bytes_written(fused) == 4 && bytes_written(unfused) == 120004},
       {"shape", fused.kernels[0].ops[0].shape == x.shape()},
       {"time", fused.kernels[0].seconds > 0 && traced(chain, Trace::Mode::PlanOnly).kernels[0].seconds == 0}});
}

TEST_F(Execution, StoresNoFloat32BetweenAnUpsampleAndAConvolution) {
  const Tensor coarse = rand({1, 16, 16, 16}, DType::BFloat16).contiguous(MemoryFormat::ChannelsLast);
  const Tensor skip = rand({1, 16, 32, 32}, DType::BFloat16).contiguous(MemoryFormat::ChannelsLast);
  const Tensor weight = rand({8, 32, 3, 3}, DType::BFloat16);
  const AutocastScope scope;
  const TraceReport report = traced([&] {
    return conv(cat({skip, upsample(coarse, {.scale_factor = {2}, .mode = UpsampleMode::Linear})}, 1), weight, {},
                {.padding = {1}});
  });
  EXPECT_LE(bytes_written(report), 2 * ((32 + 8) * 32 * 32 + weight.numel()));
}

TEST_F(Execution, ACastOfCatKeepsTheRoundingOfItsParts) {
  const Tensor whole = vector_of({2049}, DType::Int16), half = vector_of({1}, DType::Float16);
  evaluate();
  const Tensor joined = cat({whole, half}).to(DType::Float32);
  EXPECT_EQ(values(joined), (Values{2048, 1}));
}

TEST_F(Execution, WithoutEmulationALongChainIsCloserToFloat64) {
  for (const DType dtype : {DType::Float16, DType::BFloat16}) {
    manual_seed(0);
    const Tensor x = randn({5000}, dtype);
    const auto chain = [](const Tensor& start) {
      Tensor y = start;
      for (int i = 0; i < 10; ++i) y = y * 0.97 + start * 0.11;
      return y;
    };
    const auto error = [&](const FusionOptions& options) {
      set_fusion(options);
      return mean(abs(chain(x) - chain(x.to(DType::Float64)))).item();
    };
    const double unfused = error({.enabled = false});
    expect_all(
        {{"emulation", error({}) == unfused}, {"none", error({.emulate_precision_casts = false}) < 0.6 * unfused}});
    const Tensor wide = vector_of({1.0001});
    EXPECT_EQ((wide.to(dtype).to(DType::Float32) * 1).item(), 1) << "a cast that was asked for stays";
  }
}

TEST_F(Execution, WithoutEmulationBackwardSeesWhatForwardUsed) {
  set_fusion({.emulate_precision_casts = false});
  const Tensor x = randn({5000}, DType::BFloat16), one = ones({5000}, DType::BFloat16).set_requires_grad();
  Tensor y = (x * 0.3 + 0.1) * one;
  const Values forward = values(y);
  y.backward(ones_like(y));
  EXPECT_TRUE(values(one.grad()) == forward);
}

TEST_F(Execution, ReusesAPlanForOtherValuesAndNumbers) {
  const auto step = [](double rate) {
    const Device device = OutsideBackend::device();
    return sum(vector_of({rate, 1}).to(device) * rate + rand({2}, DType::Float32, device) * 0).item();
  };
  step(1);
  const int64_t before = OutsideBackend::compilations;
  const Values results{step(2), step(3), step(-1)};
  EXPECT_TRUE(results == (Values{6, 12, 0}) && OutsideBackend::compilations == before);
}

TEST_F(Execution, KeepsOnlyTheLatestPlans) {
  const auto makes_plan = [](int64_t size) {
    const int64_t before = OutsideBackend::compilations;
    sum(ones({7777 + size}, DType::Float32, OutsideBackend::device())).item();
    return OutsideBackend::compilations > before;
  };
  constexpr auto kMost = static_cast<int64_t>(Engine::kMaxCachedPlans);
  evaluate();
  for (int64_t size = 0; size < kMost; ++size) makes_plan(size);
  expect_all({{"all fit", !makes_plan(0)},
              {"one more", makes_plan(kMost)},
              {"a used one stays", !makes_plan(0)},
              {"the oldest went", makes_plan(1)}});
}

TEST_F(Execution, DeadTensorsShareTheArena) {
  set_fusion({.enabled = false});
  const Tensor x = rand({1 << 16});
  const TraceReport report = traced([&] {
    Tensor y = x;
    for (int i = 0; i < 20; ++i) y = y + 1;
    return y;
  });
  EXPECT_TRUE(report.kernels.size() == 20 && report.arena_bytes > 0 && report.arena_bytes < 3 * 4 * x.numel());
}

TEST(MemoryPlanner, KeepsLiveBlocksApartInLittleRoom) {
  RandomStream random(0, "blocks");
  for (int round = 0; round < 100; ++round) {
    std::vector<ArenaBlock> blocks(random.below(60));
    std::vector<int64_t> live(60);
    for (ArenaBlock& block : blocks) {
      block = {random.below(4) == 0 ? random.below(2) : random.below(100000), static_cast<int>(random.below(40))};
      block.last_step = block.first_step + static_cast<int>(random.below(20));
      for (int step = block.first_step; step <= block.last_step; ++step) live[step] += block.bytes + 256;
    }
    const int64_t size = place_blocks(blocks);
    bool sound = size <= std::ranges::max(live) * 3 / 2;
    for (const ArenaBlock& a : blocks) {
      sound = sound && a.offset % 64 == 0 && a.offset >= 0 && a.offset + a.bytes <= size;
      for (const ArenaBlock& b : blocks) {
        const bool together = &a != &b && a.first_step <= b.last_step && b.first_step <= a.last_step;
        sound = sound && !(together && std::max(a.offset, b.offset) < std::min(a.offset + a.bytes, b.offset + b.bytes));
      }
    }
    EXPECT_TRUE(sound) << round;
  }
}

TEST(MemoryPlanner, FindsTheLargestGapOfEachStep) {
  const std::vector<ArenaBlock> gaps = largest_gaps({{1000, 0, 2, 0}, {2048, 0, 0, 1024}, {512, 0, 1, 3072}}, 3, 3584);
  const auto range = [&](int step) { return std::vector{gaps[step].offset, gaps[step].bytes}; };
  EXPECT_EQ(gaps[0].bytes, 0);
  EXPECT_THAT(range(1), testing::ElementsAre(1024, 2048));
  EXPECT_THAT(range(2), testing::ElementsAre(1024, 2560));
}

TEST_F(Execution, TraceNamesTheFirstOpThatIsNotFinite) {
  const Tensor x = leaf({0, 300});
  const auto culprit = [](const std::function<Tensor()>& program) {
    return traced(program, Trace::Mode::FindNonFinite).first_non_finite.value_or(OpReport{"none"}).name;
  };
  const auto gradient_of_root = [&] {
    sum(sqrt(x)).backward();
    return x.grad();
  };
  const std::string in_backward = culprit(gradient_of_root);
  expect_all({{"none", culprit([&] { return sqrt(x) + 1; }) == "none"},
              {"forward", culprit([&] { return tanh(log(x) * 2); }) == "log"},
              {"float16", culprit([&] { return square(x.to(DType::Float16)) * 0; }) == "square"},
              {"backward", in_backward != "sqrt" && in_backward.find("sqrt") != std::string::npos}});
  const Trace trace(Trace::Mode::Profile);
  expect_errors({{"only one Trace", [] { const Trace second(Trace::Mode::Profile); }}});
}

TEST_F(Execution, KernelsThatDifferOnlyInTheirAttributesShareNoPlan) {
  const Tensor x = Tensor::from<float>({0, 3}, {1, 1, 2});
  const auto resized = [&](bool aligned) {
    return values(upsample(x, {.size = {4}, .mode = UpsampleMode::Linear, .align_corners = aligned}));
  };
  EXPECT_EQ(resized(false), (Values{0, 0.75, 2.25, 3}));
  EXPECT_LT(distance(resized(true), {0, 1, 2, 3}), 1e-6);
}

TEST_F(Execution, ADryRunMeasuresAndChangesNothing) {
  const Tensor weights = ones({1000});
  evaluate();
  Tensor kept;
  const auto record = [&] {
    weights.fill_(5);
    kept = exp(relu(weights * 2)) + rand({});
  };
  manual_seed(1);
  const Tensor pending = weights + 1;
  const DryRun fused = dry_run(record);
  expect_errors({{"dry run", [&] { values(kept); }}});
  expect_all({{"pending work", values(pending)[0] == 2},
              {"earlier tensors", values(weights)[0] == 1},
              {"the random stream", current_random_stream().bits64() == RandomStream(1, "default").bits64()}});
  set_fusion({.enabled = false});
  const DryRun unfused = dry_run(record);
  expect_all({{"results", fused.result_bytes == 4000},
              {"the arena follows the plan", fused.arena_bytes < 4000 && unfused.arena_bytes >= 8000},
              {"live results do not", fused.live_bytes == 8004 && unfused.live_bytes == 8004}});
}

}  // namespace
}  // namespace tapeline
