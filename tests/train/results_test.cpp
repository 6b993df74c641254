// What follows a model's answer: pieces, the clean-up, tables and overlays; and the loop of corrections.
#include <tapeline/data.h>
#include <tapeline/formats.h>
#include <tapeline/model_file.h>
#include <tapeline/predictor.h>
#include <tapeline/random.h>
#include <tapeline/run_folder.h>

#include <numeric>

#include "tests/train/project.h"
#include "train/imaging/data/split.h"
#include "train/imaging/predict/result_files.h"

namespace tapeline {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

/// A digit is a label, a dot the background, and a question mark no data.
std::vector<int16_t> sketched(const Strings& rows) {
  std::vector<int16_t> labels;
  for (const std::string& row : rows) {
    for (const char c : row) labels.push_back(c == '.' ? 0 : c == '?' ? kIgnoredLabel : c - '0');
  }
  return labels;
}

Shape size_of_sketch(const Strings& rows) { return {std::ssize(rows), std::ssize(rows[0])}; }

std::vector<int16_t> cleaned(const Strings& rows, const std::string& choice,
                             const DataSpec& spec = segmentation_spec(3), const Strings& fitted = {""},
                             const Shape& size = {}) {
  ModelOutput output{sketched(rows)};
  CleanUp::chosen(choice, fitted, spec)
      .apply(output, spec, AppliedSteps::unchanged(size.empty() ? size_of_sketch(rows) : size));
  return output.labels;
}

TEST(Pieces, EqualThoseOfSpreadingTheLowestIndex) {
  for (int seed = 0; seed < 40; ++seed) {
    RandomStream random(seed, "pieces");
    const PixelGrid grid{{1 + random.below(4), 1 + random.below(9), 1 + random.below(9)}, {}, seed % 2 == 0};
    std::vector<int64_t> values(pixels_of(grid.size)), lowest(values.size());
    for (int64_t& value : values) value = std::min<int64_t>(random.below(5), 2);
    std::iota(lowest.begin(), lowest.end(), 0);
    for (std::vector<int64_t> before; before != lowest;) {
      before = lowest;
      for (int64_t pixel = 0; pixel < std::ssize(values); ++pixel) {
        for (int axis = grid.is_volume ? 0 : 1; axis < 3; ++axis) {
          const int64_t other = pixel - Extents{grid.size[1] * grid.size[2], grid.size[2], 1}[axis];
          if (grid.place(pixel)[axis] > 0 && values[other] == values[pixel])
            lowest[pixel] = lowest[other] = std::min(lowest[pixel], lowest[other]);
        }
      }
    }
    int64_t covered = 0;
    for (const Piece& piece : find_pieces(grid, [&](int64_t pixel) { return values[pixel]; })) {
      piece.for_each_pixel([&](int64_t pixel) { EXPECT_EQ(lowest[pixel], piece.runs[0].first) << seed; });
      covered += piece.pixels;
    }
    EXPECT_EQ(covered, std::ssize(values) - std::ranges::count(values, 0));
  }
}

TEST(CleanUpRules, DropPiecesAndFillHolesOfTheClassesThatAreNamed) {
  const Strings mask = {"11111..2", "1.2?1.1.", "11111...", "1.1..22."};
  EXPECT_EQ(cleaned(mask, "none"), sketched(mask));
  EXPECT_EQ(cleaned(mask, "1:largest"), sketched({"11111..2", "1.2?1...", "11111...", "1.1..22."}));
  EXPECT_EQ(cleaned(mask, "holes"), sketched({"11111..2", "112?1.1.", "11111...", "1.1..22."}));
  EXPECT_EQ(cleaned(mask, "class 2:min=2, holes"), sketched({"11111...", "111?1.1.", "11111...", "1.1..22."}));
  EXPECT_THAT([&] { cleaned(mask, "biggest"); }, Refuses("'biggest'", "largest"));
  EXPECT_THAT([&] { cleaned(mask, "min=1.5"); }, Refuses("min=PIXELS"));
  EXPECT_THAT([&] { cleaned(mask, "liver:holes"); }, Refuses("'liver'", "class 1, class 2"));
  EXPECT_THAT([&] { cleaned(mask, "holes", {.task = ImageTaskKind::Instances}); }, Refuses("for a segmentation"));
  EXPECT_THAT([&] { cleaned(mask, "auto", segmentation_spec(3), {"[]"}); }, Refuses("damaged"));
}

TEST(CleanUpRules, AModelOfPicturesCleansEachFrameByItself) {
  const Strings stack = {"111.1", "1..11"};
  DataSpec spec = segmentation_spec(2);
  EXPECT_EQ(cleaned(stack, "largest", spec, {""}, {2, 1, 5}), sketched({"111..", "...11"}));
  spec.dims = 3;
  EXPECT_EQ(cleaned(stack, "largest", spec, {""}, {2, 1, 5}), sketched({"111..", "1...."}));
}

TEST(CleanUpRules, NestedClassesKeepSetsThatAMaskCanHold) {
  DataSpec spec;
  spec.classes = {.classes = {{0}, {std::vector<MaskValue>{1, 2}}, {2}}, .overlap = true};
  // The label 3 is the inner class within the outer one. It cannot be there alone.
  EXPECT_EQ(cleaned({"1331.1.3"}, "1:largest", spec), sketched({"1331...3"}));
  EXPECT_EQ(cleaned({"1331.1.3"}, "largest", spec), sketched({"1331...."}));
}

TEST(CleanUpRules, FittedOnesFollowMostFoldsTheSpacingAndTheSizeOfImage) {
  const DataSpec spec = segmentation_spec(2);
  const std::string largest = CleanUp{{{}, {.largest_within = 8}}}.to_text();
  EXPECT_EQ(cleaned({"11.1"}, "auto", spec, {largest, "", largest}), sketched({"11.."}));
  EXPECT_EQ(cleaned({"11.1"}, "auto", spec, {largest, ""}), sketched({"11.1"}));
  EXPECT_EQ(cleaned({"11.1"}, "auto,1:none", spec, {largest}), sketched({"11.1"}));
  EXPECT_EQ(cleaned({"11.1....."}, "auto", spec, {largest}), sketched({"11.1....."}));

  ModelOutput output{sketched({"111.1111"})};
  AppliedSteps halved = AppliedSteps::unchanged({1, 8});
  halved.resampled[2] = 4;
  CleanUp{{{}, {.min_model_pixels = 2}}}.apply(output, spec, halved);
  EXPECT_EQ(output.labels, sketched({"....1111"}));
}

TEST(CleanUpRules, AreKeptOnlyWhereEnoughCasesGain) {
  const auto fitted = [](int gains, int losses) {
    CleanUpFit fit;
    const auto add = [&](const std::string& guess, const std::string& truth) {
      fit.add({sketched({guess})}, {.labels = sketched({truth}), .applied = AppliedSteps::unchanged({1, 12})});
    };
    for (int index = 0; index < gains; ++index) add("1111.11.22.2", "1111....22.2");
    for (int index = 0; index < losses; ++index) add("111111111.1.", "111111111.1.");
    const DataSpec spec = segmentation_spec(3);
    return fit.best({{{}, {.largest_within = 99}, {.largest_within = 99}}}, spec).in_words(spec.classes);
  };
  EXPECT_EQ(fitted(2, 0), "");
  EXPECT_EQ(fitted(3, 0), "class 1 keeps only its largest piece");
  EXPECT_EQ(fitted(4, 1), "");
  EXPECT_EQ(fitted(5, 1), "class 1 keeps only its largest piece");
}

TEST(ObjectTable, MeasuresPiecesInTheFilesUnits) {
  const Strings mask = {"1.....", ".222..", ".222.1", "......"};
  ModelCase input{{{.original = {size_of_sketch(mask), 1, std::vector<float>(24, 4)}, .output = {sketched(mask)}}}};
  input.passes[0].original.values[7] = NAN;
  set_spacing(input.passes[0].original, {3, 0.5}, "um");
  DataSpec spec = segmentation_spec(3);
  spec.classes.classes[2].name = "=cell";
  const PredictOptions options{.objects = testing::TempDir() + "never written.csv"};
  const Companions companions(options, spec, {}, "");
  EXPECT_EQ(
      companions.table_header(),
      "image,object,class,pixels,size,unit,center_x,center_y,center_z,mean_intensity,min_x,min_y,min_z,max_x,max_y,"
      "max_z,extent_x,extent_y,extent_z,major_axis,middle_axis,minor_axis,touches_edge\n");
  EXPECT_THAT(
      companions.make("a", input).rows.text,
      AllOf(HasSubstr("a,1,class 1,1,1.5,um^2,0,0,0,4,0,0,0,0,0,0,0.5,3,,0,,0,1\na,2,class 1,1,1.5,um^2,5,2,"),
            testing::ContainsRegex("a,3,\"'=cell\",6,9,um.2,2,1.5,0,4,1,1,0,3,2,0,1.5,6,,6,,1.63299[0-9]*,0\n")));
}

class Results : public Project {
 protected:
  /// A bright square, and a smaller one that is not marked.
  void write_squares() const {
    int index = 0;
    write_data(std::vector<Shape>(12, {32, 32}), [&](Image& image, Image& mask) {
      RandomStream random(index, "squares");
      const int64_t left = 2 + random.below(12), other = 2 + random.below(20);
      for (int64_t pixel = 0; pixel < 32 * 32; ++pixel) {
        const int64_t y = pixel / 32, x = pixel % 32;
        const bool large = y >= 2 && y < 18 && x >= left && x < left + 16;
        const bool small = y >= 22 && y < 30 && x >= other && x < other + 8;
        image.values[pixel] = static_cast<float>((large || small ? 200 : 20) + random.below(20));
        mask.values[pixel] = large ? 1 : 0;
      }
      ++index;
    });
  }
  /// The speck is in one training mask.
  void write_squares_with_speck(int pixels) const {
    write_squares();
    const fs::path first = masks_of(kShortSighted, true).begin()->second;
    Image mask = read_image(first);
    std::fill_n(&mask.values[31 * 32], pixels, 1);
    write_image(first, mask);
  }
  Evaluation evaluated(const std::string& model, const std::string& clean_up = "auto") const {
    return Predictor(root / model, {.clean_up = clean_up}).evaluate({root / "images", root / "masks"});
  }
  /// Further cases, with the names of the first ones.
  void write_new_cases(int count) const {
    for (int index = 0; index < count; ++index) {
      const auto [image, mask] = make_ball({24, 28}, 100 + index);
      write_image(at(fmt::format("new/images/{}.png", index)), image);
      write_image(at(fmt::format("new/masks/{}.png", index)), mask);
    }
  }
  std::string both_sets(const std::string& key = "data.train") const {
    return fmt::format(
        "{0}=[{{images: '{1}/images', targets: '{1}/masks'}}, {{images: '{1}/new/images', targets: '{1}/new/masks'}}]",
        key, root.string());
  }
  /// By name, of one side of the split.
  std::map<std::string, fs::path> masks_of(const Strings& settings, bool training) const {
    Strings channels;
    Findings findings;
    std::map<std::string, fs::path> masks;
    for (const Surveyed& each : split_cases(config(settings), channels, findings)) {
      if (each.training == training) masks[each.files.name] = each.files.targets[0];
    }
    findings.fail_on_problems();
    return masks;
  }

