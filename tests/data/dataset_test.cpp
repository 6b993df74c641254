#include <cmath>

#include "tests/data/project.h"
#include "train/imaging/data/sample_data.h"

namespace tapeline {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::FloatNear;
using testing::HasSubstr;
using testing::Pointwise;

const std::vector<std::string> kRampAsMask = {"data.threshold=1", "data.classes=[0, 255]"};

class Data : public ProjectTest {
 protected:
  std::vector<int16_t> labels(const Overrides& overrides = {}, int64_t index = 0) const {
    return open(overrides).example(Split::Train, index)->labels;
  }

  /// Labels, through a model file's text, to a file and back.
  Image written(const std::vector<int16_t>& labels, const Overrides& overrides = {}) const {
    const Dataset dataset = open(overrides);
    const DataSpec spec = DataSpec::from_text(dataset.spec().to_text());
    EXPECT_EQ(spec, dataset.spec());
    write_image(at("out.png"), spec.classes.encode(labels, {1, std::ssize(labels)}, {}));
    Image mask = read_image(at("out.png"), {2, true});
    EXPECT_EQ(spec.classes.decode(mask), labels);
    return mask;
  }

  static Image with_palette(std::vector<float> indices, std::vector<Color> palette) {
    Image mask = row_of(std::move(indices));
    mask.palette = std::move(palette);
    return mask;
  }
};

TEST_F(Data, PairsByWholeStemNot1With10) {
  for (const int stem : {10, 2, 1}) add_mask(std::to_string(stem) + ".png", row_of({0, static_cast<float>(stem)}));
  EXPECT_THAT((std::array{labels({}, 0)[1], labels({}, 1)[1], labels({}, 2)[1]}), ElementsAre(1, 3, 2));
  std::filesystem::remove(at("masks/1.png"));
  EXPECT_THAT(opening(), Refuses("images/1.png: has no target"));
}

TEST_F(Data, SharedAffixesAreFoundAndDoNotChangeTheDigest) {
  for (const char* name : {"1.png", "10.png"}) add_mask(name, ramp({1, std::ssize(std::string(name))}));
  const std::string digest = open().summary().digest;
  for (const std::string stem : {"1", "10"}) {
    write_image(at("i/" + stem + "_0000.tif"), read_image(at("images/" + stem + ".png")));
    std::filesystem::copy(at("masks/" + stem + ".png"), at("m/seg-" + stem + ".mask.PNG"));
  }
  const Dataset moved = open({"data.train.images=" + at("i").string(), "data.train.targets=" + at("m").string()});
  EXPECT_EQ(moved.summary().digest, digest);
  EXPECT_THAT(moved.summary().notes, Contains(HasSubstr("*_0000 are paired with targets named seg-*.mask")));
  add_mask("1.png", row_of({0, 1, 2, 3, 3}));
  EXPECT_NE(open().summary().digest, digest);
}

TEST_F(Data, EveryProblemIsListedAtOnce) {
  for (const char* name : {"good.png", "twice.png", "twice.tif", "cut.png"}) add_mask(name, row_of({0, 1}));
  add("sizes.png", ramp({3, 2}), ramp({2, 2}));
  add("wide.tif", ramp({1, 2}, 5), row_of({0, 1}));
  add_mask("soft.tif", row_of({0, 0.5}, 1, SampleType::Float32));
  put("images/cut.png", "\x89PNG\r\n\x1a\n");
  put("masks/cut.png", "");
  put("masks/orphan.png", "");
  EXPECT_THAT(opening({"data.val={images: nowhere, targets: nothing}"}),
              Refuses("twice.tif: has the same stem", "images/cut.png", "masks/cut.png", "orphan.png: has no image",
                      "[2, 2]", "[3, 2]", "wide.tif: has 5 channels", "soft.tif: holds 0.5", "nowhere"));
}

TEST_F(Data, Masks0And255AreTwoClassesAndResultsCarryThem) {
  add_mask("a.png", row_of({0, 255, 0}));
  EXPECT_THAT(labels(), ElementsAre(0, 1, 0));
  EXPECT_THAT(labels({"model.out_channels=2"}), ElementsAre(0, 1, 0));
  EXPECT_THAT(open().summary().class_pixels, ElementsAre(2, 1));
  EXPECT_THAT(open().summary().notes, Contains(HasSubstr("0, 255 become the classes 0 to 1")));
  EXPECT_THAT(written({1, 0}).values, ElementsAre(255, 0));
  EXPECT_THAT(opening({"model.out_channels=3"}), Refuses("model.out_channels is 3", "2 classes"));
  EXPECT_THAT(opening({"loss.cross_entropy.class_weights=[1, 2, 3]"}), Refuses("3 weights"));
}

TEST_F(Data, PaletteMasksGiveIndicesNotGrey) {
  const std::vector<Color> palette = {{200, 200, 200}, {128, 0, 0}, {0, 9, 0}};
  add_mask("a.png", with_palette({0, 1, 2}, palette));
  EXPECT_THAT(labels(), ElementsAre(0, 1, 2));
  EXPECT_EQ(written({2, 1}).palette, palette);
  add_mask("b.png", with_palette({0, 1, 2}, {palette[0], palette[2], palette[1]}));
  EXPECT_THAT(opening(), Refuses("palette of b.png", "data.classes=[[0, 9, 0], [128, 0, 0], [200, 200, 200]]"));
  EXPECT_THAT(labels({"data.classes=[[200, 200, 200], [128, 0, 0], [0, 9, 0]]"}, 1), ElementsAre(0, 2, 1));
}

TEST_F(Data, ColoursMapToClassesAndBack) {
  add_mask("a.png", row_of({255, 0, 0, 0, 0, 0, 0, 255, 0, 9, 9, 9}, 3));
  EXPECT_THAT(labels(), ElementsAre(3, 0, 1, 2));
  EXPECT_THAT(written({3, 2}).values, ElementsAre(255, 0, 0, 9, 9, 9));
  const Overrides named = {"data.classes={sky: [0, 255, 0], road: [255, 0, 0], car: 9}", "data.ignore=[0, 0, 0]"};
  EXPECT_THAT(labels(named), ElementsAre(1, kIgnoredLabel, 0, 2));
  EXPECT_EQ(open(named).spec().classes.name(1), "road");
  EXPECT_THAT(opening({named[0]}), Refuses("a.png: holds 0"));
}

TEST_F(Data, FloatLabelsAreRoundedNotCut) {
  add_mask("a.tif", row_of({0, 2.9999F, 1.0002F}, 1, SampleType::Float32));
  EXPECT_THAT(labels({"model.out_channels=5"}), ElementsAre(0, 3, 1));
  EXPECT_THAT(open({"model.out_channels=5"}).summary().warnings, Contains(HasSubstr("class 2, class 4")));
}

TEST_F(Data, DoubtfulGuessesAreRefusedWithAdvice) {
  add_mask("a.png", row_of({0, 0}));
  EXPECT_THAT(opening(), Refuses("masks", "only the value 0"));
  add_mask("a.png", row_of({0, 1}));
  add_mask("b.png", row_of({0, 255}));
  EXPECT_THAT(opening(), Refuses("a.png", "b.png", "data.threshold=1"));
  EXPECT_THAT(labels({"data.threshold=1"}, 1), ElementsAre(0, 1));
  EXPECT_THAT(written({0, 1}, {"data.threshold=1"}).values, ElementsAre(0, 255));
  EXPECT_THAT(opening({"data.threshold=256"}), Refuses("one side"));
}

TEST_F(Data, ValuesMayBeMergedOrIgnored) {
  add_mask("a.png", row_of({0, 1, 2, 254, 255}));
  EXPECT_THAT(labels({"data.classes={background: 0, organ: {values: [1, 2]}}", "data.ignore={values: [254, 255]}"}),
              ElementsAre(0, 1, 1, kIgnoredLabel, kIgnoredLabel));
  EXPECT_THAT(labels({"data.ignore=255", "data.threshold=1"}), ElementsAre(0, 1, 1, 1, kIgnoredLabel));
  EXPECT_EQ(open({"data.ignore={values: [254, 255]}"}).summary().ignored_pixels, 2);
}

TEST_F(Data, ClassesThatShareValuesAreSetsOfBits) {
  add_mask("a.png", row_of({0, 1, 2, 4}));
  const Overrides regions = {"data.classes={none: 0, whole: {values: [1, 2, 4]}, core: {values: [2, 4]}, rim: 4}"};
  EXPECT_THAT(labels(regions), ElementsAre(0, 0b001, 0b011, 0b111));
  EXPECT_THAT(written({0b111, 0b011, 0b001}, regions).values, ElementsAre(4, 2, 1));
  // The second pixel's own classes, a rim outside the core, are those of no value.
  ModelOutput output{.labels = {0, 0}, .values = std::vector<float>(6)};
  task_definition(ImageTaskKind::Segmentation)
      .decode(std::vector<float>{1, 0, -1, 1, -1, 3}, 0, open(regions).spec(), output);
  EXPECT_THAT(output.labels, ElementsAre(0b001, 0b111));
  EXPECT_EQ(output.values[1], 0.5);
  EXPECT_THAT(opening({"data.classes=[{values: [0, 1]}, 1]"}), Refuses("has 1 twice"));
}

TEST_F(Data, SixteenBitsAreKeptAndNormalised) {
  add("a.png", row_of({65531, 65533, 65533, 65535}, 1, SampleType::UInt16), row_of({0, 0, 1, 1}));
  const auto values = [&](const char* method) {
    return open({std::string("data.normalize=") + method}).example(Split::Train, 0)->image.values;
  };
  EXPECT_THAT(values("zscore"), Pointwise(FloatNear(1e-6), {-std::sqrt(2.0F), 0.0F, 0.0F, std::sqrt(2.0F)}));
  EXPECT_THAT(values("none"), ElementsAre(65531, 65533, 65533, 65535));
  EXPECT_NEAR(values("percentile")[1], (2 - 0.06) / (3.988 - 0.06), 1e-6);
  EXPECT_THAT(opening({"data.normalize=none", "precision.dtype=fp16"}), Refuses("a.png", "overflows float16"));
}

TEST_F(Data, GreyAmongRgbIsWidenedAndFlatChannelsStayFinite) {
  add("a.png", row_of({1, 3}), row_of({0, 1}));
  add("b.png", row_of({1, 5, 9, 3, 5, 1}, 3), row_of({0, 1}));
  const Dataset dataset = open({"data.normalize=zscore"});
  EXPECT_THAT(dataset.example(Split::Train, 0)->image.values, ElementsAre(-1, -1, -1, 1, 1, 1));
  EXPECT_THAT(dataset.example(Split::Train, 1)->image.values, ElementsAre(-1, 0, 1, 1, 0, -1));
  EXPECT_THAT(
      [&] {
        DataSpec().make_example({read_image(at("images/b.png"))}, {"", {"b.png"}},
                                task_definition(ImageTaskKind::Segmentation));
      },
      Refuses("b.png", "3 channels"));
}

TEST_F(Data, AStackReadAsChannelsGetsAdvice) {
  add_mask("a.tif", ramp({5, 2, 2}));
  EXPECT_THAT(opening(), Refuses("5 channels", "model.dims: 3"));
}

TEST_F(Data, VolumesMustAgreeInSpaceButNotInStorage) {
  put("images/a.nii", nifti_of(nifti_header({2, 1, 2, 1}), {1, 2, 3, 4}));
  const auto mirrored_at = [&](float x) {
    put("masks/a.nii",
        nifti_of(nifti_header({2, 1, 2, 1}, {{{-1, 0, 0, x}, kIdentity[1], kIdentity[2]}}), {1, 0, 0, 0}));
  };
  mirrored_at(1);
  EXPECT_THAT(labels({"model.dims=3"}), ElementsAre(0, 1, 0, 0));
  mirrored_at(0);
  EXPECT_THAT(opening({"model.dims=3"}), Refuses("masks/a.nii", "geometry"));
}

TEST_F(Data, TheHeldOutShareIsTheSameForEverySeed) {
  for (int i = 0; i < 10; ++i) add(std::to_string(i) + ".png", row_of({0, static_cast<float>(i)}), row_of({0, 1}));
  const auto held_out = [&](const char* seed) {
    const Dataset dataset = open({"data.val=0.3", seed});
    EXPECT_EQ(dataset.files(Split::Train).size(), 7);
    std::string stems;
    for (const DataFile& file : dataset.files(Split::Val)) stems += file.name;
    return stems;
  };
  EXPECT_EQ(held_out("seed=1"), held_out("seed=2"));
  EXPECT_EQ(open({"data.val=0.01"}).files(Split::Val).size(), 1);
  EXPECT_EQ(open({"data.val=0.99"}).files(Split::Train).size(), 1);
}

TEST_F(Data, AutoPatchFitsMixedAndOddSizesToTheStride) {
  for (const int64_t side : {3, 45, 700}) add(std::to_string(side) + ".png", ramp({side, 3}), ramp({side, 3}));
  const Dataset dataset = open(kRampAsMask);
  EXPECT_EQ(dataset.summary().largest, Shape({700, 3}));
  EXPECT_EQ(dataset.auto_patch(16), Shape({48, 32}));
  for (const char* name : {"3.png", "45.png"}) add_mask(name, ramp({300, 700}));
  EXPECT_EQ(open(kRampAsMask).auto_patch(16), Shape({256, 256}));
}

TEST_F(Data, TheCacheIsBoundedAndNoticesChangedFiles) {
  for (const char* name : {"a.png", "b.png", "c.png"}) add_mask(name, ramp({400, 400}));
  const Dataset dataset = open({"data.cache_mib=1", kRampAsMask[0], kRampAsMask[1]});
  std::vector<std::weak_ptr<const Example>> seen(3);
  for (int i = 0; i < 3; ++i) seen[i] = dataset.example(Split::Train, i);
  EXPECT_THAT((std::array{seen[0].expired(), seen[1].expired()}), ElementsAre(false, true));
  EXPECT_EQ(dataset.example(Split::Train, 1)->labels, seen[0].lock()->labels);
  add_mask("c.png", ramp({400, 400}, 1, SampleType::UInt8, 1));
  EXPECT_THAT([&] { dataset.example(Split::Train, 2); }, Refuses("c.png", "changed"));
}

TEST_F(Data, RegressionResultsHaveTheTargetsUnitsAndType) {
  add("a.png", ramp({2, 2}, 1, SampleType::UInt16, 1001), ramp({2, 2}, 1, SampleType::UInt16, 1000));
  add("b.png", ramp({2, 2}, 1, SampleType::UInt16, 50001), ramp({2, 2}, 1, SampleType::UInt16, 50000));
  for (const std::string method : {"auto", "dataset"}) {
    const Dataset dataset = open({"data.task=regression", "data.normalize_targets=" + method});
    const DataSpec spec = DataSpec::from_text(dataset.spec().to_text());
    EXPECT_EQ(spec.target.like_image, method == "auto");
    EXPECT_EQ(spec.target.peak, 49003);
    const auto example = dataset.example(Split::Train, 1);
    std::vector<float> perfect = example->targets;
    EXPECT_THAT(perfect, testing::Each(FloatNear(0, 3)));
    example->target_scaling.undo(perfect, 1);
    const Image result = task_definition(spec.task).result({.values = perfect}, spec, *example);
    write_image(at("out" + result_extension(result)), result);
    EXPECT_THAT(read_image(at("out.png")).values, ElementsAre(50000, 50001, 50002, 50003));
  }
}

TEST_F(Data, WithoutTargetsEachImageIsItsOwn) {
  write_image(at("images/a.png"), ramp({2, 2}));
  Config own = config({"data.task=regression", "data.normalize_targets=like_image"});
  own.data.train.targets.clear();
  own.data.has_targets = false;
  const auto example = load(own).example(Split::Train, 0);
  EXPECT_EQ(example->targets.size(), 4);
  EXPECT_EQ(example->targets, example->image.values);
}

TEST(DataSpec, DamagedTextIsRefused) {
  for (const char* text : {"", "[]", "{\"version\": 1}", "{\"version\": 2}"})
    EXPECT_THROW(DataSpec::from_text(text), InputError);
  EXPECT_THAT([] { DataSpec::from_text(DataSpec().to_text()); }, Refuses("contradicts"));
}

TEST_F(Data, TheSampleLoadsCleanlyDefeatsAThresholdAndOverwritesNothing) {
  const Dataset dataset = load(load_config(write_sample_data(root)));
  EXPECT_THAT(dataset.summary().warnings, testing::IsEmpty());
  const auto example = dataset.example(Split::Val, 0);
  for (int tenths = -10; tenths < 30; ++tenths) {
    double both = 0, either = 0;
    for (size_t i = 0; i < example->labels.size(); ++i) {
      const int guess = example->image.values[i] * 10 > static_cast<float>(tenths) ? 1 : 0;
      both += guess * example->labels[i];
      either += guess + example->labels[i];
    }
    EXPECT_LT(2 * both / either, 0.7);
  }
  EXPECT_NO_THROW(write_sample_data(root));
  put("config.yaml", "mine");
  EXPECT_THAT([&] { write_sample_data(root); }, Refuses("config.yaml"));
}

}  // namespace
}  // namespace tapeline
