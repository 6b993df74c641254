#include <tapeline/autograd.h>

#include <set>
#include <thread>

#include "framework/engine/tensor_state.h"
#include "tests/framework/support.h"

namespace tapeline {
namespace {

TEST(Tape, AddsUpEveryPathAndEveryCall) {
  const Tensor x = leaf({1, 2});
  const Tensor y = x * x;
  sum(y * y + y).backward();
  const Values once = values(x.grad());
  (x * 2).backward(vector_of({1, 10}));
  expect_all({{"paths", once == Values{6, 36}},
              {"calls", values(x.grad()) == Values{8, 56}},
              {"only leaves", !y.grad().defined()}});
}

TEST(Tape, GivesEachLeafItsOwnGradient) {
  const Tensor a = leaf({1, 2}), b = leaf({3}, DType::Float64), upstream = vector_of({1, 1});
  const Tensor c = leaf({5, 6});
  (a + c + b).backward(upstream);
  a.grad().fill_(7);
  expect_all({{"apart", values(c.grad()) == Values{1, 1} && values(upstream) == Values{1, 1}},
              {"shape and dtype", values(b.grad()) == Values{2} && b.grad().dtype() == DType::Float64}});
}

TEST(Tape, StopsAtNoGradAndDetach) {
  const Tensor x = leaf({3});
  Tensor constant;
  bool other_thread_tapes = false;
  {
    const NoGradScope outer;
    { const NoGradScope inner; }
    constant = x * x;
    std::thread([&] { other_thread_tapes = grad_enabled(); }).join();
  }
  (x * constant * x.detach()).backward();
  expect_all({{"scope", !constant.requires_grad() && grad_enabled()},
              {"thread", other_thread_tapes},
              {"gradient", x.grad().item() == 27},
              {"integers", !x.to(DType::Int32).requires_grad()}});
}

TEST(Tape, RefusesASavedTensorThatWasOverwritten) {
  const Tensor x = leaf({1, 2}), factor = vector_of({3, 4}), shift = vector_of({5, 6});
  const Tensor product = sum(x * factor), shifted = sum(x + shift);
  factor.slice(0, 1, 2).fill_(0);
  shift.fill_(0);
  expect_errors({{"'mul' saved was overwritten", [&] { product.backward(); }}});
  EXPECT_FALSE(x.grad().defined());
  shifted.backward();
  EXPECT_EQ(values(x.grad()), (Values{1, 1}));
}

TEST(Tape, FreesSavedTensorsAsBackwardPasses) {
  const Tensor x = leaf({1, 2});
  Tensor inner = x * 2;
  const std::weak_ptr<Storage> saved = TensorState::of(inner).storage;
  const Tensor loss = sum(square(std::exchange(inner, {})));
  const bool kept = !saved.expired();
  loss.backward();
  EXPECT_TRUE(kept && saved.expired());
  expect_errors({{"freed by an earlier backward", [&] { loss.backward(); }}});
}

TEST(Tape, NeedsNoStackForALongChain) {
  const Tensor x = leaf({1});
  const auto chain = [&] {
    Tensor y = x;
    for (int i = 0; i < 200000; ++i) y = i % 100 == 0 ? y + x : y.reshape({1});
    return y;
  };
  chain();
  chain().backward();
  EXPECT_EQ(x.grad().item(), 2001);
}

TEST(Tape, RunsAChainLongerThanOnePendingGraph) {
  const Tensor x = leaf({1});
  Tensor y = x;
  for (int i = 0; i < 20000; ++i) y = y + x;
  y.backward();
  EXPECT_TRUE(y.item() == 20001 && x.grad().item() == 20001);
}

TEST(Tape, ExplainsMisuse) {
  const Tensor x = leaf({1, 2});
  expect_errors({{"needs an upstream gradient", [&] { (x * 2).backward(); }},
                 {"needs an upstream gradient", [&] { (x * 2).backward(ones({3})); }},
                 {"nothing that requires a gradient", [&] { ones({}).backward(); }},
                 {"detach it first", [&] { (x * 2).set_requires_grad(false); }},
                 {"int32 has no gradient", [&] { ones({1}, DType::Int32).set_requires_grad(); }},
                 {"set_grad: float32 [3]", [&] { x.set_grad(ones({3})); }}});
}

TEST(Tape, GradientsAddUpAlikeWhateverTheOrderOfTheCalls) {
  const Tensor start = randn({1000});
  const std::array<Tensor (*)(const Tensor&, const Tensor&), 4> functions{sin, tanh, exp, erf};
  std::array<int, 4> order{0, 1, 2, 3};
  std::set<Values> gradients;
  do {
    const Tensor x = start.clone().set_requires_grad(), inner = x * 1.1;
    std::array<Tensor, 4> terms;
    for (const int i : order) terms[i] = functions[i](inner, {}) * functions[3 - i](x, {});
    sum(terms[0] + terms[1] + terms[2] + terms[3]).backward();
    gradients.insert(values(x.grad()));
  } while (std::ranges::next_permutation(order).found);
  EXPECT_EQ(gradients.size(), 1);
}

}  // namespace
}  // namespace tapeline
