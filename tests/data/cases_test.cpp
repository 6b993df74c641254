// Finding cases, splitting them, and guessing their classes.
#include <fmt/core.h>
#include <tapeline/random.h>

#include <fstream>
#include <set>

#include "tests/data/project.h"
#include "train/imaging/data/listing.h"

namespace tapeline {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

/// Only names matter here, so the files are empty.
class Layouts : public ScratchTest {
 protected:
  void touch(std::initializer_list<const char*> names) const {
    for (const char* name : names) std::ofstream{at(name)};
  }

  /// Each case as "name: images | targets | scored".
  std::vector<std::string> described(const std::vector<CaseFiles>& cases) const {
    std::vector<std::string> lines;
    for (const CaseFiles& files : cases) {
      std::string& line = lines.emplace_back(files.name + ":");
      for (const auto& file : files.images) line += " " + file.lexically_relative(root).string();
      for (const auto& file : files.targets) line += " | " + file.lexically_relative(root).string();
      if (!files.scored.empty()) line += " in " + files.scored.lexically_relative(root).string();
    }
    return lines;
  }

  std::vector<std::string> find(const std::vector<std::string>& images, const std::string& targets,
                                const std::string& scored = "", bool masks = true) {
    Folders folders{root / images[0], root / targets, {}, scored.empty() ? "" : root / scored};
    for (size_t i = 1; i < images.size(); ++i) folders.more_images.push_back(root / images[i]);
    return described(find_cases(folders, findings = {}, masks, &channel_files));
  }

  std::vector<std::string> inputs(const std::vector<std::string>& names) {
    std::vector<std::filesystem::path> paths;
    for (const std::string& name : names) paths.push_back(root / name);
    return described(find_inputs(paths, channel_files, findings = {}));
  }

