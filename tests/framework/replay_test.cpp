#include <tapeline/autograd.h>
#include <tapeline/capture.h>
#include <tapeline/random.h>

#include "tests/framework/support.h"

namespace tapeline {
namespace {

class Replaying : public EngineTest {
 protected:
  /// Adds x * rate to the total, and leaves twice the total.
  Values step(const Values& input, const std::function<void()>& also = {}) {
    replay.run({vector_of(input)}, [&](const std::vector<Tensor>& x) {
      ++calls;
      if (also) also();
      total.copy_(total + sum(x[0] * varying_number([this] { return rate; }, DType::Float32, {})));
      doubled = total * 2;
    });
    return values(doubled);
  }

  Replay replay;
  Tensor total = Tensor::from<float>({0}, {});
  Tensor doubled;
  double rate = 1;
  int calls = 0;
};

TEST_F(Replaying, TakesNewInputsAndNumbersWithoutCallingTheFunction) {
  set_poison_arena(true);
  EXPECT_EQ(step({1, 2}), Values{6});
  rate = 10;
  EXPECT_EQ(step({3, 4}), Values{146});
  total.fill_(0);
  evaluate();
  EXPECT_EQ(step({1, 0}), Values{20});
  EXPECT_EQ(calls, 1);
}

TEST_F(Replaying, RecordsAgainWhenTheGraphNoLongerFits) {
  step({1, 2});
  EXPECT_EQ(step({1, 2, 3}), Values{18}) << "another shape";
  total = zeros({});
  EXPECT_EQ(step({1, 2, 3}), Values{12}) << "another tensor";
  set_fusion({.enabled = false});
  step({1, 2, 3});
  EXPECT_EQ(calls, 4);
  Trace trace(Trace::Mode::Profile);
  step({1, 2, 3});
  EXPECT_TRUE(calls == 5 && !trace.report().kernels.empty());
}

TEST_F(Replaying, AlwaysCallsAFunctionThatReadsOrEvaluates) {
  for (int i = 0; i < 2; ++i) step({1}, [&] { total.item(); });
  for (int i = 0; i < 2; ++i) step({1}, evaluate);
  EXPECT_TRUE(calls == 4 && total.item() == 4);
}

TEST_F(Replaying, DrawsAsRecordingWould) {
  const auto draw = [] { return rand({3}) - 2 * rand({3}); };
  manual_seed(5);
  const std::vector<Values> expected{values(draw()), values(draw())};
  manual_seed(5);
  Tensor drawn;
  for (const Values& wanted : expected) {
    step({1}, [&] { drawn = draw(); });
    EXPECT_EQ(values(drawn), wanted);
  }
  EXPECT_EQ(calls, 1);
}

TEST_F(Replaying, ThrowsAKernelsError) {
  const Tensor table = vector_of({5, 6});
  evaluate();
  Tensor found;
  const auto look_up = [&](int64_t index) {
    replay.run({Tensor::from(std::vector{index}, {1})},
               [&](const std::vector<Tensor>& indices) { found = index_select(table, 0, indices[0]); });
    return found.item();
  };
  EXPECT_EQ(look_up(0), 5);
  EXPECT_THROW(look_up(2), Error);
  EXPECT_EQ(look_up(1), 6);
}

/// Descends on one of two weights. The gradient's ops are recorded in each step, and the update is replayed.
class ReplayingAfterOtherOps : public EngineTest {
 protected:
  ReplayingAfterOtherOps() { evaluate(); }

  void step(const Tensor& used, const std::function<Tensor(const Tensor&)>& loss) {
    loss(used).backward();
    std::vector<Tensor> gradients = {zeros({}), first.grad(), second.grad()};
    first.set_grad({});
    second.set_grad({});
    replay.run(std::move(gradients), [&](const std::vector<Tensor>& own) {
      ++calls;
      const NoGradScope no_grad;
      if (own[1].defined()) first.copy_(first - own[1]);
      if (own[2].defined()) second.copy_(second - own[2]);
    });
  }

  Replay replay;
  Tensor first = leaf({1, 2}), second = leaf({10, 20});
  int calls = 0;
};

TEST_F(ReplayingAfterOtherOps, FollowsTheirNumbersAndUploads) {
  set_poison_arena(true);
  for (const double gain : {1, 2, 4})
    step(first, [&](const Tensor& w) { return sum(w * vector_of({gain, 0}) + w * gain); });
  EXPECT_EQ(values(first), (Values{1 - 14, 2 - 7}));
  EXPECT_EQ(calls, 1);
}

TEST_F(ReplayingAfterOtherOps, RecordsAgainWhenTheyChange) {
  const auto plain = [](const Tensor& w) { return sum(w); };
  step(first, plain);
  step(first, [](const Tensor& w) { return sum(-w); });
  EXPECT_EQ(values(first), (Values{1, 2})) << "another op";
  step(second, plain);
  step(first, plain);
  EXPECT_TRUE(values(first) == (Values{0, 1}) && values(second) == (Values{9, 19})) << "another weight";
  EXPECT_EQ(calls, 4);
}

TEST_F(ReplayingAfterOtherOps, UpdatesItsOwnTensorWhenTheyReadAnother) {
  for (const Tensor& factor : {first.detach(), second.detach(), first.detach()})
    step(first, [&](const Tensor& w) { return sum(w * factor * 0.5); });
  EXPECT_EQ(values(first), (Values{(0.5 - 5) / 2, (1 - 10) / 2.0}));
  EXPECT_EQ(values(second), (Values{10, 20}));
}

TEST_F(ReplayingAfterOtherOps, LetsThemReadValuesAndKeepResults) {
  Tensor kept;
  for (const bool keeps : {false, true, false}) {
    step(first, [&](const Tensor& w) {
      const Tensor scaled = w * (sum(w.detach()).item() > 0 ? 1 : -1);
      if (keeps) kept = scaled.detach();
      return sum(scaled);
    });
  }
  EXPECT_TRUE(values(first) == (Values{0, 1}) && values(kept) == (Values{0, 1}));
  EXPECT_EQ(calls, 1);
}

TEST_F(ReplayingAfterOtherOps, TellsAnOlderTapeOfItsWrites) {
  const auto plain = [](const Tensor& w) { return sum(w); };
  step(first, plain);
  const Tensor older = sum(square(first));
  evaluate();
  step(first, plain);
  EXPECT_EQ(calls, 1);
  expect_errors({{"was overwritten since", [&] { older.backward(); }}});
}

}  // namespace
}  // namespace tapeline
