// Random programs must give the same bits fused as when each op runs by itself.
// TAPELINE_TEST_GRAPHS sets how many each test runs.

#include <tapeline/autograd.h>
#include <tapeline/random.h>

#include "tests/framework/support.h"

namespace tapeline {
namespace {

/// Its choices depend on the seed and on shapes, and never on values.
class RandomProgram {
 public:
  RandomProgram(uint64_t seed, DType dtype, bool eager) : random_(seed, "program"), dtype_(dtype), eager_(eager) {}

  std::vector<Values> run() {
    const RandomScope scope(random_);
    const int64_t side = chance(5) ? 24 : 6;
    const Shape shape{1 + below(2), chance(3) ? 8 + below(10) : 1 + below(4), 2 + below(side), 2 + below(side)};
    for (int i = 0; i < 3; ++i) pool_.push_back(input(shape));
    repeat(4 + below(20), [&] { pool_.push_back(any_op()); });
    differentiate();
    const NoGradScope no_grad;
    repeat(below(16), [&] { chance(2) ? overwrite() : pool_.push_back(any_op()); });
    std::erase_if(pool_, [&](const Tensor&) { return !chance(4); });
    std::vector<Values> results;
    for (const Tensor& tensor : pool_) results.push_back(values(tensor));
    for (const Tensor& tensor : gradients_) results.push_back(values(tensor));
    return results;
  }

 private:
  int64_t below(int64_t count) { return random_.below(count); }
  bool chance(int64_t one_in) { return below(one_in) == 0; }
  int any_dim(const Tensor& x) { return static_cast<int>(below(x.dim())); }

  void repeat(int64_t count, const std::function<void()>& step) {
    for (; count > 0; --count) {
      step();
      if (chance(40) || eager_) evaluate();
    }
  }

  Tensor input(const Shape& shape) {
    std::vector<float> numbers(shape.product());
    for (float& number : numbers) number = static_cast<float>(random_.bits32() >> 8) * 0x1p-23F - 1;
    Tensor x = Tensor::from(numbers, shape).to(dtype_);
    if (x.dim() == 4 && chance(2)) x = x.contiguous(MemoryFormat::ChannelsLast);
    if (!chance(4) && grad_enabled()) leaves_.push_back(x.set_requires_grad());
    return x;
  }

  /// Mostly a recent one, so that chains form.
  Tensor pick() {
    const auto size = static_cast<int64_t>(pool_.size());
    return pool_[size - 1 - below(chance(3) ? size : std::min<int64_t>(size, 2))];
  }

  /// Something that broadcasts to x.
  Tensor second_operand(const Tensor& x) {
    for (int attempt = 0; attempt < 4; ++attempt) {
      Tensor other = pick();
      if (other.numel() == x.numel() && other.shape() != x.shape()) return other.reshape(x.shape());
      bool fits = other.dim() == x.dim();
      for (int dim = 0; fits && dim < x.dim(); ++dim) fits = other.size(dim) == 1 || other.size(dim) == x.size(dim);
      if (fits) return other;
    }
    Shape shape = x.shape();
    for (int64_t& size : shape) size = chance(2) ? 1 : size;
    return input(shape);
  }

  Tensor any_op() {
    const Tensor x = pick();
    const int64_t kind = below(12);
    if (x.numel() > 20000) return x.slice(any_dim(x), 0, 2);
    return kind < 5 ? pointwise(x) : kind < 7 ? view(x) : kind < 8 ? cast(x) : kind < 10 ? gather(x) : kernel(x);
  }

  Tensor pointwise(const Tensor& x) {
    const Tensor y = second_operand(x);
    // clang-format off
    switch (below(12)) {
      case 0: return x + y;
      case 1: return y * x;
      case 2: return x / (square(y) + 1.3);
      case 3: return tanh(x);
      case 4: return relu(x);
      case 5: return silu(x) - x;
      case 6: return where(gt(x, y), x, 0.1);
      case 7: return lerp(x, y, 0.3);
      case 8: return maximum(x, y);
      case 9: return x * lt(y, 0.2);
      case 10: return dropout(x, 0.3);
      default: return x * 0.7;
    }
    // clang-format on
  }

  Tensor view(const Tensor& x) {
    const int dim = any_dim(x);
    const int other = any_dim(x);
    const int64_t start = below(x.size(dim));
    Shape shape = x.shape();
    switch (below(6)) {
      case 0:
        return x.transpose(dim, other);
      case 1:
        return x.slice(dim, start, x.size(dim), 1 + below(2));
      case 2:
        return x.slice(dim, start, start + 1).expand(shape);
      case 3:
        std::swap(shape[dim], shape[other]);
        return x.reshape(shape);
      case 4:
        shape[other] *= std::exchange(shape[dim], 1);
        return dim == other ? x.slice(dim, 0, start + 1) : x.reshape(shape);
      default:
        return flip(x, {dim});
    }
  }

