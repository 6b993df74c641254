#include <tapeline/ema.h>
#include <tapeline/grad_scaler.h>
#include <tapeline/schedule.h>

#include "tests/framework/support.h"

namespace tapeline {
namespace {

/// One number under the formulas of PyTorch's documentation.
struct Scalar {
  double value = 0, first = 0, second = 0, largest = 0;

  void step(const std::string& type, const Options& o, int number, double gradient) {
    const double lr = o.number("lr", 1e-3), decay = o.number("weight_decay", type == "adamw" ? 0.01 : 0);
    type == "adamw" ? value -= lr* decay* value : gradient += decay * value;
    if (type == "sgd") {
      const double momentum = o.number("momentum", 0);
      first = number == 1 ? gradient : momentum * first + (1 - o.number("dampening", 0)) * gradient;
      value -= lr * (o.flag("nesterov") ? gradient + momentum * first : momentum != 0 ? first : gradient);
      return;
    }
    const Values betas = o.has("betas") ? o.numbers("betas") : Values{0.9, 0.999};
    first = betas[0] * first + (1 - betas[0]) * gradient;
    second = betas[1] * second + (1 - betas[1]) * gradient * gradient;
    largest = o.flag("amsgrad") ? std::max(largest, second) : second;
    value -= lr * first / (1 - std::pow(betas[0], number)) /
             (std::sqrt(largest / (1 - std::pow(betas[1], number))) + o.number("eps", 1e-8));
  }
};

Values state_of(const Optimizer& optimizer) {
  std::vector<Tensor> all;
  for (const Tensor& parameter : optimizer.parameters()) all.push_back(parameter.detach().flatten());
  for (const auto& entry : optimizer.state_dict()) all.push_back(entry.second.flatten());
  return values(cat(all));
}

TEST(Optimizer, AGroupStepsAsAnOptimizerOfItsOwnWould) {
  for (const char* type : {"sgd", "adam", "adamw"}) {
    const std::vector<Tensor> all = {leaf({1, 2}), leaf({3}), leaf({1, 2}), leaf({3})};
    const auto make = optimizers().at(type);
    const auto joint = make({all[0], all[1]}, {{"lr", 0.1}, {"weight_decay", 0.2}});
    joint->add_group({{all[0], all[1]}, 1});
    joint->add_group({{all[0]}, 0.25, 0.5});
    const auto first = make({all[2]}, {{"lr", 0.025}, {"weight_decay", 0.5}});
    const auto second = make({all[3]}, {{"lr", 0.1}, {"weight_decay", 0.2}});
    for (int step = 0; step < 3; ++step) {
      for (const Tensor& parameter : all) parameter.set_grad(square(parameter.detach()));
      for (Optimizer* optimizer : {joint.get(), first.get(), second.get()}) optimizer->step();
    }
    EXPECT_EQ(values(cat({all[0], all[1]})), values(cat({all[2], all[3]}))) << type;
    EXPECT_EQ(joint->lr(), 0.1);
    expect_errors<InputError>(
        {{"was not given", [&] { joint->add_group({{all[2]}}); }}, {"not be negative", [&] {
                                                                      joint->add_group({{all[0]}, -1});
                                                                    }}});
  }
}

TEST(Optimizer, OneThatKnowsNoGroupsScalesItsRateAndRefusesADecay) {
  struct Plain : Optimizer {
    explicit Plain(const Tensor& parameter) : Optimizer({parameter}, 1) {}
    Tensor update(const Tensor& parameter, const Tensor& gradient, std::vector<Tensor>& /*slots*/) override {
      return parameter - gradient * lr();
    }
  };
  const Tensor weight = leaf({1});
  weight.set_grad(ones({1}));
  Plain optimizer(weight);
  optimizer.add_group({{weight}, 0.25});
  optimizer.step();
  optimizer.add_group({{weight}, 0.5, 0.1});
  expect_errors<InputError>({{"group_weight_decay", [&] { optimizer.step(); }}});
  EXPECT_EQ(weight.item(), 0.75);
  EXPECT_EQ(optimizer.lr(), 1);
}

TEST(Optimizer, FollowsPyTorchsFormulas) {
  const std::vector<std::pair<std::string, Options>> cases{
      {"sgd", {}},
      {"sgd", {{"lr", 0.1}, {"momentum", 0.9}, {"dampening", 0.3}, {"weight_decay", 0.1}}},
      {"sgd", {{"lr", 0.1}, {"momentum", 0.8}, {"nesterov", true}}},
      {"adam", {}},
      {"adam", {{"lr", 0.1}, {"betas", Values{0.3, 0.4}}, {"eps", 0.01}, {"weight_decay", 0.2}, {"amsgrad", true}}},
      {"adam", {{"betas", Values{0, 0}}}},
      {"adamw", {{"lr", 0.1}}},
      {"adamw", {{"lr", 0.1}, {"weight_decay", 0.5}}}};
  for (const auto& [type, options] : cases) {
    for (const DType dtype : {DType::Float32, DType::Float64}) {
      const Tensor x = leaf({1, -0.5}, dtype), unused = leaf({3}, dtype);
      const std::unique_ptr<Optimizer> optimizer = optimizers().at(type)({x, unused}, options);
      std::array<Scalar, 2> expected{{{1}, {-0.5}}};
      for (int number = 1; number <= 8; ++number) {
        const Values gradient{std::sin(number) / number, 1e-4 * number};
        x.set_grad(vector_of(gradient, dtype));
        optimizer->step();
        for (int i = 0; i < 2; ++i) expected[i].step(type, options, number, gradient[i]);
      }
      optimizer->zero_grad();
      expect_all({{type + " " + to_string(dtype), distance(values(x), {expected[0].value, expected[1].value}) <
                                                      (dtype == DType::Float32 ? 1e-6 : 1e-13)},
                  {"without a gradient", unused.item() == 3 && !x.grad().defined()}});
    }
  }
}

TEST(Optimizer, ContinuesFromItsState) {
  const auto run = [](Optimizer& optimizer) {
    for (int i = 0; i < 3; ++i) {
      optimizer.zero_grad();
      sum(square(optimizer.parameters()[0])).backward();
      optimizer.step();
    }
    return state_of(optimizer);
  };
  AdamW first({leaf({1, 2})}, {.lr = 0.1});
  run(first);
  AdamW second({leaf(values(first.parameters()[0]))});
  second.set_lr(0.1);
  for (size_t i = 0; i < first.state_dict().size(); ++i)
    second.state_dict()[i].second.copy_(first.state_dict()[i].second);
  EXPECT_EQ(run(first), run(second));
}

TEST(Clipping, ScalesAllGradientsTogether) {
  const Tensor a = leaf({0}), b = leaf({0, 0}), unused = leaf({0});
  a.set_grad(vector_of({3}));
  b.set_grad(vector_of({0, -4}));
  const auto gradients = [&] { return values(cat({a.grad(), b.grad()})); };
  expect_all(
      {{"below the limit", clip_grad_norm({a, b, unused}, 6).item() == 5 && gradients() == Values{3, 0, -4}},
       {"above", clip_grad_norm({a, b, unused}, 1).item() == 5 && distance(gradients(), {0.6, 0, -0.8}) < 1e-6}});
}

TEST(GradScaler, UnscalesBeforeClipping) {
  const Tensor x = leaf({0, 0});
  Sgd sgd({x}, {.lr = 1});
  GradScaler scaler;
  const auto step = [&](std::optional<double> max_norm) {
    sgd.zero_grad();
    scaler.scale(sum(x * vector_of({3, 4}))).backward();
    return scaler.step(sgd, max_norm);
  };
  expect_all({{"unscaled", step({}) && values(x) == Values{-3, -4} && values(x.grad()) == Values{3 * 65536, 4 * 65536}},
              {"not clipped", step(10) && values(x) == Values{-6, -8}},
              {"clipped", step(1) && distance(values(x), {-6.6, -8.8}) < 1e-5}});
}

TEST(GradScaler, SavesAGradientThatFloat16WouldLose) {
  const auto moved = [](bool enabled) {
    const Tensor x = leaf({0});
    Sgd sgd({x}, {.lr = 1});
    GradScaler scaler({.enabled = enabled});
    scaler.scale(x.to(DType::Float16).to(DType::Float32) * 0x1p-30).backward();
    scaler.step(sgd);
    return x.item();
  };
  EXPECT_TRUE(moved(true) == -0x1p-30 && moved(false) == 0);
}

/// The scale after each step, whose gradient is given. A skipped step must change nothing.
Values scales(const GradScalerOptions& options, const Values& gradients) {
  const Tensor x = leaf({1});
  AdamW optimizer({x});
  GradScaler scaler(options);
  Values result;
  for (const double gradient : gradients) {
    const Values before = state_of(optimizer);
    x.set_grad(vector_of({gradient}));
    const bool stepped = scaler.step(optimizer);
    EXPECT_TRUE(stepped == std::isfinite(gradient) && stepped == (state_of(optimizer) != before)) << result.size();
    result.push_back(scaler.loss_scale().item());
  }
  return result;
}

TEST(GradScaler, BacksOffAndGrows) {
  expect_all(
      {{"count", scales({.init_scale = 8, .growth_interval = 2}, {1, HUGE_VAL, 1, 1, 1, NAN, 1, 1}) ==
                     Values{8, 4, 4, 8, 8, 4, 4, 8}},
       {"factors", scales({.init_scale = 8, .growth_factor = 3, .backoff_factor = 0.25, .growth_interval = 1},
                          {NAN, 1}) == Values{2, 6}},
       {"stays finite", scales({.init_scale = 0x1p126, .growth_interval = 1}, {1, 1}) == Values{0x1p127, 0x1p127}},
       {"reaches the floor", scales({.init_scale = 2, .min_scale = 1}, {NAN}) == Values{1}},
       {"disabled", scales({.enabled = false, .growth_interval = 1}, {1, 1}) == Values{1, 1}}});
  expect_errors<DivergenceError>({{"at the loss scale 1",
                                   [] {
                                     scales({.init_scale = 2, .min_scale = 1}, {NAN, NAN});
                                   }},
                                  {"not finite", [] { scales({.enabled = false}, {HUGE_VAL}); }}});
}

TEST(Ema, MovesTowardsTheValuesUnlessSkipped) {
  const Tensor x = leaf({0, 8});
  Ema ema({{"x", x}}, 0.75);
  x.detach().fill_(4);
  const auto after = [&](const Tensor& condition) {
    ema.update(condition);
    return values(ema.state_dict()[0].second);
  };
  expect_all({{"always", after({}) == Values{1, 7}},
              {"skipped", after(zeros({}, DType::Bool)) == Values{1, 7}},
              {"taken", after(ones({}, DType::Bool)) == Values{1.75, 6.25}},
              {"the followed tensor stays", values(x) == Values{4, 4} && ema.state_dict()[0].first == "x"}});
}

TEST(Schedule, WarmsUpAndDecays) {
  const auto follows = [](const Schedule& schedule, const Values& expected) {
    Values rates;
    for (int64_t step = 1; step <= expected.size(); ++step) rates.push_back(schedule.at(step));
    return distance(rates, expected) < 1e-14;
  };
  expect_all({{"constant", follows({"constant", 4, 9, 4}, {1, 2, 3, 4, 4, 4})},
              {"cosine", follows({"cosine", 5, 5, 2, 1}, {2.5, 5, 5, 4, 2, 1, 1})},
              {"poly", follows({"poly", 16, 4, 0, 0, {{"power", 2}}}, {16, 9, 4, 1, 0, 0})},
              {"only warm-up", follows({"cosine", 4, 2, 4}, {1, 2})}});
}

TEST(Optim, RefusesWrongOptions) {
  const std::vector<Tensor> x{leaf({1})};
  expect_errors<InputError>({{"at least one parameter", [] { const Sgd sgd({}); }},
                             {"learning rate -1", [&] { const Adam adam(x, {.lr = -1}); }},
                             {"nesterov needs a momentum", [&] { const Sgd sgd(x, {.nesterov = true}); }},
                             {"betas must be in",
                              [&] {
                                const Adam adam(x, {.betas = {0.9, 1}});
                              }},
                             {"a list of 2 numbers",
                              [&] {
                                optimizers().at("adam")(x, {{"betas", Values{0.9}}});
                              }},
                             {"momentum",
                              [&] {
                                optimizers().at("adamw")(x, {{"momentum", 0.9}});
                              }},
                             {"known: adam, adamw, sgd", [] { optimizers().at("lion"); }},
                             {"backoff_factor", [] { const GradScaler scaler({.backoff_factor = 1}); }},
                             {"decay must be from 0 to 1", [] { const Ema ema({}, 1.5); }},
                             {"no schedule 'step'", [] { Schedule{"step"}.at(1); }}});
}

TEST(Optimizer, AParameterCountsOnlyItsOwnSteps) {
  const std::vector<std::pair<std::string, Options>> cases{
      {"adam", {{"lr", 0.1}}}, {"sgd", {{"lr", 0.1}, {"momentum", 0.9}, {"dampening", 0.5}}}};
  for (const auto& [type, options] : cases) {
    const Tensor always = leaf({1}), sometimes = leaf({1});
    auto optimizer = optimizers().at(type)({always, sometimes}, options);
    Scalar expected{1};
    for (int step = 1, own = 0; step <= 30; ++step) {
      optimizer->zero_grad();
      always.set_grad(ones({1}));
      if (step > 20 && step % 3 != 0) {
        sometimes.set_grad(vector_of({std::sin(step)}));
        expected.step(type, options, ++own, std::sin(step));
      }
      optimizer->step();
      if (step != 24) continue;
      const TensorFile saved{optimizer->state_dict()};
      optimizer = optimizers().at(type)({always, sometimes}, options);
      for (const auto& [name, tensor] : optimizer->state_dict()) tensor.copy_(saved.find(name));
    }
    EXPECT_NEAR(sometimes.item(), expected.value, 1e-5) << type;
  }
}

struct TwoOptimizers : testing::Test {
  void backward(const Tensor& loss) { scaler.scale(sum(loss)).backward(); }