  /// One level sees too little to tell the squares apart.
  const Strings kShortSighted = {"model.channels=[4]", "data.patch=[32, 32]", "data.val=0.34", "train.steps=20",
                                 "train.validate_every=10"};
};

TEST_F(Results, AFittedCleanUpIsKeptAppliedReportedAndRepeated) {
  write_squares();
  const TrainResult result = run("run", kShortSighted);
  const Evaluation with = evaluated("run"), without = evaluated("run", "none");
  EXPECT_THAT(with.clean_up, HasSubstr("keeps only its largest piece"));
  EXPECT_GT(with.score, without.score + 0.02);
  EXPECT_EQ(with.before_clean_up, without.score);
  EXPECT_EQ(std::ranges::count(with.images, true, &ImageScore::chose_clean_up), 4);
  EXPECT_EQ(std::ranges::count(without.images, true, &ImageScore::chose_clean_up), 0);
  double of_validation = 0;
  for (const ImageScore& image : with.images) of_validation += image.chose_clean_up ? image.score.value_or(0) / 4 : 0;
  EXPECT_NEAR(result.best.value().score, of_validation, 1e-12);
  EXPECT_THAT(read_file(root / "run/report.html"), AllOf(HasSubstr("Without it"), HasSubstr("chose the clean-up")));
  EXPECT_THAT(command({"predict", "run", "images/0.png", "--out", "out", "--objects", "a.csv"}).err,
              HasSubstr("largest"));
  EXPECT_EQ(std::ranges::count(read_file(root / "a.csv"), '\n'), 2);
  EXPECT_THAT(command({"export", "run", "--out", "a.onnx"}).out, HasSubstr(with.clean_up));

  run("resumed", kShortSighted, {.stop_after = 13});
  EXPECT_EQ(open_model(root / "resumed/model.safetensors").saved.fitted, "");
  EXPECT_EQ(verify_run(root / "resumed").difference, "");
  resume("resumed", kShortSighted);
  for (const char* file : {"best.safetensors", "model.safetensors"})
    EXPECT_EQ(read_file(root / "resumed" / file), read_file(root / "run" / file));
  EXPECT_EQ(verify_run(root / "run").difference, "");
  TensorFile file = load_safetensors(root / "run/best.safetensors");
  SavedModel saved = SavedModel::of(file);
  saved.fitted.clear();
  save_model(root / "run/best.safetensors", saved, file.tensors);
  EXPECT_THAT(verify_run(root / "run").difference, HasSubstr("fitted"));

  run("off", kShortSighted + Strings{"data.clean_up=false"});
  EXPECT_EQ(evaluated("off").clean_up, "");
}

TEST_F(Results, NoRuleIsFittedThatATrainingMaskContradicts) {
  write_squares_with_speck(3);
  run("run", kShortSighted);
  EXPECT_EQ(evaluated("run").clean_up, "");
}

TEST_F(Results, ASlipOfTheBrushBarsNoRule) {
  write_squares_with_speck(2);
  const Config own = config(kShortSighted);
  EXPECT_GT(CleanUp::allowed_by(Dataset(own, task_definition(own.data.task), 1)).rules.at(1).largest_within, 0);
}

TEST_F(Results, OneFaultyMaskInAHundredBarsNoRule) {
  const auto allowed = [&](int faulty) {
    std::map<std::string, CaseImages> cases;
    for (int index = 0; index < 100; ++index) {
      const Image mask{{1, 6}, 1, {1, 1, 1, 1, 0, index < faulty ? 1.0F : 0.0F}};
      cases[std::to_string(index)] = {mask, mask};
    }
    const std::string name = fmt::format("masks_with_{}_faulty", faulty);
    data_sources().add(name, in_memory(cases));
    const Config own = config({"data.train=null", "data.train.source=" + name, "data.val={source: " + name + "}"});
    return CleanUp::allowed_by(Dataset(own, task_definition(own.data.task), 1)).rules.at(1);
  };
  EXPECT_EQ(allowed(1), (CleanUpRule{12, 2, 0, true}));
  EXPECT_EQ(allowed(2), CleanUpRule());  // The faulty masks have a second piece, and a hole before it.
}

TEST_F(Results, AStudyCleansUpAsItsFoldsDo) {
  write_squares();
  const Evaluation held_out = train_folds(config(kShortSighted), 2, {.out = root / "study"}).evaluation;
  EXPECT_THAT(held_out.clean_up, AllOf(HasSubstr("fold 0"), HasSubstr("fold 1")));
  EXPECT_GT(held_out.score, held_out.before_clean_up.value_or(1));
  EXPECT_TRUE(std::ranges::all_of(held_out.images, &ImageScore::chose_clean_up));
  EXPECT_THAT(evaluated("study").clean_up, HasSubstr("largest"));
  EXPECT_EQ(verify_run(root / "study").difference, "");
}

TEST_F(Results, ATableLosesNoRowsOfOtherImages) {
  run("run", {"train.steps=30"});
  const auto predict = [&](const std::string& input) {
    return command({"predict", "run", input, "--out", "out", "--objects", "a.csv"});
  };
  fs::copy(root / "images/0.png", root / "images/=a, \"b\".png");
  fs::copy(root / "images/0.png", root / "images/two\nlines.png");
  ASSERT_EQ(predict("images/0.png").status, 0);
  ASSERT_EQ(predict("images").status, 0);
  const std::string whole = read_file(root / "a.csv");
  EXPECT_THAT(predict("images/0.png").err, HasSubstr("a.csv: has rows for other images"));
  EXPECT_EQ(read_file(root / "a.csv"), whole);
  EXPECT_EQ(predict("images").status, 0);
}

TEST_F(Results, ATableIsReplacedForAllTimePointsOfItsImages) {
  const PredictOptions options{.objects = root / "a.csv"};
  write_output(options.objects, "image,object\n\"a, time point 0\",1\n\"a, time point 1\",1\nab,1\n");
  const auto replace_for = [&](const std::vector<CaseFiles>& cases) {
    return Companions(options, segmentation_spec(2), cases, root).any();
  };
  EXPECT_TRUE(replace_for({{"a"}, {"ab"}, {"c"}}));
  EXPECT_THAT([&] { replace_for({{"a"}}); }, Refuses("other images"));
  EXPECT_THAT([&] { replace_for({{"ab"}}); }, Refuses("other images"));
}

TEST_F(Results, ATableTakesNoNameOfAnotherFormat) {
  run("run", {"train.steps=1"});
  EXPECT_THAT(command({"predict", "run", "images", "--out", "out", "--objects", "a.XLSX"}).err,
              HasSubstr("a.XLSX: the table is written as CSV"));
  EXPECT_FALSE(fs::exists(root / "out"));
  EXPECT_THAT(command({"score", "--predictions", "masks", "--targets", "masks", "--csv", "a.tsv"}).err,
              HasSubstr("a.tsv: the table is written as CSV"));
}

TEST_F(Results, ATableInSeveralUnitsGetsAWarning) {
  run("run", {"train.steps=30"});
  const Strings predict = {"predict", "run", "images", "--out", "out", "--objects", "a.csv"};
  EXPECT_THAT(command(predict).err, Not(HasSubstr("cannot all be compared")));
  Image scaled = read_image(root / "images/0.png");
  set_spacing(scaled, {0.5, 0.5}, "um");
  write_image(root / "images/scaled.tif", scaled);
  EXPECT_THAT(command(predict).err, HasSubstr("it measures 0 in pixels, and scaled in um"));
}

TEST_F(Results, OverlaysReplaceNoFileOfAUsersAndGoWithTheirResults) {
  run("run", {"train.steps=30"});
  const Strings predict = {"predict", "run", "images/0.png", "--out", "out"};
  ASSERT_EQ(command(predict + Strings{"--overlays"}).status, 0);
  const Image overlay = read_image(root / "out/overlays/0.png"), result = read_image(root / "out/0.png");
  ASSERT_EQ(overlay.size, result.size);
  for (int64_t pixel = 0; pixel < result.pixels(); ++pixel)
    ASSERT_EQ(overlay.values[3 * pixel] != overlay.values[3 * pixel + 1], result.values[pixel] > 0) << pixel;
  ASSERT_EQ(command(predict + Strings{"--clean-up", "min=9999"}).status, 0);
  EXPECT_FALSE(fs::exists(root / "out/overlays/0.png"));

  put("out/overlays/0.png", "mine");
  EXPECT_THAT(command(predict + Strings{"--overlays"}).err, HasSubstr("is kept"));
  EXPECT_EQ(read_file(root / "out/overlays/0.png"), "mine");
  const Exit refusal = command(predict + Strings{"--outlines", "geojson"});
  EXPECT_EQ(refusal.status, 2);
  EXPECT_THAT(refusal.err, HasSubstr("tapeline[formats]"));
  run("values", {"data.task=regression"});
  EXPECT_THAT(command({"predict", "values", "images", "--out", "x", "--overlays"}).err, HasSubstr("finds no objects"));
}

TEST_F(Results, AnAddedSetMovesNoEarlierCaseAndACorrectionReplacesItsCase) {
  write_new_cases(4);
  for (const Strings& grouping : {Strings(), Strings{"data.group_by=^([0-9])$"}}) {
    const auto before = masks_of(grouping, false), after = masks_of(grouping + Strings{both_sets()}, false);
    EXPECT_TRUE(std::ranges::includes(after, before));
    EXPECT_EQ(std::ranges::count_if(after, [](const auto& entry) { return entry.first.size() == 1; }), before.size());
    EXPECT_EQ(after.size() + masks_of(grouping + Strings{both_sets()}, true).size(), 12);
  }
  EXPECT_EQ(masks_of({both_sets()}, false).size(), 3);
  EXPECT_EQ(masks_of({both_sets("data.val")}, false).size(), 12);

  const std::string held = masks_of({}, false).begin()->first;
  fs::copy(root / "images" / (held + ".png"), root / "new/images/mended.png");
  fs::copy(root / "masks" / (held + ".png"), root / "new/masks/mended.png");
  EXPECT_EQ(masks_of({both_sets()}, false).at(held), root / "new/masks/mended.png");
  EXPECT_EQ(masks_of({both_sets()}, true).size(), 9);
  EXPECT_THAT([&] { config({"data.train=[{images: a}]"}); }, Refuses("data.train", "targets"));
  EXPECT_THAT([&] { config({"data.train=[{images: a, masks: b}]"}); }, Refuses("a list of {images, targets}"));
}

TEST_F(Results, TrainingOnOldAndNewCasesReportsTheScoreBeforeAndAfter) {
  write_new_cases(4);
  run("first");
  const Strings settings = {both_sets(), "model.init_from=" + (root / "first").string()};
  run("second", settings, {.stop_after = 3});
  train(load_config(root / "second"), {.out = root / "second", .resume = true});
  EXPECT_THAT(recorder.warnings, AllOf(Not(HasSubstr("were trained on")), HasSubstr("come from added sets")));
  EXPECT_THAT(read_file(root / "second/report.html"), AllOf(HasSubstr("Before this training"), HasSubstr("(set 2)")));
  EXPECT_EQ(verify_run(root / "second").difference, "");
  EXPECT_THAT(command({"predict", "second", "images", "--out", "new/masks"}).err, HasSubstr("holds data of the run"));
}

}  // namespace
}  // namespace tapeline
