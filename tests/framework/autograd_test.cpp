// grad, retained and created graphs, hooks and checkpoints. The op table's test has each op's second derivative.

#include <tapeline/autocast.h>
#include <tapeline/autograd.h>
#include <tapeline/capture.h>
#include <tapeline/layers.h>
#include <tapeline/op.h>
#include <tapeline/random.h>

#include "tests/framework/support.h"

namespace tapeline {
namespace {

using Tensors = std::vector<Tensor>;

Tensor slope_at(const Tensor& y, const Tensor& x) { return grad({sum(y)}, {x}, {.create_graph = true})[0]; }

TEST(Grad, ReachesLeavesAndResultsAndChangesNoLeaf) {
  const Tensor x = leaf({1, 2}), other = leaf({3, 4}), unused = leaf({5}), y = x * other;
  const Tensors found =
      grad({sum(y * y), y}, {y, x, x, unused}, {.grad_outputs = {{}, vector_of({10, 100})}, .allow_unused = true});
  expect_all({{"result", values(found[0]) == Values{16, 116}},
              {"leaf", values(found[1]) == Values{48, 464} && values(found[2]) == values(found[1])},
              {"unused", !found[3].defined()},
              {"off the tape", !found[1].requires_grad()},
              {"leaves", !x.grad().defined() && !other.grad().defined()}});
  EXPECT_EQ(values(grad({x}, {x}, {.grad_outputs = {vector_of({7, 8})}})[0]), (Values{7, 8}));
}

TEST(Grad, FreesOnlyWhatItPasses) {
  const Tensor x = leaf({3}), y = x * x, z = y * y;
  EXPECT_EQ(grad({z}, {y})[0].item(), 18);
  y.backward();
  EXPECT_EQ(x.grad().item(), 6);
  expect_errors({{"retain_graph keeps it", [&] { z.backward(); }},
                 {"no output depends on the input 0", [&] { grad({x * 2}, {leaf({1})}); }},
                 {"the input 1 does not require",
                  [&] {
                    grad({x * 2}, {x, ones({1})});
                  }},
                 {"1 outputs have 2 upstream", [&] {
                    backward({x * 2}, {.grad_outputs = {x, x}});
                  }}});
}

TEST(Grad, RetainsTheTapeOnRequest) {
  const Tensor x = leaf({3}), y = x * x * x;
  backward({y}, {.retain_graph = true});
  y.backward();
  EXPECT_EQ(x.grad().item(), 54);
}

TEST(Grad, GivesDerivativesOfAnyOrder) {
  const Tensor x = leaf({0.5, -2}, DType::Float64);
  Tensor y = sin(x) + pow(x, 5);
  for (int order = 0; order < 4; ++order) y = slope_at(y, x);
  EXPECT_LT(distance(values(y), values(sin(x) + 120 * x)), 1e-12);

  backward({sum(x * x * x)}, {.create_graph = true});
  const Tensor first = x.grad();
  first.backward(ones_like(x));
  expect_all({{"first", values(first) == Values{0.75, 12}}, {"added", values(x.grad()) == Values{3.75, 0}}});
}

TEST(Grad, SecondDerivativesStayFiniteWhereActivationsSaturate) {
  const Tensor x = leaf({-200, -90, 0, 90, 200});
  for (const Tensor& y : {sigmoid(x), silu(x), mish(x), softplus(x), elu(x), logsigmoid(x), tanh(x), gelu(x)})
    EXPECT_EQ(amin(isfinite(slope_at(slope_at(y, x), x))).item(), 1);
}

TEST(Grad, CreatingAGraphChangesNoBit) {
  const Tensor x = randn({2, 4, 6, 6}).set_requires_grad(), weight = randn({4, 4, 3, 3}).set_requires_grad();
  const Tensor y = sum(var(softmax(max_pool(group_norm(conv(x, weight), 2), {2}), 1), {1}));
  const Tensors plain = grad({y}, {x, weight}, {.retain_graph = true}),
                taped = grad({y}, {x, weight}, {.create_graph = true});
  EXPECT_TRUE(values(plain[0]) == values(taped[0]) && values(plain[1]) == values(taped[1]));
}

TEST(Grad, AMissingSecondDerivativeNamesItsOp) {
  const auto cube = [](const char* name, Tensor (*slope)(const GradientCall&)) {
    return Op({.name = name,
               .gradient = [slope](const GradientCall& call) { return Tensors{slope(call) * call.gradient}; },
               .composition =
                   [](const Tensors& x, const Options&) {
                     return Tensors{x[0] * x[0] * x[0], x[0] * x[0]};
                   }});
  };
  const Op from_both = cube("test_both", [](const GradientCall& call) { return 3 * call.outputs[0] / call.inputs[0]; });
  const Op from_saved = cube("test_saved", [](const GradientCall& call) { return 3 * call.outputs[1]; });
  const Tensor x = leaf({2});
  const Tensor own = with_gradient({x * x}, {x}, [x](const Tensors& g) { return Tensors{2 * x * g[0]}; })[0];
  EXPECT_EQ(slope_at(slope_at(from_both({x}), x), x).item(), 12);
  expect_errors({{"'test_saved' has no second derivative", [&] { slope_at(slope_at(from_saved({x}), x) + x, x); }},
                 {"'with_gradient' has no second derivative", [&] { slope_at(slope_at(own, x) + x, x); }}});
}

TEST(Grad, WithGradientTakesMissingGradientsForZeros) {
  const Tensor x = leaf({2}), y = leaf({3});
  const auto rule = [](const Tensors& g) { return Tensors{5 * g[0] + 7 * g[1], {}, {}}; };
  with_gradient({x, ones({1})}, {x, y, ones({1})}, rule)[1].backward();
  EXPECT_TRUE(x.grad().item() == 7 && y.grad().item() == 0 && x.is_leaf());
}

TEST(Hooks, SeeTheWholeGradientInOrderAndMayReplaceIt) {
  const Tensor x = leaf({1}), y = x * 2;
  Values seen;
  const auto note = [&](const Tensor& g) {
    seen.push_back(g.item());
    return Tensor();
  };
  retain_grad(y);
  register_hook(y, note);
  register_hook(y, [](const Tensor& g) { return g * 10; });
  const HookHandle on_leaf = register_hook(x, note);
  backward({y + y + x}, {.retain_graph = true});
  expect_all({{"seen", seen == Values{2, 41}}, {"kept", y.grad().item() == 20 && x.grad().item() == 41}});
  on_leaf.remove();
  y.backward();
  expect_all({{"removed", seen == Values{2, 41, 1}}, {"added", y.grad().item() == 30 && x.grad().item() == 61}});
}

TEST(Hooks, ExplainMisuse) {
  const auto through = [](const GradientHook& hook) {
    const Tensor x = leaf({1});
    register_hook(x, hook);
    (x * 2).backward();
  };
  expect_errors({{"does not require a gradient", [] { register_hook(ones({1}), {}); }},
                 {"into one of shape [2]", [&] { through([](const Tensor&) { return ones({2}); }); }},
                 {"overwrote its gradient", [&] { through([](const Tensor& g) { return g.fill_(0); }); }}});
}

/// The bits of two steps of a residual network, with all its gradients and running statistics.
std::string residual_steps(int checkpoints, bool low_precision, bool penalised) {
  const RandomScope random(RandomStream(0, "checkpoints"));
  Conv layer(8, 8, {3, 3}, {.padding = {1}});
  BatchNorm norm(8);
  const TensorsFunction block = [&](const Tensors& x) {
    const Tensor y = dropout(silu(norm(layer(x[0]))), 0.3);
    return Tensors{x[0] + y * current_random_stream().uniform(), y};
  };
  const TensorsFunction inner = [&](const Tensors& x) { return checkpoints > 0 ? checkpoint(block, x) : block(x); };
  const TensorsFunction twice = [&](const Tensors& x) { return inner(block(x)); };
  const Tensor x = randn({2, 8, 6, 6}).set_requires_grad();
  for (int step = 0; step < 2; ++step) {
    Tensor loss;
    {
      const AutocastScope autocast("cpu", {.enabled = low_precision});
      const Tensors first = inner({x}), last = checkpoints > 1 ? checkpoint(twice, first) : twice(first);
      loss = mean(square(last[0] + first[1]));
    }
    (penalised ? loss + sum(square(slope_at(loss, x))) : loss).backward();
  }
  return Fingerprint({x.grad(), layer.weight.grad(), norm.weight.grad(), norm.running_var, rand({1})}).read();
}

TEST(Checkpoint, ChangesNoBit) {
  for (const auto& [low_precision, penalised] : {std::pair(false, false), {true, false}, {false, true}}) {
    const std::string plain = residual_steps(0, low_precision, penalised);
    EXPECT_EQ(residual_steps(1, low_precision, penalised), plain);
    EXPECT_EQ(residual_steps(2, low_precision, penalised), plain) << "nested";
  }
}

TEST(Checkpoint, DefersEachStatisticOnce) {
  BatchNorm norm(2);
  const DeferredStatistics deferred;
  sum(checkpoint([&](const Tensors& x) { return Tensors{norm(x[0])}; }, {randn({4, 2})})[0]).backward();
  EXPECT_EQ(deferred.updates.size(), 2);
}

TEST(Checkpoint, SavesMemory) {
  const Tensor weight = randn({8, 8, 3, 3}).set_requires_grad(), image = randn({1, 8, 64, 64});
  const TensorsFunction block = [&](Tensors x) {
    for (int i = 0; i < 6; ++i) x[0] = relu(instance_norm(conv(x[0], weight, {}, {.padding = {1}})));
    return x;
  };
  const auto arena_bytes = [&](bool checkpoints) {
    const DryRun run = dry_run([&] {
      Tensors x{image};
      for (int i = 0; i < 6; ++i) x = checkpoints ? checkpoint(block, x) : block(x);
      sum(std::exchange(x, {})[0]).backward();
    });
    weight.set_grad({});
    return run.arena_bytes;
  };
  EXPECT_LT(2 * arena_bytes(true), arena_bytes(false));
}

TEST(Checkpoint, RefusesAFunctionThatDoesNotRepeat) {
  const Tensor x = leaf({1, 2}), shift = vector_of({3, 4});
  const Tensor shifted = checkpoint([&](const Tensors&) { return Tensors{sum(exp(x + shift))}; }, {})[0];
  const Tensor fickle = checkpoint([&](const Tensors&) { return Tensors{sum(is_recomputing() ? x : exp(x))}; }, {})[0];
  shift.fill_(0);
  expect_errors({{"overwritten after its first call", [&] { shifted.backward(); }},
                 {"did not call the same ops", [&] { fickle.backward(); }}});
}

TEST(Checkpoint, LikeAHookIsNeverReplayed) {
  const Tensor hooked = leaf({1}), plain = leaf({1});
  int hook_calls = 0, function_calls = 0;
  register_hook(hooked, [&](const Tensor& g) { return ++hook_calls * g; });
  const TensorsFunction counted = [&](const Tensors& x) { return ++function_calls, Tensors{x[0] * plain}; };
  Replay first, second;
  for (int step = 0; step < 4; ++step) {
    first.run({ones({1})}, [&](const Tensors& x) { (x[0] * hooked).backward(); });
    second.run({ones({1})}, [&](const Tensors& x) { checkpoint(counted, x)[0].backward(); });
  }
  EXPECT_TRUE(hooked.grad().item() == 10 && function_calls == 8);
}

}  // namespace
}  // namespace tapeline
