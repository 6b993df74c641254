// Running a model over an image in pieces: tiles, frames, their blending, and the mosaic that gives them statistics.
#include <tapeline/ops.h>
#include <tapeline/random.h>

#include <numeric>

#include "tests/train/project.h"
#include "train/imaging/predict/inference.h"
#include "train/imaging/predict/mosaic.h"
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
  const Example input{.image = image, .route = Route::unchanged(image.size)};
  return Inference(model, regression_spec(image.size.size()), options).run(input).values;
}

TEST(Tiling, CoversEachPixelWithSharesThatSumToOne) {
  for (const int64_t stride : {1, 4, 16}) {
    for (int64_t size = 1; size < 400; size += 13) {
      for (const int64_t side : {1, 30, 64, 150}) {
        const AxisTiles tiles(size, side, stride);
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
    return cheapest_tile(size, strides, TileOverlap::Narrow, [&](const Shape& own) { return own.product() <= pixels; });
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
        work[axis][side] = side * AxisTiles(size[axis], side, 8, TileOverlap::Narrow).count();
    }
    int64_t least = INT64_MAX, asked = 0;
    for (const auto& [z, a] : work[0]) {
      for (const auto& [y, b] : work[1]) {
        for (const auto& [x, c] : work[2]) least = z * y * x <= most ? std::min(least, a * b * c) : least;
      }
    }
    const Shape tile = cheapest_tile(size, {8, 8, 8}, TileOverlap::Narrow, [&](const Shape& own) {
      ++asked;
      return own.product() <= most;
    });
    EXPECT_LE(tile.product(), most);
    EXPECT_EQ(work[0].at(tile[0]) * work[1].at(tile[1]) * work[2].at(tile[2]), least) << to_string(size) << most;
    EXPECT_LE(asked, 10);
  }
}

TEST(Tiles, OverlapAsTheyAlwaysDidIfGivenOrForAReleasedModel) {
  EXPECT_THAT(AxisTiles(1000, 256, 8).starts, testing::ElementsAre(0, 184, 368, 552, 744));
  const Example input{.image = make_ball({64, 960}, 0).first, .route = Route::unchanged({64, 960})};
  const auto tiles = [&](int format, const Shape& tile) {
    Blur blur(2, 1);
    DataSpec spec = regression_spec(2);
    spec.format = format;
    int count = 0;
    Inference(blur, spec, {.tile = tile}, 64 * 264).run(input, [&](double) { ++count; });
    return count;
  };
  EXPECT_EQ(tiles(2, {}), 4);
  EXPECT_EQ(tiles(2, {64, 264}), 5);
  EXPECT_EQ(tiles(1, {}), 5);
}

TEST(Frames, RunInBatchesWithinTheLimitAndKeepTheirBits) {
  const auto model = models().at("unet")(
      {{"dims", 2}, {"in_channels", 1}, {"out_channels", 1}, {"channels", Shape{8, 8}}, {"norm", "instance"}});
  model->eval();
  Example stack{.image = make_ball({7, 21, 27}, 0).first, .route = Route::unchanged({7, 30, 20})};
  stack.route.resampled = {7, 21, 27};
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
      {{"dims", 2}, {"in_channels", 1}, {"out_channels", 3}, {"channels", Shape{4, 4}}, {"norm", "group"}});
  model->eval();
  Example input{.image = make_ball({310, 290}, 0).first, .route = Route::unchanged({401, 333})};
  input.route.resampled = {1, 310, 290};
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
  Example input{.image = make_ball({200, 201}, 0).first, .route = Route::unchanged({200, 201})};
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
    const TileGrid grid = make_tile_grid(size, tile, Shape::filled(size.size(), 2));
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
  const TileGrid grid = make_tile_grid({300, 512, 512}, {64, 64, 64}, {2, 2, 2});
  EXPECT_GT(Blender(grid, {300, 512, 512}, 100, INT64_MAX).bytes(), int64_t{6} << 30);
  const Blender bounded(grid, {300, 512, 512}, 100, 512 << 20);
  EXPECT_LE(bounded.bytes(), 512 << 20);
  EXPECT_LT(bounded.passes(), 2 * grid[0].count() * grid[1].count() * grid[2].count());
}

TEST(Tiles, DoNotMoveWithFusionAndTheirPlansKeepToTheLimit) {
  for (const char* norm : {"batch", "instance"}) {
    const auto model = models().at("unet")({{"dims", 2}, {"in_channels", 1}, {"out_channels", 1}, {"norm", norm}});
    model->eval();
    const Route route = Route::unchanged({900, 700});
    for (const int64_t mib : {16, 40, 100}) {
      std::vector<int64_t> work;
      for (const bool fused : {true, false}) {
        const EngineSettings settings({.enabled = fused}, true);
        const Inference::Memory memory = Inference(*model, regression_spec(2), {.memory_mib = mib}).memory(route);
        EXPECT_THAT(4 * route.size.product() + memory.answer + memory.work + memory.arena,
                    testing::AllOf(testing::Le(mib << 20), testing::Gt(mib << 18)))
            << norm << fused;
        work.push_back(memory.work);
      }
      EXPECT_EQ(work[0], work[1]);
    }
  }
}

