// Running a model over an image in pieces: tiles, frames, their blending, and how far a model looks.
#include <tapeline/ops.h>
#include <tapeline/random.h>

#include "tests/train/project.h"
#include "train/imaging/predict/inference.h"
#include "train/imaging/predict/tiling.h"

namespace tapeline {
namespace {

using testing::FloatNear;
using testing::Pointwise;

/// A box blur with zero padding, so that a tile's border is visibly wrong. It notes the largest input.
class Blur : public Model {
 public:
  Blur(int dims, int64_t width) : window_(Shape::filled(dims, width)), padding_({width / 2}) {}
  Tensor forward(const Tensor& x) override {
    for (const int64_t side : x.shape().from(2)) EXPECT_EQ(side % total_stride(), 0);
    last_input = x.shape();
    return avg_pool(x, window_, {1}, padding_);
  }
  int64_t total_stride() const override { return 4; }

  Shape last_input;

 private:
  Shape window_, padding_;
};

DataSpec regression_spec(int dims) {
  return {.task = ImageTaskKind::Regression, .dims = dims, .target = {.channels = 1}};
}

/// The model's own outputs for an image that takes no step.
std::vector<float> outputs_of(Model& model, const Image& image, const PredictOptions& options = {}) {
  const Example input{.image = image, .applied = AppliedSteps::unchanged(image.size)};
  return Inference(model, regression_spec(image.size.size()), options).run(input).values;
}

TEST(Tiling, CoversEachPixelWithSharesThatSumToOne) {
  for (const int64_t stride : {1, 4, 16}) {
    for (int64_t size = 1; size < 400; size += 13) {
      for (const int64_t side : {1, 30, 64, 150}) {
        const AxisTiles tiles(size, side, {stride, size % 3 * 5});
        std::vector<float> total(size);
        for (int64_t tile = 0; tile < tiles.count(); ++tile) {
          ASSERT_EQ(tiles.starts[tile] % stride, 0);
          ASSERT_GT(tiles.extent(tile), 0);
          for (int64_t i = 0; i < tiles.extent(tile); ++i) total[tiles.starts[tile] + i] += tiles.weights[tile][i];
        }
        ASSERT_THAT(total, testing::Each(FloatNear(1, 1e-6))) << size << " " << side << " " << stride;
      }
    }
  }
}

TEST(Tiling, PadsWhatFitsAndCutsTheRestEvenly) {
  const auto tile = [](const Shape& size, const Shape& strides, int64_t pixels) {
    TileRules rules;
    for (const int64_t stride : strides) rules.push_back({stride});
    return cheapest_tile(size, rules, [&](const Shape& own) { return own.product() <= pixels; });
  };
  EXPECT_EQ(tile({45, 59}, {8, 8}, 9999), (Shape{48, 64}));
  EXPECT_EQ(tile({5, 45, 59}, {1, 8, 4}, 99999), (Shape{5, 48, 60}));
  EXPECT_EQ(tile({1000, 1000}, {8, 8}, 600 * 600), (Shape{528, 528}));
  EXPECT_EQ(tile({200, 200, 200}, {8, 8, 8}, 3600000), (Shape{112, 112, 200}));
  EXPECT_EQ(tile({100, 100}, {8, 8}, 1100), (Shape{32, 32}));
  EXPECT_EQ(tile({100, 100}, {8, 8}, 0), (Shape{16, 16}));
  EXPECT_EQ(tile({30, 100, 100}, {1, 32, 6}, 0), (Shape{8, 64, 12}));
}

TEST(Tiling, TakesTheLeastWorkOfAllTilesThatHaveTheirOverlap) {
  for (int trial = 0; trial < 12; ++trial) {
    RandomStream random(0, "tiles", trial);
    const Shape size{8 * (6 + random.below(40)), 8 * (6 + random.below(40)), 8 * (6 + random.below(40))};
    const int64_t most = 48 * 48 * 48 + random.below(size.product() / 2);
    std::array<std::map<int64_t, int64_t>, 3> work;
    for (int axis = 0; axis < 3; ++axis) {
      for (int64_t side = 48; side <= size[axis]; side += 8)
        work[axis][side] = side * AxisTiles(size[axis], side, {8}).count();
    }
    int64_t least = INT64_MAX, asked = 0;
    for (const auto& [z, a] : work[0]) {
      for (const auto& [y, b] : work[1]) {
        for (const auto& [x, c] : work[2]) least = z * y * x <= most ? std::min(least, a * b * c) : least;
      }
    }
    const Shape tile = cheapest_tile(size, TileRules(3, {8}), [&](const Shape& own) {
      ++asked;
      return own.product() <= most;
    });
    EXPECT_LE(tile.product(), most);
    EXPECT_EQ(work[0].at(tile[0]) * work[1].at(tile[1]) * work[2].at(tile[2]), least) << to_string(size) << most;
    EXPECT_LE(asked, 10);
  }
}

TEST(Tiles, OverlapByWhatTheModelSees) {
  const Image image = make_ball({8, 900}, 0).first;
  for (const int64_t width : {3, 61}) {
    Blur blur(2, width);
    const ReceptiveField field = measure_receptive_field(
        [&](const Tensor& x) { return blur.forward(x.movedim(-1, 1)).movedim(1, -1); }, {4, 4}, 1, 1, {});
    EXPECT_THAT(field.reach, testing::AllOf(testing::Le(width / 2), testing::Ge(width / 2 - 2)));
    EXPECT_FALSE(field.is_global);
    const std::vector<float> whole = outputs_of(blur, image);
    EXPECT_THAT(outputs_of(blur, image, {.tile = {32}}), Pointwise(FloatNear(0.03F * std::ranges::max(whole)), whole));
    EXPECT_LT(blur.last_input.back(), 200);
  }
}

TEST(Tiles, OfAModelThatEnlargesAreThoseOfItsOutput) {
  struct Twice : Model {
    Tensor forward(const Tensor& x) override {
      const int64_t height = x.size(2), width = x.size(3);
      return x.reshape({1, 1, height, 1, width, 1})
          .expand({1, 1, height, 2, width, 2})
          .reshape({1, 1, 2 * height, 2 * width});
    }
  } model;
  Image image = make_ball({45, 51}, 0).first;
  set_grid(image, {Grid::Space::Local, {{{0, 0, 1}, {0, 3, 0}, {2, 0, 0}}}, {10, 20, 0}, "um"});
  enlarge(image, {1, 2, 2});
  EXPECT_EQ(grid_of(image).spacing(), (Grid::Vector{1, 1.5, 1}));
  EXPECT_EQ(grid_of(image).origin, (Grid::Vector{9.5, 19.25, 0}));
  const ModelOutput output = Inference(model, regression_spec(2).with_patch({8, 8}, {90, 102}, 2), {.tile = {30}})
                                 .run({.image = image, .applied = AppliedSteps::unchanged({90, 102})});
  EXPECT_THAT(output.values, Pointwise(FloatNear(1e-3), image.values));
}

TEST(Frames, RunInBatchesWithinTheLimitAndKeepTheirBits) {
  const auto model = models().at("unet")(
      {{"dims", 2}, {"in_channels", 1}, {"out_channels", 1}, {"channels", Shape{8, 8}}, {"norm", "instance"}});
  model->eval();
  Example stack{.image = make_ball({7, 21, 27}, 0).first, .applied = AppliedSteps::unchanged({7, 30, 20})};
  stack.applied.resampled = {7, 21, 27};
  const auto run = [&](int64_t frames_that_fit, int expected_passes) {
    int passes = 0;
    const ModelOutput output =
        Inference(*model, regression_spec(2), {}, frames_that_fit * 22 * 28).run(stack, [&](double) { ++passes; });
    EXPECT_EQ(passes, expected_passes);
    return output.values;
  };
  const std::vector<float> one_by_one = run(1, 7);
  EXPECT_EQ(run(3, 3), one_by_one);
  EXPECT_EQ(run(99, 1), one_by_one);
}

TEST(Tiles, GiveTheSameBitsOnAnyThreadCount) {
  const auto model = models().at("unet")(
      {{"dims", 2}, {"in_channels", 1}, {"out_channels", 3}, {"channels", Shape{4, 4}}, {"norm", "batch"}});
  model->eval();
  Example input{.image = make_ball({310, 290}, 0).first, .applied = AppliedSteps::unchanged({401, 333})};
  input.applied.resampled = {1, 310, 290};
  DataSpec spec = segmentation_spec(3);
  spec.in_channels = 1;
  const int before = thread_count();
  std::vector<ModelOutput> outputs;
  for (const int threads : {1, 5}) {
    set_thread_count(threads);
    int passes = 0;
    outputs.push_back(
        Inference(*model, spec, {.memory_mib = 5, .probabilities = true}).run(input, [&](double) { ++passes; }));
    EXPECT_GT(passes, 2);
  }
  set_thread_count(before);
  EXPECT_TRUE(outputs[0].values == outputs[1].values && outputs[0].labels == outputs[1].labels);
}

TEST(Tiles, ReportAnOutputThatIsNotFinite) {
  Blur blur(2, 1);
  Example input{.image = make_ball({200, 201}, 0).first, .applied = AppliedSteps::unchanged({200, 201})};
  Inference inference(blur, regression_spec(2), {.tile = {128}});
  EXPECT_TRUE(inference.run(input).finite);
  input.image.values.back() = INFINITY;
  EXPECT_FALSE(inference.run(input).finite);
}

TEST(Tiles, LeaveNoSeams) {
  for (const Shape& size : {Shape{101, 87}, Shape{37, 50, 43}}) {
    Blur blur(size.size(), 3);
    const Image image = make_ball(size, 0).first;
    const std::vector<float> whole = outputs_of(blur, image);
    const std::vector<float> tiled = outputs_of(blur, image, {.tile = {24}});
    EXPECT_EQ(blur.last_input.back(), 24);
    // Unblended, a tile's border would be off by a third of values near 100.
    EXPECT_THAT(tiled, Pointwise(FloatNear(0.05), whole));
  }
}

TEST(Tiles, FollowTheMemoryLimit) {
  Blur blur(2, 1);
  const Image image = make_ball({400, 500}, 0).first;
  EXPECT_EQ(outputs_of(blur, image), image.values);
  EXPECT_EQ(blur.last_input, (Shape{1, 1, 400, 500}));
  EXPECT_THAT(outputs_of(blur, image, {.memory_mib = 2}), Pointwise(FloatNear(1e-3), image.values));
  EXPECT_LT(blur.last_input.product(), image.pixels() / 4);
}

TEST(Blending, ResamplesAsAWholeImageWouldAndNoBitDependsOnItsColumns) {
  constexpr int64_t kChannels = 3;
  for (int trial = 0; trial < 25; ++trial) {
    RandomStream random(0, "blend", trial);
    Shape size, tile;
    Extents result{};
    for (int axis = 0; axis < 3; ++axis) {
      size.push_back(1 + random.below(30));
      tile.push_back(8 + random.below(12));
      result[axis] = random.below(3) == 0 ? size[axis] : 1 + random.below(40);
    }
    std::vector<float> whole(size.product() * kChannels), outputs;
    for (float& value : whole) value = static_cast<float>(random.uniform());
    const TileGrid grid = make_tile_grid(size, tile, TileRules(3, {2}));
    int64_t passes = 0;
    const auto copy_tile = [&](const TileIndex& index) {
      ++passes;
      outputs.assign(grid[0].side * grid[1].side * grid[2].side * kChannels, NAN);
      for (int64_t z = 0; z < grid[0].extent(index[0]); ++z) {
        for (int64_t y = 0; y < grid[1].extent(index[1]); ++y) {
          const int64_t row = (grid[0].starts[index[0]] + z) * size[1] + grid[1].starts[index[1]] + y;
          std::copy_n(&whole[(row * size[2] + grid[2].starts[index[2]]) * kChannels],
                      grid[2].extent(index[2]) * kChannels,
                      &outputs[(z * grid[1].side + y) * grid[2].side * kChannels]);
        }
      }
      return std::span<const float>(outputs);
    };
    const auto blended = [&](int64_t max_bytes) {
      std::vector<float> values(pixels_of(result) * kChannels, NAN);
      const Blender blender(grid, result, kChannels, max_bytes);
      passes = 0;
      blender.run(copy_tile, [&](int64_t first, std::span<const float> row) {
        std::ranges::copy(row, &values[first * kChannels]);
      });
      EXPECT_EQ(passes, blender.passes());
      return values;
    };
    const std::vector<float> at_once = blended(INT64_MAX);
    ASSERT_TRUE(blended(0) == at_once) << trial;
    resample(whole, as_volume(size), result);
    ASSERT_TRUE(std::ranges::equal(at_once, whole, [](float a, float b) { return std::abs(a - b) < 1e-5; })) << trial;
  }
}

TEST(Blending, HoldsNoMoreThanItMayHoweverLargeTheImage) {
  const TileGrid grid = make_tile_grid({300, 512, 512}, {64, 64, 64}, TileRules(3, {2}));
  EXPECT_GT(Blender(grid, {300, 512, 512}, 100, INT64_MAX).bytes(), int64_t{6} << 30);
  const Blender bounded(grid, {300, 512, 512}, 100, 512 << 20);
  EXPECT_LE(bounded.bytes(), 512 << 20);
  EXPECT_LT(bounded.passes(), 2 * grid[0].count() * grid[1].count() * grid[2].count());
}

TEST(Tiles, DoNotMoveWithFusionAndTheirPlansKeepToTheLimit) {
  for (const char* norm : {"batch", "instance"}) {
    const auto model = models().at("unet")({{"dims", 2}, {"in_channels", 1}, {"out_channels", 1}, {"norm", norm}});
    model->eval();
    const AppliedSteps applied = AppliedSteps::unchanged({900, 700});
    for (const int64_t mib : {16, 40, 100}) {
      std::vector<int64_t> work;
      for (const bool fused : {true, false}) {
        const EngineSettings settings({.enabled = fused}, true);
        const Inference::Memory memory = Inference(*model, regression_spec(2), {.memory_mib = mib}).memory(applied);
        EXPECT_THAT(4 * applied.size.product() + memory.answer + memory.work + memory.arena,
                    testing::AllOf(testing::Le(mib << 20), testing::Gt(mib << 18)))
            << norm << fused;
        work.push_back(memory.work);
      }
      EXPECT_EQ(work[0], work[1]);
    }
  }
}

TEST(Tiles, DoNotMoveForProbabilities) {
  struct TwoClasses : Blur {
    using Blur::Blur;
    Tensor forward(const Tensor& x) override { return cat({Blur::forward(x), x}, 1); }
  } model(2, 3);
  const Example input{.image = make_ball({400, 500}, 0).first, .applied = AppliedSteps::unchanged({400, 500})};
  Inference(model, segmentation_spec(2), {.memory_mib = 4}).run(input);
  const Shape tile = model.last_input;
  EXPECT_LT(tile.product(), 400 * 500);
  Inference(model, segmentation_spec(2), {.memory_mib = 4, .probabilities = true}).run(input);
  EXPECT_EQ(model.last_input, tile);
}

/// Only a norm, so that the extent of its input decides every output.
class OnlyNorm : public Model {
 public:
  Tensor forward(const Tensor& x) override {
    last_input = x.shape().from(2);
    return instance_norm(x);
  }

  Shape last_input;
};

TEST(Tiles, ShowANormTheExtentThatItSawInTraining) {
  const auto extent = [](const Shape& cases, const Shape& size, const PredictOptions& options) {
    OnlyNorm model;
    Inference(model, regression_spec(2).with_patch({32, 32}, cases), options)
        .run({.image = make_ball(size, 0).first, .applied = AppliedSteps::unchanged(size)});
    return model.last_input;
  };
  EXPECT_EQ(extent({200, 200}, {100, 90}, {}), (Shape{32, 32}));
  EXPECT_EQ(extent({200, 200}, {100, 20}, {.tile = {64}}), (Shape{32, 32}));
  EXPECT_EQ(extent({12, 12}, {12, 12}, {}), (Shape{32, 32}));
  EXPECT_EQ(extent({36, 30}, {400, 390}, {.memory_mib = 1}), (Shape{400, 390}));
  EXPECT_EQ(extent({36, 30}, {100, 90}, {.tile = {32}}), (Shape{100, 90}));

  Blur blur(2, 3);
  EXPECT_FALSE(Inference(blur, regression_spec(2).with_patch({32, 32}, {200, 200}), {}).needs_patches());
}

}  // namespace
}  // namespace tapeline
