// What the inspector decides about layouts and masks, what it asks, and that each answer it offers works.
#include "train/imaging/inspect/inspect.h"

#include <fmt/core.h>
#include <tapeline/random.h>

#include <fstream>
#include <set>

#include "tests/data/project.h"

namespace tapeline {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using Texts = std::vector<std::string>;

Texts arguments_of(const Question& question) {
  Texts all;
  for (const Answer& answer : question.answers) all.push_back(answer.arguments());
  return all;
}

/// Only names matter here, so the files are empty.
class Downloads : public ScratchTest {
 protected:
  /// A `#` in a name stands for each of 1, 2 and 3.
  Question inspect(const Texts& files, ImageTaskKind task = ImageTaskKind::Segmentation) {
    std::filesystem::remove_all(root / "set");
    for (const char number : {'1', '2', '3'}) {
      for (std::string file : files) {
        std::ranges::replace(file, '#', number);
        std::ofstream{at("set/" + file)};
      }
    }
    return find_layout(root / "set", {}, task, findings = {});
  }

  /// The values of an answer's settings, without the root and quotes.
  Texts paths_in(const Answer& answer) const {
    Texts paths;
    const std::string set = (root / "set").string();
    for (auto [key, value] : answer.settings) {
      for (size_t at = 0; (at = value.find(set)) != std::string::npos;) value.erase(at, set.size() + 1);
      std::erase(value, '"');
      paths.push_back(value);
    }
    return paths;
  }

  Texts found_in(const Texts& files, ImageTaskKind task = ImageTaskKind::Segmentation) {
    const Question layout = inspect(files, task);
    EXPECT_TRUE(layout.is_clear) << layout.text();
    return paths_in(layout.answers[0]);
  }

