// Finding cases in folders and patterns.
#include <fstream>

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
    Folders folders{{}, root / targets, scored.empty() ? "" : root / scored};
    for (const std::string& source : images) folders.images.push_back(root / source);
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

}  // namespace
}  // namespace tapeline
