#include <tapeline/ops.h>
#include <tapeline/predictor.h>

#include "tests/train/project.h"
#include "train/inference/inference.h"
#include "train/inference/tiling.h"

namespace tapeline {
namespace {

using testing::FloatNear;
using testing::Pointwise;

using Predicting = Project;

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

DataSpec regression_spec(int dims) { return {.task = Task::Regression, .dims = dims, .target = {.channels = 1}}; }

DataSpec segmentation_spec(int64_t classes) {
  DataSpec spec;
  for (int64_t value = 0; value < classes; ++value) spec.classes.classes.push_back({value});
  return spec;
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
  const auto fits = [](const Shape& tile) { return tile.product() <= 600 * 600; };
  EXPECT_EQ(largest_tile({45, 59}, 8, fits), (Shape{48, 64}));
  EXPECT_EQ(largest_tile({1000, 1000}, 8, fits), (Shape{552, 552}));
  EXPECT_EQ(largest_tile({100, 100}, 8, [](const Shape&) { return false; }), (Shape{16, 16}));
}

TEST(Tiles, LeaveNoSeams) {
  for (const Shape& size : {Shape{101, 87}, Shape{37, 50, 43}}) {
    Blur blur(size.size(), 3);
    const Image image = make_ball(size, 0).first;
    const std::vector<float> whole = Inference(blur, regression_spec(size.size()), {}).run(image).values;
    const std::vector<float> tiled = Inference(blur, regression_spec(size.size()), {.tile = {24}}).run(image).values;
    EXPECT_EQ(blur.last_input.back(), 24);
    // Unblended, a tile's border would be off by a third of values near 100.
    EXPECT_THAT(tiled, Pointwise(FloatNear(0.05), whole));
  }
}

TEST(Tiles, FollowTheMemoryLimit) {
  Blur blur(2, 1);
  const Image image = make_ball({400, 500}, 0).first;
  EXPECT_EQ(Inference(blur, regression_spec(2), {}).run(image).values, image.values);
  EXPECT_EQ(blur.last_input, (Shape{1, 1, 400, 500}));
  EXPECT_THAT(Inference(blur, regression_spec(2), {.memory_mib = 2}).run(image).values,
              Pointwise(FloatNear(1e-3), image.values));
  EXPECT_LT(blur.last_input.product(), image.pixels() / 4);
}

TEST(Scores, CountFalsePositivesAndLeaveOutBothEmpty) {
  const DataSpec spec = segmentation_spec(3);
  const TaskDefinition& task = task_definition(spec.task);
  const auto score = [&](std::vector<int16_t> truth, std::vector<int16_t> predicted) {
    return task.score({.labels = std::move(predicted)}, spec, {.labels = std::move(truth)});
  };
  const std::vector images = {score({1, 1, 1, 0, kIgnoredLabel}, {1, 0, 0, 0, 2}), score({0, 0}, {1, 0}),
                              score({0, 0}, {0, 0})};
  const Evaluation evaluation{task.summarize(images, spec), images};
  EXPECT_EQ(evaluation.images[0].score, 0.5);
  EXPECT_EQ(evaluation.images[1].score, 0);
  EXPECT_EQ(evaluation.images[2].score, std::nullopt);
  EXPECT_EQ(evaluation.classes[1].dice, 0.25);
  EXPECT_EQ(evaluation.classes[1].iou, 1.0 / 6);
  EXPECT_EQ(evaluation.classes[1].pooled_dice, 0.4);
  EXPECT_EQ(evaluation.classes[1].both_empty, 1);
  EXPECT_EQ(evaluation.classes[2].dice, std::nullopt);
  EXPECT_EQ(evaluation.score, 0.25);
  EXPECT_EQ(task.summarize({score({0}, {0})}, spec).score, 1);
}

TEST(Scores, PsnrIsOfWhatTheFileWouldHold) {
  const DataSpec spec{.task = Task::Regression, .target = {.channels = 1, .type = SampleType::UInt8, .peak = 255}};
  const Example example{.image = {{1, 2}}, .targets = {0, 100}, .target_scaling = {{55}, {2}}};
  // 55 and 255, against 65 and a clamped 255.
  EXPECT_NEAR(task_definition(spec.task).score({.values = {5.1, 900}}, spec, example).score.value(), 31.141, 1e-3);
  EXPECT_NEAR(task_definition(spec.task).score({.values = {0, 100}}, spec, example).score.value(), 100, 1e-9);
}

TEST_F(Predicting, NeedsOnlyTheModelFile) {
  fs::rename(run("run").folder / "model.safetensors", root / "model.safetensors");
  for (const char* gone : {"run", "masks"}) fs::remove_all(root / gone);
  const auto written = Predictor(root / "model.safetensors").predict_files({root / "images"}, root / "out");
  ASSERT_EQ(written.size(), 8);
  EXPECT_EQ(written[7], root / "out/7.png");
  EXPECT_THAT(read_image(written[7]).values, testing::Each(testing::AnyOf(0, 255)));
}

TEST_F(Predicting, EachFileGetsItsOwnResultInOrder) {
  Predictor predictor(run("run").folder);
  std::vector<Shape> sizes;
  sizes.reserve(20);
  for (int64_t index = 0; index < 20; ++index) sizes.push_back({40 - index, 24 + index});
  write_data(sizes);
  const std::vector<fs::path> inputs = list_images(root / "images");
  const std::vector<fs::path> written = predictor.predict_files(inputs, root / "out");
  ASSERT_EQ(written.size(), sizes.size());
  for (size_t index = 0; index < inputs.size(); ++index) {
    EXPECT_EQ(written[index].filename(), inputs[index].filename());
    EXPECT_EQ(read_image(written[index]).values, predictor.predict(inputs[index]).result.values);
  }
}

TEST_F(Predicting, AveragedFlipsMakeProbabilitiesSymmetric) {
  const fs::path folder = run("run").folder;
  Image image = make_ball({24, 28}, 0).first, turned = image;
  std::reverse(turned.values.begin(), turned.values.end());
  const auto asymmetry = [&](bool average_flips) {
    Predictor predictor(folder, {.average_flips = average_flips, .probabilities = true});
    const std::vector<float> a = predictor.predict(image).probabilities.values,
                             b = predictor.predict(turned).probabilities.values;
    float largest = 0;
    // Reversed, the two classes swap, and their probabilities sum to 1.
    for (size_t i = 0; i < a.size(); ++i) largest = std::max(largest, std::abs(a[i] + b[b.size() - 1 - i] - 1));
    return largest;
  };
  EXPECT_GT(asymmetry(false), 1e-3);
  EXPECT_LT(asymmetry(true), 1e-5);
}

TEST_F(Predicting, NeverOverwritesInputs) {
  Predictor predictor(run("run").folder);
  const std::string before = read_file(root / "images/0.png");
  fs::create_directory_symlink(root / "images", root / "link");
  for (const char* out : {"images", "link", "new/../images"}) {
    EXPECT_THAT([&] { predictor.predict_files({root / "images/0.png"}, root / out); }, Refuses("overwrite"));
  }
  EXPECT_EQ(read_file(root / "images/0.png"), before);
  EXPECT_THAT(
      [&] {
        predictor.predict_files({root / "images", root / "masks"}, root / "out");
      },
      Refuses("same result file"));
  EXPECT_FALSE(fs::exists(root / "out"));
}

TEST_F(Predicting, RefusesWhatIsNoModelOrNoInput) {
  const fs::path folder = run("run").folder;
  EXPECT_THAT([&] { Predictor(folder / "checkpoint.safetensors"); }, Refuses("not a model file"));
  EXPECT_THAT([&] { Predictor(root / "images"); }, Refuses("model.safetensors"));
  EXPECT_THAT([&] { Predictor(folder, {.tile = {8, 8, 8}}); }, Refuses("tile"));
  EXPECT_THAT([&] { Predictor(folder).predict(make_ball({4, 4, 4}, 0).first); }, Refuses("2-D"));
}

}  // namespace
}  // namespace tapeline