  Findings findings;
};

TEST_F(Downloads, FoldersAreFoundByTheirNames) {
  EXPECT_THAT(found_in({"imagesTr/#_0000.png", "imagesTs/#_0000.png", "labelsTr/#.png"}),
              ElementsAre("imagesTr", "labelsTr"));
  EXPECT_THAT(found_in({"train/Images/#.png", "train/GT/#.png", "val/Images/#.png", "val/GT/#.png", "test/GT/#.png"}),
              ElementsAre("train/Images", "train/GT", "val/Images", "val/GT"));
  EXPECT_THAT(found_in({"images/training/#.png", "annotations/training/#.png"}),
              ElementsAre("images/training", "annotations/training"));
  EXPECT_THAT(found_in({"train/#.png", "trainannot/#.png", "val/#.png", "valannot/#.png"}),
              ElementsAre("train", "trainannot", "val", "valannot"));
  EXPECT_THAT(found_in({"download/v2/rgb/#.png", "download/v2/masks/#.png"}),
              ElementsAre("download/v2/rgb", "download/v2/masks"));
  EXPECT_THAT(found_in({"#.png", "#_mask.png"}), ElementsAre("", ""));
  EXPECT_THAT(found_in({"images/#.png", "labels/#.txt", "masks/#.png", "predicted_labels/#.png", "overlays/#.png"}),
              ElementsAre("images", "masks"));
  const Texts voc = {"JPEGImages/#.jpg", "SegmentationClass/#.png", "SegmentationObject/#.png"};
  EXPECT_THAT(found_in(voc), ElementsAre("JPEGImages", "SegmentationClass"));
  EXPECT_THAT(findings.notes, ElementsAre(HasSubstr("SegmentationObject")));
  EXPECT_THAT(found_in(voc, ImageTaskKind::Instances), ElementsAre("JPEGImages", "SegmentationObject"));
  EXPECT_THAT(
      [&] {
        inspect({"one/a#.png", "two/b#.png"});
      },
      Refuses("holds the folders images and masks", "data.train.images="));
}

TEST_F(Downloads, TwoSetsSideBySideMayBothBeMeant) {
  const Question asked = inspect({"old_images/#.png", "old_masks/#.png", "new_images/#.png", "new_masks/#.png"});
  ASSERT_EQ(asked.answers.size(), 3) << asked.text();
  EXPECT_THAT(asked.text(), HasSubstr("both sets"));
  const auto& [key, value] = asked.answers[2].settings.at(0);
  const Config config = parse_config("seed: 1", root / "config.yaml", {key + "=" + value});
  EXPECT_EQ(config.data.train.parts.size(), 2);
}

TEST_F(Downloads, AFolderMayHoldOneCaseOrMany) {
  EXPECT_THAT(found_in({"c#/images/x#.png", "c#/masks/a#.png", "c#/masks/b#.png"}),
              ElementsAre("{id}/images/*", "{id}/masks/*"));
  EXPECT_THAT(found_in({"area #/images/a.jpg", "area #/images/b.jpg", "area #/masks/a.png", "area #/masks/b.png"}),
              ElementsAre("*/images/*", "*/masks/*"));
  EXPECT_THAT(found_in({"B#/B#_t1.nii", "B#/B#_t2.nii", "B#/B#_seg.nii"}),
              ElementsAre("[{id}/{id}_t1.nii, {id}/{id}_t2.nii]", "{id}/{id}_seg.nii"));
  EXPECT_THAT(found_in({"s#/ct.nii", "s#/segmentations/liver.nii", "s#/segmentations/spleen.nii"}),
              ElementsAre("{id}/ct.nii", "{id}/segmentations/*"));
  EXPECT_THAT(found_in({"p#/p#_4d.nii", "p#/p#_frame01.nii", "p#/p#_frame01_gt.nii", "p#/p#_frame1#.nii",
                        "p#/p#_frame1#_gt.nii"}),
              ElementsAre("*/*", "*/{id}_gt.nii"));
  EXPECT_THAT(found_in({"images/#.png", "masks/liver/#.png", "masks/spleen/#.png"}),
              ElementsAre("images", "masks/*/{id}"));
  EXPECT_THAT(found_in({"train_#/images/a.png", "train_#/masks/a.png", "test_#/images/a.png", "test_#/masks/a.png"}),
              ElementsAre("train_{id}/images/*", "train_{id}/masks/*"));
}

TEST_F(Downloads, MostOfAFolderIsNeverPassedOver) {
  EXPECT_THAT(
      found_in({"figure.jpg", "figure.png", "a/Imgs/a#.jpg", "a/Imgs/a#.png", "b/Imgs/b#.jpg", "b/Imgs/b#.png"}),
      ElementsAre("*/Imgs/*", "*/Imgs/*"));
  const Question few = inspect({"images/a.png", "masks/a.png", "more/x#.png"});
  EXPECT_FALSE(few.is_clear);
  EXPECT_THAT(few.evidence, HasSubstr("no match for 3 images"));
}

TEST_F(Downloads, TwoKindsOfTargetAreAQuestion) {
  const Question drive = inspect({"images/#_training.tif", "mask/#_training_mask.gif", "1st_manual/#_manual1.gif"});
  ASSERT_EQ(drive.answers.size(), 2);
  EXPECT_FALSE(drive.is_clear);
  EXPECT_THAT((Texts{paths_in(drive.answers[0])[1], paths_in(drive.answers[1])[1]}),
              testing::UnorderedElementsAre("mask", "1st_manual"));
}

TEST_F(Downloads, WhatMayBeAChannelOrATestIsNotTakenSilently) {
  EXPECT_THAT(found_in({"c#/image.png", "c#/mask.png", "c#/overlay.png"}),
              ElementsAre("{id}/image.png", "{id}/mask.png"));
  EXPECT_THAT(found_in({"liver/images/#.png", "liver/masks/#.png", "testis/images/#.png", "testis/masks/#.png"}),
              ElementsAre("*/images/*", "*/masks/*"));
  EXPECT_THAT(found_in({"a#.png", "a#_mask.png", "a1_mask_1.png"}), ElementsAre("", "{id}_mask*"));
  EXPECT_EQ(inspect({"c#/image.png", "c#/nuclei.png", "c#/cell_mask.png"}).answers.size(), 2);
  EXPECT_THAT(paths_in(inspect({"dapi/#.png", "actin/#.png", "masks/#.png"}).answers.back()),
              ElementsAre("[actin, dapi]", "masks"));
  EXPECT_FALSE(inspect({"train_#.bmp", "train_#_anno.bmp", "testA_#.bmp", "testA_#_anno.bmp"}).is_clear);
}

TEST_F(Downloads, ACitysPicturesAreCasesAndNotChannels) {
  const Question city =
      inspect({"img/a/a_#_left.png", "img/b/b_#_left.png", "gt/a/a_#_gtFine_color.png", "gt/b/b_#_gtFine_color.png",
               "gt/a/a_#_gtFine_labelIds.png", "gt/b/b_#_gtFine_labelIds.png"});
  ASSERT_EQ(city.answers.size(), 2);
  EXPECT_THAT(paths_in(city.answers[1]), ElementsAre("img/*/*", "gt/*/{id}_gtFine_labelIds.png"));
}

class Inspection : public ProjectTest {
 protected:
  using Values = std::vector<float>;