/// Only a norm, so that any difference between tiles is in their statistics.
class OnlyNorm : public Model {
 public:
  Tensor forward(const Tensor& x) override { return group_norm(instance_norm(x) * 2 + 1, 1); }
};

TEST(Tiles, ShareTheStatisticsOfTheirImage) {
  OnlyNorm model;
  // The second is larger than a mosaic.
  for (const auto& [side, tolerance] : {std::pair(200, 1e-4), std::pair(1024, 0.1)}) {
    Image image{{side, side}, 1, std::vector<float>(side * side)};
    RandomStream random(0, "noise");
    for (int i = 0; i < side * side; ++i)
      image.values[i] = static_cast<float>(random.uniform() + (i < side * side / 4 ? 5 : 0));
    const std::vector<float> whole = outputs_of(model, image), tiled = outputs_of(model, image, {.tile = {side / 4}});
    float largest = 0;
    for (size_t i = 0; i < whole.size(); ++i) largest = std::max(largest, std::abs(whole[i] - tiled[i]));
    EXPECT_LT(largest, tolerance);
  }
}

TEST(Mosaic, IsFilledWithTheImagesShareOfBrightPieces) {
  const std::vector<std::pair<Shape, Shape>> cases = {
      {{1000, 701}, {132, 140}}, {{1000, 40}, {300, 40}}, {{400, 75, 90}, {100, 60, 52}}};
  for (const auto& [size, limit] : cases) {
    std::vector<float> values(size.product(), 1);
    std::fill_n(values.begin(), values.size() / 3, 2);
    const Shape sides = mosaic_size(size, limit, Shape::filled(size.size(), 4));
    for (const int64_t side : sides) EXPECT_EQ(side % 4, 0);
    const std::vector<float> mosaic = make_mosaic(values, size, sides, Shape::filled(size.size(), 4));
    EXPECT_EQ(std::ranges::count(mosaic, 0), 0);
    EXPECT_NEAR(static_cast<double>(std::ranges::count(mosaic, 2)) / static_cast<double>(mosaic.size()), 1.0 / 3, 0.07);
  }
}

TEST(Mosaic, HasTheEnergyOfRareBrightSpots) {
  std::vector<float> values(2048 * 2048, 1);
  for (int64_t spot = 0; spot < 6; ++spot) {
    const int64_t first = (spot * 131 % 32 * 2048 + spot * 77 % 32) * 64;
    for (int64_t row = 0; row < 64; ++row) std::fill_n(&values[first + row * 2048], 64, 4 + spot);
  }
  const auto energy = [](const std::vector<float>& own) {
    return std::inner_product(own.begin(), own.end(), own.begin(), 0.0) / static_cast<double>(own.size());
  };
  // The piece in the middle of the brightest sixteen would give 1, where the image has 1.26.
  EXPECT_NEAR(energy(make_mosaic(values, {2048, 2048}, {512, 512}, {8, 8})), energy(values), 0.05);
}

TEST(Mosaic, TakesASixteenthOfALargeImageAndKeepsToTheMemory) {
  const auto always = [](const Shape&) { return true; };
  EXPECT_EQ(choose_mosaic({200, 200, 200}, {8, 8, 8}, 3600000, always), (Shape{96, 96, 96}));
  EXPECT_EQ(choose_mosaic({4096, 4096}, {8, 8}, 3600000, always), (Shape{1024, 1024}));
  EXPECT_EQ(choose_mosaic({4096, 4096}, {8, 8}, 64 * 64, always), (Shape{512, 512}));
  // Three pieces of 24 voxels, and not five of 16, whose seams would be most of what a model sees.
  const auto nearly = [](const Shape& size) { return size.product() < 48 * 48 * 48; };
  EXPECT_EQ(choose_mosaic({48, 48, 48}, {2, 2, 2}, 64, nearly).product(), 48 * 48 * 32);
  EXPECT_EQ(mosaic_size({200, 200, 200}, {88, 88, 88}, {8, 8, 8}), (Shape{72, 72, 72}));
  const auto small = [](const Shape& size) { return size.product() <= 300 * 300; };
  EXPECT_THAT(choose_mosaic({4096, 4096}, {8, 8}, 64 * 64, small).product(),
              testing::AllOf(testing::Le(300 * 300), testing::Ge(200 * 200)));
}

}  // namespace
}  // namespace tapeline