  Findings findings;
  std::vector<std::string> channel_files;
};

TEST(Patterns, AnIdIsAsLongAsItCanBeAndStaysWithinOneName) {
  EXPECT_EQ(match_pattern("{id}_*.png", "case_01_t1.png")->id, "case_01");
  EXPECT_EQ(match_pattern("{id}_*.png", "case_01_t1.png")->variant, "{id}_t1.png");
  EXPECT_EQ(match_pattern("{id}_*/{id}.png", "a_b_c/a.png")->id, "a");
  for (const char* path : {"a/b.png", "a/a.PNG", "x/a/a.png", "/.png"})
    EXPECT_FALSE(match_pattern("{id}/{id}.png", path)) << path;
}

TEST_F(Layouts, AFolderForEachCaseMayHoldSeveralTargets) {
  touch({"a/images/x.png", "a/masks/1.png", "a/masks/2.png", "a/masks/._1.png", "b/images/y.png", "b/masks/3.png"});
  EXPECT_THAT(find({"{id}/images/*.png"}, "{id}/masks/*"),
              ElementsAre("a: a/images/x.png | a/masks/1.png | a/masks/2.png", "b: b/images/y.png | b/masks/3.png"));
  EXPECT_THAT(findings.problems, IsEmpty());
  EXPECT_THAT(inputs({"{id}/images/*.png"}), ElementsAre("a: a/images/x.png", "b: b/images/y.png"));
  find({"{id}/images/*.png"}, "{id}/masks/*", "", false);
  EXPECT_THAT(findings.problems, ElementsAre(HasSubstr("one of 2 targets")));
  find({"{id}/images/*.jpg"}, "{id}/masks/*");
  EXPECT_THAT(findings.problems, ElementsAre(AllOf(HasSubstr("matches no images"), HasSubstr("x.png"))));
}

TEST_F(Layouts, NumberedFilesAreChannelsOnlyIfThatPairsThem) {
  touch({"i/a_0000.nii.gz", "i/a_0001.nii.gz", "i/b_0000.nii.gz", "i/b_0001.nii.gz", "m/a.nii.gz", "m/b.nii.gz"});
  EXPECT_THAT(inputs({"i"}), testing::SizeIs(4));
  EXPECT_THAT(find({"i"}, "m"), Contains("b: i/b_0000.nii.gz i/b_0001.nii.gz | m/b.nii.gz"));
  EXPECT_THAT(inputs({"i/a_0001.nii.gz", "i/a_0000.nii.gz"}), ElementsAre("a: i/a_0000.nii.gz i/a_0001.nii.gz"));
  EXPECT_THAT(inputs({"m"}), testing::SizeIs(2));
  touch({"i/c_0001.nii.gz", "m/c.nii.gz"});
  EXPECT_THAT(inputs({"i"}), testing::SizeIs(2));
  EXPECT_THAT(findings.problems, ElementsAre(AllOf(HasSubstr("c_0001"), HasSubstr("{id}_0000"))));
  find({"i"}, "m");
  EXPECT_THAT(findings.problems, ElementsAre(HasSubstr("c_0001")));
  touch({"f/v_0000.png", "f/v_0001.png", "g/v_0000.png", "g/v_0001.png"});
  EXPECT_THAT(find({"f"}, "g"), testing::SizeIs(2));
}

TEST_F(Layouts, AListGivesChannelsWhichPredictionJoinsAlike) {
  touch({"c/a/t1.nii", "c/a/t2.nii", "c/a/seg.nii", "c/a/flair.nii", "new/z/t1.nrrd", "new/z/t2.nrrd"});
  EXPECT_THAT(find({"c/{id}/t2.nii", "c/{id}/t1.nii"}, "c/{id}/seg.nii"),
              ElementsAre("a: c/a/t2.nii c/a/t1.nii | c/a/seg.nii"));
  EXPECT_THAT(findings.notes, ElementsAre(AllOf(HasSubstr("1 image"), HasSubstr("flair"))));
  EXPECT_THAT(channel_files, ElementsAre("{id}/t2", "{id}/t1"));
  for (const char* input : {"new", "new/z"})
    EXPECT_THAT(inputs({input}), ElementsAre("z: new/z/t2.nrrd new/z/t1.nrrd"));
  EXPECT_THAT(inputs({"c/{id}/flair.nii", "c/{id}/t1.nii"}), ElementsAre("a: c/a/flair.nii c/a/t1.nii"));
  touch({"red/red_1.tif", "red/red_2.tif", "nir/nir_1.tif", "nir/nir_2.tif", "gt/gt_1.tif", "gt/gt_2.tif"});
  EXPECT_THAT(find({"red", "nir"}, "gt"), Contains("2: red/red_2.tif nir/nir_2.tif | gt/gt_2.tif"));
  EXPECT_THAT(inputs({"nir", "red"}), Contains("2: red/red_2.tif nir/nir_2.tif"));
}

TEST_F(Layouts, AffixesPairScoredMasksToo) {
  touch({"i/21_training.tif", "i/22_training.tif", "m/21_manual1.gif", "m/22_manual1.gif", "f/21_training_mask.gif"});
  EXPECT_THAT(find({"i"}, "m", "f"), Contains("21: i/21_training.tif | m/21_manual1.gif in f/21_training_mask.gif"));
  EXPECT_THAT(findings.problems, ElementsAre(HasSubstr("22_training.tif: has no scored mask")));
  touch({"x/img1.png", "x/img2.png", "y/mask1.png", "y/mask2.png"});
  EXPECT_THAT(find({"x"}, "y"), Contains("2: x/img2.png | y/mask2.png"));
  EXPECT_THAT(find({"x/img1.png"}, "y/mask2.png"), ElementsAre("img1: x/img1.png | y/mask2.png"));
}

TEST_F(Layouts, SubfoldersAreSearchedOnlyBelowAFolderWithoutImages) {
  touch({"i/bonn/1_left.png", "i/ulm/2_left.png", "m/bonn/1_gt.png", "m/ulm/2_gt.png", "flat/1.png", "flat/2.png",
         "flat/old/3.png"});
  std::filesystem::create_directory_symlink(root / "i", root / "i/ulm/loop");
  EXPECT_THAT(find({"i"}, "m"), Contains("ulm/2: i/ulm/2_left.png | m/ulm/2_gt.png"));
  EXPECT_THAT(find({"i"}, "flat"), Contains("2: i/ulm/2_left.png | flat/2.png"));
  EXPECT_THAT(findings.problems, IsEmpty());
  EXPECT_THAT(findings.notes, Contains(HasSubstr("old/3.png")));
}

TEST_F(Layouts, OneFolderMayHoldBothKindsButNoFileIsBoth) {
  touch({"a/1.png", "a/1_mask.png", "a/2.png", "a/2_mask.png", "b/1.png", "b/1_blur.png", "b/2.png", "b/2_blur.png",
         "c/1.jpg", "c/1.png", "d/p/scan.nii", "d/p/label.nii", "d/q/scan.nii", "d/q/label.nii", "e/1.png", "e/2.png"});
  EXPECT_THAT(find({"a"}, "a"), ElementsAre("1: a/1.png | a/1_mask.png", "2: a/2.png | a/2_mask.png"));
  EXPECT_THAT(find({"a/{id}.png"}, "a/{id}_mask.png"), Contains("2: a/2.png | a/2_mask.png"));
  EXPECT_THAT(findings.warnings, IsEmpty());
  EXPECT_THAT(find({"c"}, "c"), ElementsAre("1: c/1.jpg | c/1.png"));
  EXPECT_THAT(find({"d"}, "d"), Contains("q: d/q/scan.nii | d/q/label.nii"));
  EXPECT_THAT(find({"b/{id}_blur.png"}, "b", "", false), Contains("1: b/1_blur.png | b/1.png"));
  EXPECT_THAT(find({"b"}, "b", "", false), IsEmpty());
  EXPECT_THAT(findings.problems, ElementsAre(HasSubstr("{id}.png and {id}_blur.png or the reverse")));
  std::filesystem::create_directory_symlink(root / "e", root / "link");
  for (const char* targets : {"e", "link", "e/{id}.png"}) {
    EXPECT_THAT(find({"e"}, targets, "", false), IsEmpty());
    EXPECT_THAT(findings.problems, ElementsAre(HasSubstr("both images and targets")));
  }
}

TEST_F(Layouts, SkippedFilesAreCountedAndNamed) {
  touch({"i/1.png", "i/2.png", "i/3.webp", "i/notes.txt", "m/1.png"});
  EXPECT_THAT(inputs({"i"}), testing::SizeIs(2));
  EXPECT_THAT(findings.warnings, ElementsAre(AllOf(HasSubstr("1 file"), HasSubstr("3.webp"))));
  find({"i"}, "m");
  EXPECT_THAT(findings.problems, ElementsAre(HasSubstr("2.png: has no target")));
  EXPECT_THAT(find({"i"}, "m/{id}.png"), testing::SizeIs(1));
  EXPECT_THAT(findings.problems, IsEmpty());
  EXPECT_THAT(findings.warnings, Contains(AllOf(HasSubstr("1 image"), HasSubstr("2.png"))));
}

TEST_F(Layouts, StraysInFormatsThatWereNotAlwaysReadAreSkipped) {
  touch({"i/1.nii", "i/2.nii", "i/3.mha", "m/1.nii", "m/2.nii", "m/3.nrrd"});
  EXPECT_THAT(find({"i"}, "m"), testing::SizeIs(3));
  EXPECT_THAT(findings.warnings, IsEmpty());
  std::filesystem::rename(at("m/3.nrrd"), at("m/preview.gif"));
  std::filesystem::rename(at("i/3.mha"), at("i/1.mha"));
  EXPECT_THAT(find({"i"}, "m"), testing::SizeIs(2));
  EXPECT_THAT(findings.problems, IsEmpty());
  EXPECT_THAT(findings.warnings, ElementsAre(AllOf(HasSubstr("1.mha"), HasSubstr("preview.gif"))));
}

class Cases : public ProjectTest {
 protected:
  static Image texture(uint64_t seed, uint64_t noise_seed = 0) {
    Image image = ramp({32, 32});
    RandomStream random(seed, "texture"), noise(noise_seed, "noise");
    for (float& value : image.values) value = static_cast<float>(random.below(200) + noise.below(20));
    return image;
  }