  static Image texture(uint64_t seed, uint64_t noise_seed = 0) {
    Image image = ramp({32, 32});
    RandomStream random(seed, "texture"), noise(noise_seed, "noise");
    for (float& value : image.values) value = static_cast<float>(random.below(200) + noise.below(20));
    return image;
  }

  /// Squares within each other, the outermost first. The first is six pixels wide, and the others `width`.
  static Image rings(const std::vector<Values>& values, int width = 1, SampleType type = SampleType::UInt8) {
    Image mask{{32, 32}, std::ssize(values[0]), {}, type};
    for (int i = 0; i < 32 * 32; ++i) {
      const int depth = std::min({i / 32, i % 32, 31 - i / 32, 31 - i % 32});
      const Values& value = values[std::min<size_t>(depth < 6 ? 0 : 1 + (depth - 6) / width, values.size() - 1)];
      mask.values.insert(mask.values.end(), value.begin(), value.end());
    }
    return mask;
  }

  /// A square for each value, in cells of a 4 x 4 grid that the seed chooses.
  static Image squares(const Values& values, uint64_t seed) {
    std::vector<int> cells(16);
    std::iota(cells.begin(), cells.end(), 0);
    RandomStream random(seed, "cells");
    for (int i = 15; i > 0; --i) std::swap(cells[i], cells[random.below(i + 1)]);
    Image mask{{32, 32}, 1, Values(size_t{32} * 32)};
    for (size_t k = 0; k < values.size(); ++k) {
      for (int i = 0; i < 16; ++i)
        mask.values[(cells[k] / 4 * 8 + 2 + i / 4) * 32 + cells[k] % 4 * 8 + 2 + i % 4] = values[k];
    }
    return mask;
  }

  void add_masks(int count, const std::function<Image(int)>& mask) {
    for (int i = 0; i < count; ++i) add(fmt::format("{}.tif", static_cast<char>('a' + i)), texture(i), mask(i));
  }

  /// Each answer to a single question must end all questions.
  std::vector<Question> questions(const Overrides& overrides = {}) const {
    try {
      EXPECT_THAT(open(overrides).summary().warnings, IsEmpty());
      return {};
    } catch (const Questions& error) {
      for (const Answer& answer : error.asked().size() == 1 ? error.asked()[0].answers : std::vector<Answer>()) {
        Overrides answered = overrides;
        for (const auto& [key, value] : answer.settings) answered.push_back(fmt::format("{}={}", key, value));
        EXPECT_NO_THROW(open(answered)) << answer.arguments();
      }
      return error.asked();
    }
  }
  Question question(const Overrides& overrides = {}) const {
    const std::vector<Question> all = questions(overrides);
    EXPECT_EQ(all.size(), 1);
    return all.empty() ? Question{"none", {{}}} : all[0];
  }
  /// The first answer for this mask, after a "!" if there is no doubt of it. Empty if nothing is asked.
  std::string first_answer(const Image& mask, const Overrides& overrides = {}) {
    add("a.tif", texture(0), mask);
    const std::vector<Question> all = questions(overrides);
    return all.empty() ? "" : (all[0].is_clear ? "!" : "") + all[0].answers[0].arguments();
  }

