// What belongs to a thread, and what becomes of pending work when a kernel fails.

#include <tapeline/execution.h>
#include <tapeline/op.h>

#include <future>
#include <thread>

#include "tests/framework/support.h"

namespace tapeline {
namespace {

using Threads = EngineTest;

std::atomic<int> copies_made = 0;

const Op& opaque(const char* name, void (*kernel)(const KernelCall&)) {
  return register_op({.name = name,
                      .deterministic = true,
                      .shape_rule = [](const std::vector<TensorSpec>& inputs, const Options&) { return inputs; },
                      .kernels = {{"cpu", kernel}}});
}

const Op& kFails = opaque("test_fails", [](const KernelCall&) { throw SystemError("out of luck"); });
const Op& kCopies = opaque("test_copies", [](const KernelCall& call) {
  ++copies_made;
  std::copy_n(call.inputs[0].as<float>(), call.inputs[0].shape.product(), call.outputs[0].as<float>());
});

void on_another_thread(const std::function<void()>& work) { std::async(std::launch::async, work).get(); }

TEST_F(Threads, MayRecordAtOnce) {
  const auto work = [](double start) {
    const Tensor x = full({5000}, start).set_requires_grad();
    double total = 0;
    for (int i = 0; i < 50; ++i) {
      const Tensor loss = mean(square(cat({x, x}) + i));
      loss.backward();
      total += loss.item();
    }
    return Values{total, sum(x.grad()).item()};
  };
  std::vector<Values> found(3);
  std::vector<std::thread> threads;
  threads.reserve(found.size());
  for (int i = 0; i < 3; ++i) threads.emplace_back([&, i] { found[i] = work(i); });
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(found, (std::vector{work(0), work(1), work(2)}));
}

TEST_F(Threads, ATensorIsRightOnAnyThread) {
  const Tensor x = Tensor::from<float>({1}, {1}), before = x * 10;
  Tensor theirs;
  on_another_thread([&] {
    theirs = x + 1;
    x.fill_(5);
  });
  const Tensor after = x * 10;
  x.fill_(7);
  EXPECT_EQ((Values{values(before)[0], values(theirs)[0], values(after)[0], values(x)[0]}), (Values{10, 2, 50, 7}));
}

TEST_F(Threads, ReadingSharedWeightsLeavesOtherThreadsWorkPending) {
  const Tensor weights = vector_of({1, 2});
  evaluate();
  copies_made = 0;
  const Tensor mine = kCopies({weights});
  on_another_thread([&] {
    EXPECT_EQ(sum(weights).item(), 3);
    evaluate();
  });
  EXPECT_EQ(copies_made, 0);
  EXPECT_EQ(values(mine), (Values{1, 2}));
}

TEST_F(Threads, ATraceSeesOnlyItsOwnThread) {
  const Tensor weights = zeros({1});
  Trace trace(Trace::Mode::PlanOnly);
  on_another_thread([&] {
    Trace second(Trace::Mode::Profile);
    weights.fill_(5);
    EXPECT_EQ(second.report().kernels.size(), 1);
  });
  EXPECT_TRUE(trace.report().kernels.empty());
  EXPECT_EQ(weights.item(), 5);
}

TEST_F(Threads, WorkKeepsTheSettingsThatItWasRecordedUnder) {
  const Tensor x = vector_of({1}, DType::BFloat16);
  evaluate();
  const auto chain = [&] { return (x + 0.003) + 0.003; };
  const EngineSettings without_roundings({.emulate_precision_casts = false}, true);
  const Tensor mine = chain();
  on_another_thread([&] {
    EXPECT_EQ(chain().item(), 1);
    EXPECT_GT(mine.item(), 1);
  });
}

TEST_F(Threads, AFailureStaysWithItsTensors) {
  Tensor theirs;
  on_another_thread([&] { theirs = kFails({ones({1})}); });
  evaluate();
  EXPECT_EQ((ones({1}) * 2).item(), 2);
  expect_errors({{"out of luck", [&] { theirs.item(); }}});

  const Tensor sound = ones({1}) * 3, mine = kFails({sound});
  on_another_thread([&] { EXPECT_EQ(sound.item(), 3); });
  expect_errors({{"out of luck", [&] { mine.item(); }}});
}

TEST_F(Threads, EachWriteHappensOrItsTensorThrows) {
  for (const bool fused : {true, false}) {
    set_fusion({.enabled = fused});
    const Tensor sound = zeros({3}), spoiled = zeros({3}), partly = zeros({4}), overwritten = zeros({3});
    evaluate();
    copies_made = 0;
    const Tensor earlier = spoiled + 1, failed = kFails({ones({3})}), copy = kCopies({failed});
    spoiled.copy_(failed + 1);
    partly.slice(0, 1, 4).copy_(failed);
    overwritten.copy_(failed).fill_(2);
    sound.fill_(7);
    const Tensor later = kCopies({sound});
    expect_errors<SystemError>({{"out of luck", evaluate}});
    expect_all({{"an independent write", values(sound) == Values(3, 7) && values(later) == Values(3, 7)},
                {"an earlier read", values(earlier) == Values(3, 1)},
                {"a later write", values(overwritten) == Values(3, 2)},
                {"no kernel gets a failed input", copies_made == 1}});
    for (const Tensor& lost : {failed, copy, spoiled, partly}) {
      expect_errors({{"out of luck", [&] { values(lost); }},
                     {"out of luck", [&] { relu(lost); }},
                     {"out of luck", [&] { lost.slice(0, 0, 1).fill_(0); }}});
    }
    EXPECT_EQ(values(spoiled.fill_(4)), Values(3, 4));
  }
}

TEST_F(Threads, AGraphThatCannotStartFailsAllItsWrites) {
  const Tensor weights = zeros({1});
  evaluate();
  weights.fill_(1);
  const Tensor vast = zeros({int64_t{1} << 53});
  expect_errors<SystemError>({{"out of memory", evaluate}});
  expect_errors({{"out of memory", [&] { weights.item(); }}});
}

}  // namespace
}  // namespace tapeline