  /// Squares within each other, the outermost first. The first is six pixels wide, and the others `width`.
  static Image rings(const std::vector<std::vector<float>>& values, int width = 1,
                     SampleType type = SampleType::UInt8) {
    Image mask{{32, 32}, std::ssize(values[0]), {}, type};
    for (int i = 0; i < 32 * 32; ++i) {
      const int depth = std::min({i / 32, i % 32, 31 - i / 32, 31 - i % 32});
      const std::vector<float>& value =
          values[std::min<size_t>(depth < 6 ? 0 : 1 + (depth - 6) / width, values.size() - 1)];
      mask.values.insert(mask.values.end(), value.begin(), value.end());
    }
    return mask;
  }

  std::vector<std::string> warnings(const Overrides& overrides = {}) const {
    return open(overrides).summary().warnings;
  }
  std::vector<std::string> warnings_for(const Image& mask, const Overrides& overrides = {}) {
    add("a.tif", texture(0), mask);
    return warnings(overrides);
  }
  std::vector<int64_t> class_pixels(const Overrides& overrides) const {
    const Dataset dataset = open(overrides);
    EXPECT_EQ(DataSpec::from_text(dataset.spec().to_text()).classes, dataset.spec().classes);
    return dataset.summary().class_pixels;
  }
};

TEST_F(Cases, NearDuplicatesAcrossTheSplitAreWarnedOfAndGroupsStayTogether) {
  for (int i = 0; i < 20; ++i) add(fmt::format("p{}_{}.png", i / 4, i % 4), texture(i / 4, i), rings({{0}, {1}}));
  EXPECT_THAT(warnings({"data.val=0.2"}), ElementsAre(HasSubstr("data.group_by")));
  const Dataset grouped = open({"data.val=0.4", "data.group_by=p([0-9])_"});
  std::set<char> patients;
  for (const DataFile& file : grouped.files(Split::Val)) patients.insert(file.name[1]);
  EXPECT_EQ(grouped.files(Split::Val).size(), 8);
  EXPECT_EQ(patients.size(), 2);
  EXPECT_THAT(grouped.summary().warnings, IsEmpty());
  EXPECT_THAT(opening({"data.group_by=p([0-3])"}), Refuses("data.group_by", "4 cases", "p4_0"));
  EXPECT_THAT(opening({"data.group_by=p("}), Refuses("no regular expression"));
  EXPECT_THAT(warnings({"data.group_by=p(.)", "data.val.images=" + at("images/p1_0.png").string(),
                        "data.val.targets=" + at("masks/p1_0.png").string()}),
              Contains(HasSubstr("share groups")));
}

TEST_F(Cases, AClassMissingFromValidationIsWarnedOf) {
  for (int i = 0; i < 5; ++i) add(fmt::format("{}.png", i), texture(i), rings({{0}, {1}, {2}}));
  const Dataset dataset = open({"data.val=0.2"});
  EXPECT_THAT(dataset.summary().warnings, IsEmpty());
  write_image(dataset.files(Split::Val)[0].targets[0], rings({{0}, {1}}));
  EXPECT_THAT(warnings({"data.val=0.2"}), ElementsAre(HasSubstr("no validation mask has class 2")));
}

TEST_F(Cases, ValuesMayBeMerged) {
  add_mask("a.png", row_of({0, 1, 2, 3, 4, 5}));
  EXPECT_THAT(
      class_pixels({"data.classes={background: 0, organ: {values: [1, 2, 3]}}", "data.ignore={values: [4, 5]}"}),
      ElementsAre(1, 3));
}

TEST_F(Cases, SoftEdgesAreWarnedOfButThinClassesAreNot) {
  EXPECT_THAT(warnings_for(rings({{0}, {64}, {191}, {255}})), ElementsAre(HasSubstr("data.threshold, such as 128")));
  EXPECT_THAT(warnings({"data.threshold=128"}), IsEmpty());
  EXPECT_THAT(warnings_for(rings({{0}, {85}, {170}, {255}}, 3)), IsEmpty());
  EXPECT_THAT(warnings_for(rings({{0}, {128}, {255}})), IsEmpty());
  EXPECT_THAT(warnings_for(rings({{0}, {1}, {2}, {3}})), IsEmpty());
}

TEST_F(Cases, AWhiteBackgroundIsWarnedOfAndMayBeListedFirst) {
  EXPECT_THAT(warnings_for(rings({{255}, {0}})), ElementsAre(HasSubstr("data.classes: [255, 0]")));
  EXPECT_THAT(warnings({"data.threshold=128"}), ElementsAre(HasSubstr("background")));
  const Overrides swapped = {"data.threshold=128", "data.classes=[255, 0]"};
  EXPECT_THAT(warnings(swapped), IsEmpty());
  EXPECT_THAT(class_pixels(swapped), ElementsAre(624, 400));
}

TEST_F(Cases, NegativeAndScaledValuesAreWarnedOf) {
  EXPECT_THAT(warnings_for(rings({{0}, {-1}, {1}}, 1, SampleType::Int16)), ElementsAre(HasSubstr("data.ignore: -1")));
  EXPECT_THAT(warnings({"data.ignore=-1"}), IsEmpty());
  EXPECT_THAT(warnings_for(rings({{0}, {1.004F}, {2}}, 1, SampleType::Float32)), IsEmpty());
  add("b.tif", texture(1), rings({{0}, {127}, {255}}, 3));
  EXPECT_THAT(warnings_for(rings({{0}, {85}, {170}, {255}}, 3)), ElementsAre(HasSubstr("scaled")));
  EXPECT_THAT(warnings_for(rings({{0}, {255}})), IsEmpty());
  add("b.tif", texture(1), rings({{0}, {65535}}, 1, SampleType::UInt16));
  EXPECT_THAT(opening(), Refuses("marks with 255", "65535"));
}

TEST_F(Cases, LabelsInAnotherChannelGetAdvice) {
  EXPECT_THAT(warnings_for(rings({{0, 0, 0}, {9, 1, 0}, {40, 1, 0}})), ElementsAre(HasSubstr("data.mask_channel: 1")));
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
  EXPECT_THAT(opening(), Refuses("data.mask_channel: 3"));
  EXPECT_THAT(class_pixels({"data.mask_channel=3"}), ElementsAre(624, 400));
  write_rgba(rings({{0, 0, 0, 0}, {0, 0, 0, 255}, {255, 0, 0, 255}}));
  EXPECT_THAT(warnings(), ElementsAre(HasSubstr("data.mask_channel: 3")));
  write_rgba(rings({{0, 0, 0, 0}, {255, 0, 0, 255}}));
  EXPECT_THAT(warnings(), IsEmpty());
}

TEST_F(Cases, AMaskThatDeclaresItsBackgroundAsNoDataGetsAdvice) {
  Image mask = rings({{0}, {1}, {2}}, 4);
  mask.nodata = 0;
  EXPECT_THAT(warnings_for(mask), Contains(HasSubstr("data.nodata: null")));
  EXPECT_THAT(class_pixels({"data.nodata=null"}), testing::SizeIs(3));
}

TEST_F(Cases, SegmentsNameTheirClassesAndMustAgree) {
  const auto add_segments = [&](const std::string& stem, const char* first, const char* second) {
    write_image(at("images/" + stem + ".nrrd"), ramp({1, 3}));
    put("masks/" + stem + ".seg.nrrd",
        fmt::format("NRRD0004\ntype: uchar\ndimension: 2\nsizes: 3 1\nencoding: "
                    "text\nSegment0_ID:=a\nSegment0_LabelValue:=1\nSegment0_Name:={}\n"
                    "Segment1_ID:=b\nSegment1_LabelValue:=2\nSegment1_Name:={}\n\n0 1 2\n",
                    first, second));
  };
  add_segments("a", "liver", "spleen");
  EXPECT_EQ(open().spec().classes.name(2), "spleen");
  add_segments("b", "spleen", "liver");
  EXPECT_THAT(opening(), Refuses("'liver' is 1", "b.seg.nrrd"));
  EXPECT_THAT(warnings({"data.classes=[0, 1, 2]"}), Contains(HasSubstr("'liver' is 1")));
}

}  // namespace
}  // namespace tapeline