  ClassMap classes(const Overrides& overrides = {}) const {
    const DataSpec spec = open(overrides).spec();
    EXPECT_EQ(DataSpec::from_text(spec.to_text()).classes, spec.classes);
    return spec.classes;
  }
  Texts names(const Overrides& overrides = {}) const {
    const ClassMap map = classes(overrides);
    Texts all;
    for (int64_t number = 0; number < map.size(); ++number) all.push_back(map.name(number));
    return all;
  }
  std::vector<int64_t> class_pixels(const Overrides& overrides = {}) const {
    return open(overrides).summary().class_pixels;
  }
};

TEST_F(Inspection, SoftEdgesAreAskedAboutButThinClassesAreNot) {
  EXPECT_EQ(first_answer(rings({{0}, {64}, {191}, {255}})), "!data.threshold=127.5");
  EXPECT_EQ(first_answer(rings({{0}, {0.25}, {1}}, 1, SampleType::Float32)), "!data.threshold=0.5");
  EXPECT_EQ(first_answer(rings({{0}, {85}, {170}, {255}}, 3)), "");
  EXPECT_EQ(first_answer(rings({{0}, {128}, {255}})), "");
  EXPECT_EQ(first_answer(rings({{0}, {1}, {2}, {3}})), "");
  EXPECT_EQ(first_answer(rings({{0}, {1.004F}, {2}}, 1, SampleType::Float32)), "");
}

TEST_F(Inspection, CompressedColoursKeepTheirClasses) {
  write_image(at("images/a.png"), texture(0));
  put("masks/a.jpg", jpeg_of(rings({{0, 0, 0}, {200, 0, 0}, {0, 0, 200}}, 4)));
  const Question asked = question();
  EXPECT_FALSE(asked.is_clear);
  EXPECT_THAT(asked.answers[0].arguments(), AllOf(HasSubstr("data.classes"), HasSubstr("data.nearest_class=true")));
  EXPECT_THAT(class_pixels({"data.classes=" + asked.answers[0].settings[0].second, "data.nearest_class=true"}),
              ElementsAre(624, 256, 144));
}

TEST_F(Inspection, ImagesAsTargetsMeanRegressionUnlessTheyAreCalledMasks) {
  add_masks(3, [](int i) { return texture(9 + i); });
  EXPECT_FALSE(question().is_clear);
  std::filesystem::rename(root / "masks", root / "b");
  const Question asked = question({"data.train.targets=" + (root / "b").string()});
  EXPECT_TRUE(asked.is_clear);
  EXPECT_EQ(asked.answers[0].arguments(), "data.task=regression");
}

TEST_F(Inspection, IdsLieAnywhereButOrgansKeepTheirPlaces) {
  const auto numbers = [](int count, float first) { return ramp({count}, 1, SampleType::UInt8, first).values; };
  add_masks(8, [&](int i) { return squares(numbers(6 + i, 1), i); });
  EXPECT_TRUE(question().is_clear);
  EXPECT_THAT(arguments_of(question()),
              ElementsAre("data.task=instances", "data.threshold=1", HasSubstr("data.classes")));
  add_masks(8, [&](int i) { return squares(numbers(8, static_cast<float>(1 + i)), i); });
  EXPECT_FALSE(question().is_clear);
  add_masks(8, [&](int) { return squares(numbers(12, 1), 0); });
  EXPECT_THAT(questions(), IsEmpty());
  add_masks(8, [&](int i) { return squares({1, 2, 3, 4, 5, 6, 1, 2, 3, 4, 5, 6}, i); });
  EXPECT_THAT(questions(), IsEmpty());
}

TEST_F(Inspection, AnotherBackgroundIsAskedAbout) {
  EXPECT_EQ(first_answer(rings({{255}, {0}})), "'data.classes=[255, 0]'");
  EXPECT_EQ(first_answer(rings({{255}, {0}}), {"data.threshold=128"}), "'data.classes=[255, 0]'");
  EXPECT_THAT(class_pixels({"data.threshold=128", "data.classes=[255, 0]"}), ElementsAre(624, 400));
}

TEST_F(Inspection, UnlabelledValuesAreAskedAbout) {
  EXPECT_EQ(first_answer(rings({{0}, {1}, {255}}, 3)), "data.ignore=255");
  EXPECT_EQ(first_answer(rings({{0}, {255}, {1}, {2}}, 3)), "!data.ignore=255");
  EXPECT_EQ(first_answer(rings({{0}, {-1}, {1}}, 1, SampleType::Int16)), "!data.ignore=-1");
  Image mask = rings({{0}, {1}, {2}}, 4);
  mask.nodata = 0;
  EXPECT_EQ(first_answer(mask), "data.nodata=null");
}

TEST_F(Inspection, AllQuestionsComeAtOnceButNoneForARunOfAnEarlierRelease) {
  add("a.tif", texture(0), rings({{2}, {0}, {255}, {1}}, 2));
  EXPECT_THAT(opening(), Refuses("2 problems", "data.ignore=255", "'data.classes=[2, 0, 1]'"));
  const Dataset stored(config(), task_definition(ImageTaskKind::Segmentation), 1, 2);
  EXPECT_EQ(stored.spec().classes.size(), 4);
  EXPECT_THAT(stored.summary().warnings, Contains(HasSubstr("255 fills")));
}

TEST_F(Inspection, ValuesThatDifferByFileAreAskedAbout) {
  add("b.tif", texture(1), rings({{0}, {127}, {255}}, 3));
  EXPECT_EQ(first_answer(rings({{0}, {85}, {170}, {255}}, 3)), "data.threshold=1");
  EXPECT_EQ(first_answer(rings({{0}, {255}})), "");
  add("b.tif", texture(1), rings({{0}, {65535}}, 1, SampleType::UInt16));
  EXPECT_THAT(question().evidence, HasSubstr("a.tif marks with 255, but b.tif marks with 65535"));
}

TEST_F(Inspection, LabelsInAnotherChannelAreAskedAbout) {
  EXPECT_EQ(first_answer(rings({{0, 0, 0}, {9, 1, 0}, {40, 1, 0}})), "data.mask_channel=1");
  EXPECT_THAT(class_pixels({"data.mask_channel=1"}), ElementsAre(624, 400));
  add("a.tif", texture(0), rings({{0, 0}, {0, 1}}));
  EXPECT_THAT(opening(), Refuses("2 channels", "data.mask_channel"));
  EXPECT_THAT(opening({"data.mask_channel=2"}), Refuses("counted from 0"));

  std::filesystem::remove(at("masks/a.tif"));
  const auto write_rgba = [&](const Image& mask) {
    stbi_write_png(at("masks/a.png").c_str(), 32, 32, 4,
                   std::vector<uint8_t>(mask.values.begin(), mask.values.end()).data(), 0);
  };
  write_rgba(rings({{0, 0, 0, 0}, {0, 0, 0, 255}}));
  EXPECT_THAT(arguments_of(question()), ElementsAre("data.mask_channel=3"));
  write_rgba(rings({{0, 0, 0, 0}, {255, 0, 0, 255}}));
  EXPECT_THAT(questions(), IsEmpty());
}

TEST_F(Inspection, SegmentsNameTheirClassesAndMustAgree) {
  const auto add_segments = [&](const std::string& stem, const char* first, const char* second) {
    write_image(at("images/" + stem + ".nrrd"), ramp({1, 3}));
    put("masks/" + stem + ".seg.nrrd",
        fmt::format("NRRD0004\ntype: uchar\ndimension: 2\nsizes: 3 1\nencoding: "
                    "text\nSegment0_ID:=a\nSegment0_LabelValue:=1\nSegment0_Name:={}\n"
                    "Segment1_ID:=b\nSegment1_LabelValue:=2\nSegment1_Name:={}\n\n0 1 2\n",
                    first, second));
  };
  add_segments("a", "liver", "spleen");
  EXPECT_THAT(names(), ElementsAre("background", "liver", "spleen"));
  add_segments("b", "spleen", "liver");
  EXPECT_THAT(question().evidence, AllOf(HasSubstr("'spleen' is 2"), HasSubstr("b.seg.nrrd")));
}

TEST_F(Inspection, AChannelForEachClassIsOrdinary) {
  add("a.tif", texture(0),
      rings({{0, 0, 0, 0, 1}, {1, 0, 0, 0, 0}, {0, 1, 0, 0, 0}, {0, 0, 1, 0, 0}, {0, 0, 0, 1, 0}}, 2));
  EXPECT_THAT(names(), ElementsAre("background", "channel 0", "channel 1", "channel 2", "channel 3"));
  EXPECT_THAT(class_pixels(), ElementsAre(624, 144, 112, 80, 64));
  EXPECT_FALSE(classes().overlap);

  const Image nested = rings({{0, 0}, {1, 0}, {1, 1}}, 4);
  add("a.tif", texture(0), nested);
  EXPECT_THAT(class_pixels(), ElementsAre(624, 400, 144));
  const Dataset dataset = open();
  EXPECT_EQ(dataset.spec().out_channels(), 2);
  EXPECT_EQ(dataset.spec().classes.encode(dataset.example(Split::Train, 0)->labels, {32, 32}, {}).values,
            nested.values);
}

TEST_F(Inspection, FilesWhoseNamesRecurAreClassesAndOthersAreObjects) {
  const auto add_files = [&](const char* folder, const std::function<std::string(int, int)>& name) {
    for (int i = 0; i < 2; ++i) {
      write_image(at(fmt::format("images/{}.png", i)), texture(i));
      write_image(at(fmt::format("{}/{}/{}.png", folder, i, name(i, 0))), rings({{0}, {255}, {0}}, 4));
      write_image(at(fmt::format("{}/{}/{}.png", folder, i, name(i, 1))), rings({{0}, {0}, {255}}, 4));
    }
    return Overrides{fmt::format("data.train.targets={}/{}/{{id}}/*.png", root.string(), folder)};
  };
  Overrides organs = add_files("organs", [](int, int k) { return k == 0 ? "liver" : "spleen"; });
  EXPECT_THAT(names(organs), ElementsAre("background", "liver", "spleen"));
  EXPECT_THAT(class_pixels(organs), ElementsAre(1248, 512, 288));
  organs.emplace_back("data.mask_layers=[spleen]");
  EXPECT_THAT(class_pixels(organs), ElementsAre(1760, 288));
  EXPECT_THAT(names(add_files("tags", [](int i, int k) { return fmt::format("{}-{}", i, k == 0 ? "cat" : "dog"); })),
              ElementsAre("background", "cat", "dog"));
  EXPECT_THAT(arguments_of(question(add_files("raters", [](int, int k) { return std::to_string(k); }))),
              Contains("data.mask_layers=null"));
  const Dataset objects = open(add_files("objects", [](int i, int k) { return std::to_string(2 * i + k); }));
  EXPECT_EQ(objects.spec().classes.size(), 2);
  EXPECT_EQ(objects.summary().advice.at(0).arguments(), "data.task=instances");
}

TEST_F(Inspection, LargeLabelsStayApartAndComeBack) {
  Image mask = rings({{0}, {0x1p24F}, {0x1p24F + 2}}, 4, SampleType::UInt32);
  mask.large_labels = {614454277, 4000000001};
  add("a.tif", texture(0), mask);
  const Dataset dataset = open();
  const std::vector<int16_t> labels = dataset.example(Split::Train, 0)->labels;
  EXPECT_THAT(classes().classes, ElementsAre(ClassEntry{0}, ClassEntry{614454277}, ClassEntry{4000000001}));
  write_image(at("masks/a.tif"), dataset.spec().classes.encode(labels, {32, 32}, {}));
  EXPECT_EQ(open({"data.classes=[0, 614454277, 4000000001]"}).example(Split::Train, 0)->labels, labels);
}

TEST_F(Inspection, ADatasetJsonGivesClassesRegionsAndTheIgnoredValue) {
  add("a.tif", texture(0), rings({{0}, {1}, {2}, {3}, {4}}, 2));
  put("dataset.json",
      R"({"labels": {"background": 0.0, "enhancing": "3", "core": [2, 3], "whole": [1, 2, 3], "ignore": 4}})");
  EXPECT_THAT(names(), ElementsAre("background", "whole", "core", "enhancing"));
  EXPECT_THAT(class_pixels(), ElementsAre(624, 336, 192, 80));
  EXPECT_EQ(open({"data.classes=[0, 1, 2, 3]"}).summary().ignored_pixels, 64);
  put("dataset.json", R"({"labels": {"0": "bg", "10": "a: #b", "2": "c", "1": "c", "3": "d", "4": "e"}})");
  EXPECT_THAT(names(), ElementsAre("bg", "c", "c 2", "d", "e", "a: #b"));
  put("dataset.json", R"({"labels": {"a": 1}})");
  EXPECT_THAT(open().summary().warnings, ElementsAre(HasSubstr("lacks the masks' 2, 3, 4")));
  put("dataset.json", R"({"labels": {"a": 0.5}})");
  EXPECT_THAT(opening(), Refuses("dataset.json", "0.5"));
}

TEST_F(Inspection, ADatasetJsonMayListTheCasesAndATiffHaveItsSpacingBesideIt) {
  for (const char* file : {"x/one_0000.tif", "y/two.tif"}) write_image(at(file), ramp({2, 4, 4}));
  write_image(at("z/three.tif"), ramp({2, 4, 4}));
  put("x/one.json", R"({"spacing": [3, 0.5, 0.5]})");
  put("dataset.json",
      R"({"labels": {"a": 1}, "dataset": {"first": {"images": ["x/one_0000.tif", "y/two.tif"], "label": "z/three.tif"}}})");
  Overrides listed = {"model.dims=3", "data.threshold=9"};
  Findings findings;
  const Question layout = find_layout(root, {}, ImageTaskKind::Segmentation, findings);
  for (const auto& [key, value] : layout.answers[0].settings) listed.push_back(fmt::format("{}={}", key, value));
  const Dataset dataset = open(listed);
  EXPECT_EQ(dataset.files(Split::Train).at(0).name, "first");
  EXPECT_EQ(dataset.spec().in_channels, 2);
  EXPECT_THAT(dataset.spec().steps.spacing.median, ElementsAre(3, 0.5, 0.5));
}

TEST_F(Inspection, ACineScanGivesACaseForEachLabelledTimePoint) {
  const nifti_1_header series = nifti_header({2, 1, 2, 5});
  std::vector<int16_t> voxels(20), labels(20);
  std::iota(voxels.begin(), voxels.end(), 0);
  labels[5] = labels[19] = 1;
  put("images/a.nii", nifti_of(series, voxels));
  put("masks/a.nii", nifti_of(series, labels));
  const Dataset dataset = open({"model.dims=3", "data.normalize=none"});
  ASSERT_EQ(dataset.files(Split::Train).size(), 2);
  EXPECT_EQ(dataset.files(Split::Train)[1].name, "a t4");
  EXPECT_THAT(dataset.example(Split::Train, 1)->image.values, ElementsAre(16, 17, 18, 19));
  EXPECT_THAT(dataset.example(Split::Train, 0)->labels, ElementsAre(0, 1, 0, 0));
}

TEST_F(Inspection, AFolderWithMoreBelowItThanInItIsAskedAbout) {
  for (const char* name : {"figure.png", "set/a.png", "set/b.png"}) add(name, texture(name[4]), rings({{0}, {1}}));
  EXPECT_THAT(question().evidence, HasSubstr("in subfolders 2 images"));
}

TEST_F(Inspection, OneFaultInManyFilesIsOneMessage) {
  for (int i = 0; i < 20; ++i) add(fmt::format("{}.png", i), ramp({2, 2 + i}), ramp({1, 2}));
  put("images/3.png", "");
  EXPECT_THAT(opening(), Refuses("has 2 problems", "images/3.png: is empty", "likewise 18 other files: 1.png"));
}

TEST_F(Inspection, NearDuplicatesAcrossTheSplitAreWarnedOfWithTheGroupsThatEndIt) {
  for (int i = 0; i < 20; ++i) add(fmt::format("p{}_{}.png", i / 4, i % 4), texture(i / 4, i), rings({{0}, {1}}));
  const DataSummary leaky = open({"data.val=0.2"}).summary();
  EXPECT_THAT(leaky.warnings, ElementsAre(HasSubstr(leaky.advice.at(0).arguments())));
  const Dataset grouped = open({"data.val=0.4", "data.group_by=" + leaky.advice[0].settings[0].second});
  std::set<char> patients;
  for (const DataFile& file : grouped.files(Split::Val)) patients.insert(file.name[1]);
  EXPECT_EQ(grouped.files(Split::Val).size(), 8);
  EXPECT_EQ(patients.size(), 2);
  EXPECT_THAT(grouped.summary().warnings, IsEmpty());
  EXPECT_THAT(opening({"data.group_by=p([0-3])"}), Refuses("data.group_by", "4 cases", "p4_0"));
  EXPECT_THAT(opening({"data.group_by=p("}), Refuses("no regular expression"));
  EXPECT_THAT(open({"data.group_by=p(.)", "data.val.images=" + at("images/p1_0.png").string(),
                    "data.val.targets=" + at("masks/p1_0.png").string()})
                  .summary()
                  .warnings,
              Contains(HasSubstr("share groups")));
}

TEST_F(Inspection, NamesAloneShowAPatientOnBothSides) {
  for (int i = 0; i < 20; ++i) add(fmt::format("patient{}_{}.png", i / 4, i % 4), texture(i), rings({{0}, {1}}));
  EXPECT_THAT(open({"data.val=0.2"}).summary().warnings, ElementsAre(HasSubstr("patient[0-9]+")));
}

TEST_F(Inspection, AClassMissingFromValidationIsWarnedOf) {
  add_masks(5, [](int) { return rings({{0}, {1}, {2}}); });
  const Dataset dataset = open({"data.val=0.2"});
  EXPECT_THAT(dataset.summary().warnings, IsEmpty());
  write_image(dataset.files(Split::Val)[0].targets[0], rings({{0}, {1}}));
  EXPECT_THAT(open({"data.val=0.2"}).summary().warnings, ElementsAre(HasSubstr("no validation mask has class 2")));
}

}  // namespace
}  // namespace tapeline
