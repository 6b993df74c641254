// Sums against plain loops that restate docs/order-of-sums.md, bit for bit, however the terms lie in memory.

#include <tapeline/layout.h>

#include "tests/ops/order.h"

namespace tapeline {
namespace {

class OrderOfReductions : public OrderTest {
 protected:
  /// Over the first and third of four dimensions.
  static void check(const Shape& shape) {
    SCOPED_TRACE(to_string(shape));
    const Tensor x = randn(shape);
    const Floats terms = x.permute({1, 3, 0, 2}).to_vector<float>();
    const int64_t length = shape[0] * shape[2];
    Floats expected;
    for (int64_t first = 0; first < std::ssize(terms); first += length) {
      std::vector<Floats> blocks;
      for (int64_t start = 0; start < length; start += kChain) {
        Floats lanes(16);
        for (int64_t i = start; i < std::min(length, start + kChain); ++i) lanes[i % 16] += terms[first + i];
        for (int half = 8; half > 0; half /= 2) {
          for (int lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
        }
        blocks.push_back({lanes[0]});
      }
      expected.push_back(tree(blocks)[0]);
    }
    std::vector<Tensor> layouts;
    for (const Shape& order : {Shape{0, 1, 2, 3}, {0, 2, 1, 3}, {1, 3, 0, 2}, {1, 0, 2, 3}, {3, 2, 1, 0}})
      layouts.push_back(x.permute(order).contiguous().permute(inverse_order(order)));
    expect_everywhere(std::vector(layouts.size(), expected), x, x, [&](const Tensor&, const Tensor&) {
      std::vector<Tensor> sums = layouts;
      for (Tensor& each : sums) each = sum(each, {0, 2});
      return sums;
    });
  }
};

TEST_F(OrderOfReductions, ShortSums) {
  for (const int64_t length : {2, 3, 9, 16, 17, 40, 256}) check({1, 37, length, 3});
}

TEST_F(OrderOfReductions, LongSums) {
  check({3, 1, 23000, 1});
  check({7, 2, 257, 16});
  check({5, 3, 110, 4});
  check({3, 1, 100, 530});
}

}  // namespace
}  // namespace tapeline