  Tensor cast(const Tensor& x) {
    if (chance(4)) return x.contiguous(chance(2) ? MemoryFormat::Contiguous : MemoryFormat::ChannelsLast);
    if (chance(6)) return (clamp(x, -9, 9) * 3).to(static_cast<DType>(below(5))).to(dtype_);
    const Tensor y = x.to(kFloatDTypes[below(4)]);
    return chance(2) ? y : y.to(dtype_);
  }

  Tensor gather(const Tensor& x) {
    const int dim = any_dim(x);
    // clang-format off
    switch (below(9)) {
      case 0: return sum(x, {dim}, true);
      case 1: return mean(x, {0, 2, 3}, true);
      case 2: return x - amax(x, {dim}, true);
      case 3: return var(x, {dim}, 0, true);
      case 4: return softmax(x, dim);
      case 5: return group_norm(x, 1);
      case 6: return pad(x, {1, 0, 0, 2}, 0.3);
      default: break;
    }
    // clang-format on
    const Tensor other = second_operand(x).expand(x.shape());
    const Tensor joined = cat({x, chance(8) ? (tanh(other) * 3000).to(DType::Int16) : other}, dim);
    return chance(2) ? joined : cast(joined);
  }

  Tensor kernel(const Tensor& x) {
    const int64_t outputs = chance(2) ? 8 : 3;
    if (x.size(1) > 40) return x.slice(1, 0, 9);
    switch (below(6)) {
      case 0:
        return max_pool(x, {2}, {1 + below(2)}, {1});
      case 1:
        return avg_pool(x, {2}, {2}, {1});
      case 2:
        return upsample(x, {.size = {1 + below(12), 1 + below(12)}, .mode = static_cast<UpsampleMode>(below(4))});
      case 3:
        return matmul(x, input({x.size(3), outputs}) * 0.3);
      default:
        break;
    }
    const Tensor weight = input({outputs, x.size(1), 3, 3}) * 0.2;
    const Tensor bias = chance(2) ? input({outputs}) : Tensor();
    return conv(x, weight, bias, {.stride = {chance(4) ? 2 : 1}, .padding = {1}});
  }

  void overwrite() {
    Tensor target = pick();
    if (std::ranges::count(target.strides(), 0) > 0) return;
    const int dim = any_dim(target);
    if (chance(2)) target = target.slice(dim, below(target.size(dim)), target.size(dim), 1 + below(2));
    Tensor source = second_operand(target);
    if (source.shares_storage(target)) source = source.clone();
    const int64_t kind = below(6);
    if (kind == 0) target.fill_(0.3);
    if (kind == 1) target.copy_(source);
    if (kind == 2) add(target, source, target);
    if (kind == 3) lerp(source, target, 0.9, target);
    if (kind == 4) target.copy_(flip(target, {dim}) * source);
    if (kind == 5) target.copy_(avg_pool(target, {3}, {1}, {1}) + source);
  }

  void differentiate() {
    Tensor loss = mean(pool_.back());
    loss = loss + sum(square(pick())) * 0.01;
    if (loss.requires_grad()) loss.backward();
    for (const Tensor& tensor : leaves_) {
      if (tensor.grad().defined()) gradients_.push_back(tensor.grad());
      if (tensor.grad().defined() && tensor.dim() == 4 && chance(2)) pool_.push_back(tensor.grad());
    }
    leaves_.clear();
  }

  RandomStream random_;
  DType dtype_;
  bool eager_;
  std::vector<Tensor> pool_, leaves_, gradients_;
};

class RandomGraphs : public EngineTest, public testing::WithParamInterface<DType> {};

TEST_P(RandomGraphs, FusedEqualsUnfused) {
  const char* wanted = std::getenv("TAPELINE_TEST_GRAPHS");
  const int count = wanted != nullptr ? std::stoi(wanted) : 300;
  int64_t finite = 0, all = 0;
  for (int index = 0; index < count; ++index) {
    const uint64_t seed = 10 * index + static_cast<int>(GetParam());
    set_fusion({.enabled = false});
    set_poison_arena(false);
    const std::vector<Values> expected = RandomProgram(seed, GetParam(), true).run();
    set_fusion({});
    set_poison_arena(index % 2 == 0);
    const std::vector<Values> found = RandomProgram(seed, GetParam(), false).run();
    const auto equal = [](const Values& a, const Values& b) { return std::ranges::equal(a, b, same); };
    EXPECT_TRUE(std::ranges::equal(found, expected, equal)) << "seed " << seed;
    for (const Values& result : found) {
      finite += std::ranges::count_if(result, [](double value) { return std::isfinite(value); });
      all += static_cast<int64_t>(result.size());
    }
  }
  EXPECT_GT(finite, all * 9 / 10) << "NaNs would hide differences";
}

INSTANTIATE_TEST_SUITE_P(, RandomGraphs, testing::Values(DType::Float32, DType::Float16, DType::BFloat16),
                         [](const auto& entry) { return to_string(entry.param); });

}  // namespace
}  // namespace tapeline
