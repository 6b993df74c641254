// Attention in blocks. The op table has its values, at sizes that need no blocks.

#include <tapeline/autograd.h>
#include <tapeline/capture.h>

#include "tests/framework/support.h"

namespace tapeline {
namespace {

/// A mask that needs a gradient keeps all the scores, and adding its zeros changes none of them.
Tensor unblocking(const Tensor& mask) {
  if (!mask.defined()) return zeros({}).set_requires_grad();
  return (mask.dtype() == DType::Bool ? where(mask, 0.0, -HUGE_VAL) : mask.clone()).set_requires_grad();
}

TEST(Attention, BlocksChangeNoBit) {
  const Tensor query = randn({2, 1, 2100, 2}).set_requires_grad(), key = randn({1, 2, 600, 2}).set_requires_grad();
  const Tensor value = randn({2, 600, 3}).set_requires_grad(), upstream = randn({2, 2, 2100, 3});
  const auto bits = [&](const Tensor& mask, bool is_causal) {
    const Tensor result = scaled_dot_product_attention(query, key, value, {.mask = mask, .is_causal = is_causal});
    std::vector<Tensor> all = grad({result}, {query, key, value}, {.grad_outputs = {upstream}});
    all.push_back(result);
    return Fingerprint(all).read();
  };
  const Tensor some_blind = gt(rand({2100, 600}) * gt(rand({2100, 1}), 0.1), 0.5);
  for (const Tensor& mask : {Tensor(), some_blind, randn({2, 1, 1, 600})}) {
    for (const bool is_causal : {false, true}) EXPECT_EQ(bits(mask, is_causal), bits(unblocking(mask), is_causal));
  }
}

TEST(Attention, BlocksHaveASecondDerivative) {
  const Tensor x = randn({2100, 3}, DType::Float64).set_requires_grad(), fixed = randn({2100, 2}, DType::Float64);
  for (const Tensor& value : {x, fixed}) {
    const auto second = [&](const Tensor& mask) {
      const Tensor y = sum(sin(scaled_dot_product_attention(x, x, value, {.mask = mask})));
      return values(grad({sum(square(grad({y}, {x}, {.create_graph = true})[0]))}, {x})[0]);
    };
    EXPECT_LT(distance(second({}), second(unblocking({}))), 1e-9);
  }
}

TEST(Attention, MemoryGrowsInStepWithThePositions) {
  const auto arena_bytes = [](int64_t positions) {
    return dry_run([&] {
             const Tensor x = zeros({1, 2, positions, 16}).set_requires_grad(), kept = ones({positions}, DType::Bool);
             sum(scaled_dot_product_attention(x, x, x, {.mask = kept, .is_causal = true})).backward();
             evaluate();
           })
        .arena_bytes;
  };
  const int64_t fewer = arena_bytes(2048), more = arena_bytes(8192);
  EXPECT_TRUE(more < 5 * fewer && more < 48 << 20) << fewer << " and " << more;
}

}  // namespace
}  // namespace tapeline
