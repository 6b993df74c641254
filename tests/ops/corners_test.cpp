// What the op table's random samples do not reach of sorting, subscripts, einsum, pooling, grids and soft labels.

#include <tapeline/autograd.h>
#include <tapeline/losses.h>

#include "tests/framework/support.h"

namespace tapeline {
namespace {

Tensor whole_numbers(const Values& list) { return vector_of(list, DType::Int64); }
Tensor numbered(const Shape& shape) { return arange(shape.product()).reshape(shape); }

TEST(Sort, IsStableAndTakesNanForTheLargest) {
  const Tensor x = vector_of({0, NAN, -HUGE_VAL, -0.0, HUGE_VAL, NAN, -1});
  expect_all({{"up", values(argsort(x)) == Values{2, 6, 0, 3, 4, 1, 5}},
              {"down", values(argsort(x, 0, true)) == Values{1, 5, 4, 0, 3, 6, 2}},
              {"smallest", values(topk(x, 2, 0, false).values) == Values{-HUGE_VAL, -1}},
              {"none", topk(x, 0).indices.numel() == 0},
              {"no dimensions", sort(full({}, 3)).values.item() == 3},
              {"large integers", values(argsort(whole_numbers({0x1p40 + 1, 0x1p40}))) == Values{1, 0}}});
  expect_errors({{"topk: there are no 8 values among 7", [&] { topk(x, 8); }}});
}

TEST(Subscripts, FollowNumPy) {
  const Tensor x = numbered({2, 3, 4}), pair = whole_numbers({-1, 0});
  expect_all({{"neighbours", index(x, {{}, pair, pair}).shape() == Shape{2, 2}},
              {"apart", values(index(x, {pair, {}, pair})) == Values{15, 19, 23, 0, 4, 8}},
              {"mask", values(index(x, {gt(x, 20)})) == Values{21, 22, 23}},
              {"empty mask", index(x, {{}, zeros({3}, DType::Bool)}).shape() == Shape{2, 0, 4}},
              {"scalar mask", index(x, {ones({}, DType::Bool)}).shape() == Shape{1, 2, 3, 4}},
              {"put by mask", sum(index_put(x, {gt(x, 2)}, zeros({}))).item() == 3}});
  expect_errors({{"the index 4 is outside a dimension of size 4",
                  [&] {
                    values(index(x, {{}, pair, pair + 4}));
                  }},
                 {"the index -4 is outside a dimension of size 3",
                  [&] {
                    values(index(x, {{}, pair - 3}));
                  }},
                 {"too many indices",
                  [&] {
                    index(x, {pair, pair, pair, pair});
                  }},
                 {"the mask [3] does not fit", [&] { index(x, {ones({3}, DType::Bool)}); }},
                 {"integers or bool", [&] { index(x, {ones({1})}); }},
                 {"index_put", [&] { index_put(x, {pair}, ones({5})); }}});
}

TEST(Subscripts, TheLastOfRepeatedPlacesWinsAndHidesWhatWasThere) {
  const Tensor x = leaf({NAN, 1, 2}), source = leaf({HUGE_VAL, 5});
  const Tensor y = index_put(x, {whole_numbers({0, 0})}, source);
  y.backward(vector_of({10, 20, 30}));
  expect_all({{"values", values(y) == Values{5, 1, 2}},
              {"gradients", values(x.grad()) == Values{0, 20, 30} && values(source.grad()) == Values{0, 10}}});
}

TEST(Embedding, LeavesThePaddingRowWithoutGradient) {
  const Tensor weight = ones({3, 1}).set_requires_grad();
  sum(embedding(whole_numbers({2, 0, 2, 0}), weight, -1)).backward();
  EXPECT_EQ(values(weight.grad()), (Values{2, 0, 0}));
}

TEST(Einsum, ReadsEveryFormOfEquation) {
  const Tensor a = numbered({2, 2}), batch = numbered({3, 1, 2});
  expect_all({{"implicit", values(einsum("ij,jk", {a, a})) == values(matmul(a, a))},
              {"sorted", values(einsum("ba", {a})) == Values{0, 2, 1, 3}},
              {"trace", einsum("ii", {a}).item() == 3},
              {"three", einsum("i j, jk, ki ->", {a, a, a}).item() == 45},
              {"broadcast", values(einsum("...i,...i->...", {batch, a})) == values(sum(batch * a, {-1}))},
              {"integers", values(einsum("i,i", {whole_numbers({2, 3}), whole_numbers({4, 5})})) == Values{23}}});
  expect_errors({{"not one term for each", [&] { einsum("ij,jk", {a}); }},
                 {"does not fit an operand of [2, 2]", [&] { einsum("ijk...", {a}); }},
                 {"pairs the sizes 2 and 3",
                  [&] {
                    einsum("ij,jkl", {a, batch});
                  }},
                 {"only letters", [&] { einsum("i1", {a}); }},
                 {"or only there", [&] { einsum("ij->k", {a}); }}});
}

TEST(Split, GivesViewsAndJoinsTheirGradients) {
  const Tensor x = leaf({1, 2, 3, 4, 5});
  const std::vector<Tensor> parts = split(x, {1, 0, 3, 1});
  (sum(parts[2]) + 2 * sum(parts[0])).backward();
  expect_all({{"views", parts[2].shares_storage(x) && values(parts[2]) == Values{2, 3, 4}},
              {"gradient", values(x.grad()) == Values{2, 1, 1, 1, 0}},
              {"chunks", chunk(x, 4).size() == 3},
              {"flat roll", values(roll(numbered({2, 2}), {1})) == Values{3, 0, 1, 2}}});
  expect_errors({{"do not add up to the 5", [&] { split(x, {1, 3}); }}, {"size 0", [&] { split(x, 0); }}});
}

TEST(Pooling, CeilModeDividesByWhatLiesInThePaddedImage) {
  const Tensor x = vector_of({3, 6, 9, 12}).reshape({1, 1, 4});
  const auto [maxima, places] = max_pool_with_indices(x, {2});
  expect_all({{"padded", values(avg_pool(x, {3}, {2}, {1}, true)) == Values{3, 9, 6}},
              {"divisor", values(avg_pool(x, {3}, {3}, {0}, true, true, 2)) == Values{9, 6}},
              {"no window starts in the padding", max_pool(x, {2}, {5}, {1}, {1}, true).size(2) == 1},
              {"global", values(adaptive_max_pool(cat({x, -x}, 1), {1}).indices) == Values{3, 0}},
              {"unpooled", values(max_unpool(maxima, places, {2}, {}, {0}, {5})) == Values{0, 6, 0, 12, 0}}});
}

TEST(GridSample, TheIdentityGivesTheImageAndOutsideIsZero) {
  const Tensor image = numbered({1, 2, 4, 8}), identity = Tensor::from<float>({1, 0, 0, 0, 1, 0}, {1, 2, 3});
  const Tensor grid = affine_grid(identity, image.shape());
  expect_all({{"identity", values(grid_sample(image, grid)) == values(image)},
              {"outside", amax(abs(grid_sample(image + HUGE_VAL, grid + 1e20))).item() == 0}});
  expect_errors({{"does not go with the input",
                  [&] {
                    grid_sample(image, zeros({1, 4, 8, 3}));
                  }},
                 {"do not go with the size", [&] {
                    affine_grid(identity, {2, 1, 4, 4});
                  }}});
}

TEST(CrossEntropy, SmoothsLabelsAsItDoesTheirOneHotForm) {
  const Tensor logits = randn({4, 3}, DType::Float64), labels = whole_numbers({0, 2, 1, 2});
  const double soft = cross_entropy(logits, one_hot(labels, 3), {}, kIgnoreIndex, 0.3).item();
  const Tensor longer = cat({logits, ones({1, 3})}), with_ignored = cat({labels, whole_numbers({kIgnoreIndex})});
  EXPECT_NEAR(cross_entropy(longer, with_ignored, {}, kIgnoreIndex, 0.3).item(), soft, 1e-12);
  EXPECT_NEAR(losses().at("cross_entropy")({{"label_smoothing", 0.3}})({logits, labels}).item(), soft, 1e-12);
}

TEST(Activations, AreAccurateNearZeroAndRoundHalvesToEven) {
  const Tensor small = vector_of({1e-10, -1e-6, 1e-3});
  EXPECT_LT(distance(values(expm1(small) / small), {1, 1 - 5e-7, 1.0005002}), 3e-7);
  EXPECT_LT(distance(values(log1p(small) / small), {1, 1 + 5e-7, 0.9995003}), 3e-7);
  EXPECT_EQ(values(round(vector_of({0.5, 1.5, -2.5, 0.49999997, 8388609, HUGE_VAL}))),
            (Values{0, 2, -2, 0, 8388609, HUGE_VAL}));
}

}  // namespace
}  // namespace tapeline
