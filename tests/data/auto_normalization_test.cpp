// What `normalize: auto` chooses, and what a model then sees.
#include <tapeline/random.h>

#include "tests/data/project.h"
#include "train/imaging/data/fit_steps.h"

namespace tapeline {
namespace {

using testing::Each;
using testing::FloatNear;
using testing::IsEmpty;
using testing::Not;

class AutoNormalization : public ProjectTest {
 protected:
  /// Noise around 80, and in the first `rows` of 16 around 140, which the mask marks.
  static std::pair<Image, Image> scene(int seed, int rows, float gain = 1, float offset = 0) {
    Image image{{16, 16}, 1, {}, SampleType::Float32}, mask{{16, 16}};
    RandomStream random(seed, "scene");
    for (int pixel = 0; pixel < 256; ++pixel) {
      mask.values.push_back(pixel < 16 * rows ? 1 : 0);
      image.values.push_back(offset + gain * (80 + 60 * mask.values.back() + 4 * static_cast<float>(random.normal())));
    }
    return {image, mask};
  }

  void add_scenes(const std::vector<float>& gains, const std::vector<int>& rows = {3, 4, 5}, float offset = 0) {
    for (int i = 0; i < std::ssize(gains); ++i) {
      const auto [image, mask] = scene(i, rows[i % rows.size()], gains[i], offset);
      add(fmt::format("{}.tif", i), image, mask);
    }
  }

  static std::vector<float> seen(const Steps& steps, Image image) {
    steps.apply(image);
    return image.values;
  }
};

TEST_F(AutoNormalization, ChipsOfOneClassKeepTheirClass) {
  add_scenes({1, 1, 1, 1}, {0, 16, 4, 9});
  const Steps steps = open().spec().steps;
  const std::vector<float> mixed = seen(steps, scene(9, 8).first);
  EXPECT_THAT(seen(steps, scene(9, 16).first), Each(FloatNear(mixed.front(), 0.7)));
  EXPECT_THAT(seen(steps, scene(9, 0).first), Each(FloatNear(mixed.back(), 0.7)));
  for (const int rows : {0, 16}) EXPECT_THAT(steps.differences(scene(9, rows).first), IsEmpty());
  for (const float gain : {0.004F, 0.5F, 16.0F})
    EXPECT_THAT(steps.differences(scene(9, 4, gain).first), Not(IsEmpty()));
}

TEST_F(AutoNormalization, MakesUpForGainAndLeavesAnEmptyFieldFlat) {
  add_scenes({1, 2, 3, 1.5, 4, 2.5});
  const Steps steps = open().spec().steps;
  const std::vector<float> usual = seen(steps, scene(9, 4, 3).first);
  EXPECT_THAT(seen(steps, scene(9, 4, 50).first), testing::Pointwise(FloatNear(1e-3), usual));
  EXPECT_THAT(steps.differences(scene(9, 4, 50).first), IsEmpty());
  EXPECT_GT(usual.front() - usual.back(), 1.8);
  EXPECT_THAT(seen(steps, scene(9, 0, 3).first), Each(FloatNear(usual.back(), 0.9)));
  EXPECT_THAT(steps.differences(scene(9, 4, 0.004).first), Not(IsEmpty()));
}

TEST_F(AutoNormalization, ABlackBorderChangesNothingInsideIt) {
  for (const std::vector<float>& gains : {std::vector<float>{1, 1, 1}, {1, 3, 9}}) {
    add_scenes(gains);
    const Steps steps = open().spec().steps;
    const Image image = scene(9, 4).first;
    Image framed = image;
    framed.size[0] += 16;
    framed.values.resize(512);
    std::vector<float> expected = seen(steps, image);
    expected.resize(512);
    EXPECT_EQ(seen(steps, framed), expected);
    EXPECT_THAT(steps.differences(framed), IsEmpty());
  }
}

TEST_F(AutoNormalization, ClearObjectsAreFoundWithLessLightOrWithTheirBackgroundSubtracted) {
  const auto clear = [](int seed, float contrast, float level) {
    auto [image, mask] = scene(seed, 0, 0.25, level - 20);
    for (const int pixel : {34, 35, 44, 45, 50, 51, 60, 61, 130, 131, 140, 141, 146, 147, 156, 157}) {
      image.values[pixel] += contrast;
      mask.values[pixel] = 1;
    }
    for (float& value : image.values) value = std::max(value, 0.0F);
    return std::pair(image, mask);
  };
  for (int i = 0; i < 4; ++i) add(fmt::format("{}.tif", i), clear(i, 60, 100).first, clear(i, 60, 100).second);
  const Steps steps = open().spec().steps;
  const std::vector<float> usual = seen(steps, clear(9, 60, 100).first);
  EXPECT_NEAR(seen(steps, clear(9, 30, 100).first)[34], usual[34], 0.3);
  EXPECT_NEAR(seen(steps, clear(9, 60, -5).first)[34], usual[34], 0.3);
  EXPECT_THAT(seen(steps, clear(9, 0, 100).first), Each(testing::Lt(usual[34] / 3)));
}

TEST_F(AutoNormalization, ABlackBackgroundIsNoBorder) {
  for (int i = 0; i < 3; ++i) add(fmt::format("{}.png", i), scene(i, 3 + i).second, scene(i, 3 + i).second);
  EXPECT_FALSE(open().spec().steps.normalizer.skips_border());
}

TEST_F(AutoNormalization, HounsfieldUnitsAreClipped) {
  add_scenes({18, 18, 18}, {3, 4, 5}, -2440);
  const Steps steps = open().spec().steps;
  EXPECT_TRUE(steps.normalizer.channels[0].clip.has_value());
  EXPECT_THAT(steps.differences(scene(9, 4, 18, -1100).first), Not(IsEmpty()));
}

TEST_F(AutoNormalization, ARestorationToAnotherBrightnessSeesItsInputsBrightness) {
  const auto is_scaled_alone = [&](const std::function<float(float)>& target_gain) {
    for (const int i : {1, 3, 10, 30})
      add(fmt::format("{}.tif", i), scene(i, 4, static_cast<float>(i)).first,
          scene(0, 4, target_gain(static_cast<float>(i))).first);
    return is_per_image(open({"data.task=regression"}).spec().steps.normalizer.channels[0].method);
  };
  EXPECT_FALSE(is_scaled_alone([](float gain) { return 10 * gain; }));
  EXPECT_TRUE(is_scaled_alone([](float gain) { return gain; }));
  EXPECT_TRUE(is_scaled_alone([](float) { return 1; }));
}

TEST_F(AutoNormalization, TheResolvedConfigGivesTheSameSteps) {
  for (const std::vector<float>& gains : {std::vector<float>{1, 1, 1}, {1, 3, 9}}) {
    add_scenes(gains);
    Config settings = config({"model.in_channels=3", "data.normalize=[auto, dataset, auto]"});
    const Dataset first = load(settings);
    resolve_steps(first.spec(), false, settings.data);
    EXPECT_THAT(flatten(settings).at("data.normalize"), Not(testing::HasSubstr("auto")));
    EXPECT_EQ(load(parse_config(to_yaml(settings), root / "resolved.yaml")).spec(), first.spec());
  }
}

}  // namespace
}  // namespace tapeline
