// What the op table's ordinary numbers cannot show: ties, values that are not finite, and fingerprints.

#include <tapeline/losses.h>
#include <tapeline/random.h>

#include "tests/framework/support.h"

namespace tapeline {
namespace {

bool holds(const Tensor& tensor, const Values& expected) {
  return std::ranges::equal(values(tensor), expected,
                            [](double a, double b) { return same(a, b) || a == b || std::abs(a - b) < 1e-6; });
}

Tensor gradient_of(const Values& at, Tensor (*function)(const Tensor&)) {
  const Tensor x = leaf(at);
  sum(function(x)).backward();
  return x.grad();
}

TEST(Ties, ShareTheGradientAsInPyTorch) {
  using X = const Tensor&;
  expect_all(
      {{"relu", holds(gradient_of({0}, [](X x) { return relu(x); }), {0})},
       {"abs", holds(gradient_of({0}, [](X x) { return abs(x); }), {0})},
       {"clamp", holds(gradient_of({0, 1, 2}, [](X x) { return clamp(x, 0, 1); }), {1, 1, 0})},
       {"maximum", holds(gradient_of({1}, [](X x) { return maximum(x, 1); }), {0.5})},
       {"pow", holds(gradient_of({0}, [](X x) { return pow(x, 0) + pow(x, 1) + pow(x, 2) + pow(0, x + 1); }), {1})},
       {"amax", holds(gradient_of({2, 1, 2}, [](X x) { return amax(x); }), {0.5, 0, 0.5})},
       {"max_pool", holds(gradient_of({2, 2, 2, 2},
                                      [](X x) {
                                        return max_pool(x.reshape({1, 1, 2, 2}), {2});
                                      }),
                          {1, 0, 0, 0})},
       {"argmax", holds(argmax(vector_of({1, 2, 2}), 0), {1})}});
}

TEST(Ties, ANumberIsComparedInTheTensorsDType) {
  for (const DType dtype : kFloatDTypes) {
    const Tensor x = full({1}, 0.1, dtype);
    EXPECT_TRUE(holds(cat({eq(x, 0.1), lt(x, 0.1), lt(0.1, x)}), {1, 0, 0})) << to_string(dtype);
  }
}

TEST(NotFinite, ValuesSpreadAsInPyTorch) {
  const Tensor x = vector_of({1, NAN, 2, -HUGE_VAL}), extreme = vector_of({-1e4, 1e4});
  const Tensor row = x.reshape({1, 1, 4});
  expect_all({{"relu", holds(relu(x), {1, NAN, 2, 0})},
              {"clamp", holds(clamp(x, 0, 1), {1, NAN, 1, 0})},
              {"amax", holds(amax(x), {NAN}) && holds(amin(x), {NAN}) && holds(argmax(x, 0), {1})},
              {"max_pool", holds(max_pool(row, {2}), {NAN, 2}) && holds(max_pool(flip(row, {2}), {2}), {2, NAN})},
              {"nearest", holds(upsample(row, {.size = {4}}), values(x))},
              {"sum", holds(sum(x.slice(0, 2, 4)), {-HUGE_VAL}) && holds(mean(ones({0})), {NAN})},
              {"isfinite", holds(isfinite(x), {1, 0, 1, 0})},
              {"softmax", holds(softmax(extreme, 0), {0, 1}) && holds(softmax(x.slice(0, 2, 4), 0), {1, 0})},
              {"log_softmax", holds(log_softmax(extreme, 0), {-2e4, 0})},
              {"activations",
               holds(sigmoid(extreme), {0, 1}) && holds(silu(extreme), {0, 1e4}) && holds(gelu(extreme), {0, 1e4})},
              {"their gradients",
               holds(gradient_of({-1e4, 1e4}, [](const Tensor& t) { return sigmoid(t) + silu(t) + gelu(t) + tanh(t); }),
                     {0, 2})},
              {"bce", holds(binary_cross_entropy_with_logits(extreme, ones({2})), {5e3})},
              {"a constant's norm", holds(instance_norm(full({1, 1, 3}, 1e6)), {0, 0, 0})}});
}

TEST(Losses, AreZeroWithNothingScoredAndRefuseAWrongLabel) {
  for (const auto& entry : losses().entries()) {
    const Loss loss = entry.second({});
    const Tensor logits = vector_of({1, -2, 0.5, 3}).reshape({1, 2, 2}).set_requires_grad();
    const auto with_labels = [&](double first, double second) {
      return loss({logits, vector_of({first, second}, DType::Int16).unsqueeze(0)});
    };
    const Tensor ignored = with_labels(kIgnoreIndex, kIgnoreIndex);
    ignored.backward();
    expect_all({{entry.first + " of nothing", holds(ignored, {0}) && holds(logits.grad(), {0, 0, 0, 0})},
                {entry.first + " prefers the right label", with_labels(0, 1).item() < with_labels(1, 0).item()}});
    expect_errors<InputError>({{"the label 2 is no class: the classes are 0 to 1", [&] { with_labels(0, 2).item(); }},
                               {"the label -1 is no class", [&] { with_labels(-1, 2).item(); }}});
  }
  const Tensor logits = ones({1, 2, 3});
  expect_errors({{"cross_entropy: logits [1, 2, 3] do not go with labels [1, 2]",
                  [&] {
                    cross_entropy(logits, ones({1, 2}));
                  }},
                 {"class_weights has the shape [3]",
                  [&] {
                    cross_entropy(logits, ones({1, 3}), ones({3}));
                  }},
                 {"mse: the prediction", [&] { mse_loss(logits, ones({3})); }},
                 {"is for segmentation",
                  [&] {
                    losses().at("dice")({})({logits, logits});
                  }},
                 {"gama", [] {
                    losses().at("focal")({{"gama", 1}});
                  }}});
}

template <class Bits>
std::string fingerprint(const std::vector<Bits>& bits, DType dtype) {
  return Fingerprint({Tensor::from_bytes(std::as_bytes(std::span(bits)), {static_cast<int64_t>(bits.size())}, dtype)})
      .read();
}

template <class Bits>
bool sees_every_bit(DType dtype) {
  std::vector<Bits> bits(67);
  const std::string untouched = fingerprint(bits, dtype);
  for (const size_t place : {0, 31, 66}) {
    for (size_t bit = 0; bit < 8 * sizeof(Bits); ++bit) {
      bits[place] = static_cast<Bits>(Bits{1} << bit);
      if (fingerprint(bits, dtype) == untouched) return false;
    }
    bits[place] = 0;
  }
  return true;
}

using WrongLabels = EngineTest;

TEST_F(WrongLabels, AreNamedInOrderAndLeaveNoGradient) {
  std::vector<float> labels(100000);
  labels[40000] = 0.5;
  labels[99999] = NAN;
  for (const bool fused : {true, false}) {
    set_fusion({.enabled = fused});
    const Tensor logits = zeros({1, 2, 100000}).set_requires_grad();
    cross_entropy(logits, Tensor::from(labels, {1, 100000})).backward();
    expect_errors({{"the label 0.5 is no class", evaluate}, {"the label 0.5", [&] { values(logits.grad()); }}});
  }
  EXPECT_EQ(cross_entropy(zeros({1, 2}), full({1}, 255), {}, 255).item(), 0);
  expect_errors({{"-100 is no class", [] { cross_entropy(zeros({1, 2}), full({1}, kIgnoreIndex), {}, 255).item(); }}});
}

TEST(Fingerprint, SeesEveryBitButThoseOfANan) {
  const auto of = [](const std::vector<Tensor>& tensors) { return Fingerprint(tensors).read(); };
  const Tensor a = vector_of({1, 2}), b = vector_of({2, 1});
  const Fingerprint before({a});
  const std::string original = of({a.clone()});
  expect_all({{"float32", sees_every_bit<uint32_t>(DType::Float32)},
              {"float64", sees_every_bit<uint64_t>(DType::Float64)},
              {"16 bits", sees_every_bit<uint16_t>(DType::Float16) && sees_every_bit<uint16_t>(DType::BFloat16)},
              {"int32", sees_every_bit<uint32_t>(DType::Int32)},
              {"NaNs", fingerprint<uint32_t>({0x7FC00000}, DType::Float32) ==
                           fingerprint<uint32_t>({0xFF800001}, DType::Float32)},
              {"NaNs in whole vectors",
               fingerprint(std::vector<uint32_t>(35, 0xFF800001), DType::Float32) == of({full({35}, NAN)})},
              {"float64 NaNs", fingerprint<uint64_t>({~0ULL}, DType::Float64) == of({full({1}, NAN, DType::Float64)})},
              {"infinity", of({full({}, NAN)}) != of({full({}, HUGE_VAL)})},
              {"order", of({a}) != of({b}) && of({a, b}) != of({b, a})},
              {"form", original.size() == 16 && of({}).size() == 16}});
  const Fingerprint pending({a});
  a.fill_(0);
  EXPECT_TRUE(pending.read() == original && before.read() == original);
}

TEST(Fingerprint, CoversValuesAndShapesButNoLayout) {
  const auto of = [](const Tensor& x) { return Fingerprint({x}).read(); };
  for (const DType dtype : {DType::Float32, DType::Float16, DType::Float64, DType::Int16}) {
    const Tensor x = (randn({3, 5, 71, 67}) * 50).to(dtype);
    for (const Tensor& view : {x.permute({2, 0, 3, 1}), x.contiguous(MemoryFormat::ChannelsLast), x.slice(3, 1, 60, 3),
                               x.select(1, 0).unsqueeze(1).expand({3, 4, 71, 67}).transpose(0, 2)}) {
      EXPECT_EQ(of(view), of(view.contiguous()));
    }
    const Tensor square = x.slice(2, 0, 67).contiguous();
    EXPECT_NE(of(square), of(square.transpose(2, 3)));
    EXPECT_NE(of(x), of(x.flatten()));
  }
}

TEST(Dropout, DrawsOneMaskForEveryLayout) {
  const auto dropped = [](const Tensor& x) {
    manual_seed(0);
    return values(dropout(x, 0.5));
  };
  const Tensor x = ones({2, 3, 4, 5});
  EXPECT_EQ(dropped(x), dropped(x.contiguous(MemoryFormat::ChannelsLast)));
}

TEST(Statistics, StayAccurateWithAnOutlierAnywhereOrALargeMean) {
  manual_seed(0);
  const Shape shape{2, 2, 300, 300};
  std::vector<Tensor> inputs{randn(shape) + 3e4, randn(shape) * 1e-15, full(shape, 12345.678)};
  for (const int64_t place : {0, 150, 299}) {
    inputs.push_back(randn(shape) * 1e-3);
    inputs.back().select(3, place).select(2, place).fill_(1234.5);
  }
  const std::vector<Tensor (*)(const Tensor&)> functions{
      [](const Tensor& x) { return instance_norm(x, {}, {}, 1e-35); },
      [](const Tensor& x) { return group_norm(x, 1, {}, {}, 1e-35); },
      [](const Tensor& x) { return batch_norm_training(x, {}, {}, nullptr, 1e-35); },
      [](const Tensor& x) {
        return layer_norm(x, {300, 300}, {}, {}, 1e-35);
      }};
  for (const Tensor& x : inputs) {
    const double variance = var(x.to(DType::Float64)).item();
    EXPECT_NEAR(var(x).item(), variance, 1e-5 * variance);
    for (const auto& norm : functions) {
      EXPECT_NEAR(mean(square(norm(x).to(DType::Float64))).item(), variance > 0 ? 1 : 0, 1e-4) << &x - inputs.data();
    }
  }
  const Tensor overflowing = vector_of({1, 2, 3, 4, 5, 6, 7, 3e19}).reshape({1, 1, 8});
  EXPECT_TRUE(std::isnan(values(instance_norm(overflowing))[0]));
}

}  // namespace
}  // namespace tapeline