  Tensor p = leaf({0}), q = leaf({0});
  Sgd first{{p}, {.lr = 1}}, second{{q}, {.lr = 1}};
  GradScaler scaler{{.init_scale = 8, .growth_interval = 1}};
};

TEST_F(TwoOptimizers, ShareOneChangeOfScaleInEachRound) {
  const auto round = [&](double for_p, double for_q) {
    first.zero_grad();
    second.zero_grad();
    backward(p * for_p + q * for_q);
    scaler.step(first);
    scaler.step(second);
    return Values{p.item(), q.item(), scaler.loss_scale().item()};
  };
  EXPECT_EQ(round(1, 1), (Values{-1, -1, 16}));
  EXPECT_EQ(round(1, HUGE_VAL), (Values{-2, -1, 8}));
  EXPECT_EQ(round(HUGE_VAL, 1), (Values{-2, -2, 4}));
  EXPECT_EQ(round(HUGE_VAL, HUGE_VAL), (Values{-2, -2, 2}));
}

TEST_F(TwoOptimizers, AGradientMayGatherWhileTheScaleChanges) {
  for (int step = 0; step < 3; ++step) {
    first.zero_grad();
    backward(p + q);
    scaler.step(first);
  }
  backward(p * 1);
  scaler.step(second);
  EXPECT_EQ((Values{p.item(), q.item(), scaler.loss_scale().item()}), (Values{-3, -3, 64}));
}

}  // namespace
}  // namespace tapeline
