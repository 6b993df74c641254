// What `plan` reads from files, and the command.
#include "tests/train/project.h"
#include "train/imaging/data/dataset.h"
#include "train/imaging/plan/facts.h"
#include "train/imaging/plan/layout.h"
#include "train/imaging/tasks/task.h"

namespace tapeline::plan {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class Plan : public Project {
 protected:
  /// The training images and targets, and then those for validation, that are found among these files.
  Strings found_in(const Strings& files, const Strings& given = {}) const {
    fs::remove_all(root / "set");
    for (const std::string& file : files) put("set/" + file, "");
    Draft draft(given);
    choose_folders(root / "set", draft, Monitor::silent());
    const DataConfig data = draft.config().data;
    Strings found = {data.train.images, data.train.targets};
    if (const auto* val = std::get_if<Folders>(&data.val)) found = found + Strings{val->images, val->targets};
    for (std::string& path : found) path = fs::path(path).lexically_relative(root / "set");
    return found;
  }

  std::map<std::string, std::string> described(const std::string& json) {
    Draft draft({"data.train={images: a, targets: b}"});
    channels = read_dataset_json(put("dataset.json", json), draft);
    return flatten(parse_config(draft.text(root), root / "config.yaml"));
  }

  /// For masks whose value is `value(case, y, x)`.
  void write_masks(const std::function<int64_t(int64_t, int64_t, int64_t)>& value) const {
    int64_t index = 0;
    write_data(std::vector<Shape>(8, {32, 32}), [&](Image&, Image& mask) {
      for (int64_t pixel = 0; pixel < mask.pixels(); ++pixel)
        mask.values[pixel] = static_cast<float>(value(index, pixel / 32, pixel % 32));
      ++index;
    });
  }

  Config guessed(const Strings& given = {}) const {
    Draft draft(given);
    choose_folders(root, draft, Monitor::silent());
    choose_task(draft, false);
    return draft.config();
  }

  Facts facts() const {
    const Config own = guessed();
    return gather_facts(Dataset(own, task_definition(own.data.task), 1), own);
  }

  Strings channels;
};

TEST_F(Plan, FindsFoldersByTheirNames) {
  EXPECT_THAT(found_in({"imagesTr/a.png", "imagesTs/a.png", "labelsTr/a.png"}), ElementsAre("imagesTr", "labelsTr"));
  EXPECT_THAT(found_in({"train/Images/a.png", "train/GT/a.png", "val/Images/a.png", "val/GT/a.png", "test/GT/a.png"}),
              ElementsAre("train/Images", "train/GT", "val/Images", "val/GT"));
  EXPECT_THAT(found_in({"images/training/a.png", "annotations/training/a.png"}),
              ElementsAre("images/training", "annotations/training"));
  EXPECT_THAT(found_in({"train/a.png", "train_masks/a.png"}), ElementsAre("train", "train_masks"));
  EXPECT_THAT(found_in({"images/a.png", "mask/a.png", "1st_manual/a.png"}), ElementsAre("images", "1st_manual"));
  EXPECT_THAT(found_in({"a/images/a.png", "a/masks/1.png", "b/images/b.png", "b/masks/1.png"}),
              ElementsAre("{id}/images/*", "{id}/masks/*"));
  EXPECT_THAT(found_in({"a.png", "a_mask.png"}), ElementsAre(".", "."));
  EXPECT_THAT(found_in({"images/a.png", "labels/a.txt", "masks/a.png", "predicted_labels/a.png"}),
              ElementsAre("images", "masks"));
  EXPECT_THAT(found_in({"train_val/images/a.png", "train_val/masks/a.png"}),
              ElementsAre("train_val/images", "train_val/masks"));
  const Strings each = {"train_1/images/a.png", "train_1/masks/a.png", "train_2/images/a.png", "train_2/masks/a.png"};
  EXPECT_THAT(found_in(each), ElementsAre("{id}/images/*", "{id}/masks/*"));
  EXPECT_THAT([&] { found_in(each + Strings{"test_1/images/a.png", "test_1/masks/a.png"}); }, Refuses("usual names"));
  const Strings both = {"images/a.png", "masks/a.png", "instances/a.png"};
  EXPECT_THAT(found_in(both), ElementsAre("images", "masks"));
  EXPECT_THAT(found_in(both, {"data.task=instances"}), ElementsAre("images", "instances"));
  EXPECT_THAT([&] { found_in({"one/a.png", "two/a.png"}); }, Refuses("usual names", "data.train.images="));
}

TEST_F(Plan, ReadsBothKindsOfDatasetJson) {
  auto settings =
      described(R"({"modality": {"1": "ADC", "0": "CT"}, "labels": {"0": "bg", "10": "a: #b", "2": "=c"}})");
  EXPECT_THAT(channels, ElementsAre("CT", "ADC"));
  EXPECT_EQ(settings["data.classes"], R"({bg: 0, "=c": 2, "a: #b": 10})");

  settings = described(R"({"channel_names": {"0": "T1"}, "labels":
      {"background": 0, "whole": [1, 2, 3, 4], "core": [2, 3, 4], "enhancing": "3", "ignore": 5}})");
  EXPECT_EQ(settings["data.classes"],
            R"({background: 0, "rest of whole": 1, "rest of core": {values: [2, 4]}, enhancing: 3})");
  EXPECT_EQ(settings["data.ignore"], "5");

  EXPECT_THAT([&] { described("{"); }, Refuses("dataset.json"));
  EXPECT_THAT([&] { described(R"({"labels": {"a": 0.5}})"); }, Refuses("dataset.json", "0.5"));
}

TEST_F(Plan, TellsTheTaskFromTheTargets) {
  EXPECT_EQ(guessed().data.task, ImageTaskKind::Segmentation);
  write_masks([](int64_t, int64_t y, int64_t) { return y / 4; });
  EXPECT_EQ(guessed().data.task, ImageTaskKind::Segmentation);
  write_masks([](int64_t index, int64_t y, int64_t) { return y / 2 <= 4 + index ? y / 2 : 0; });
  EXPECT_EQ(guessed().data.task, ImageTaskKind::Instances);
  EXPECT_EQ(guessed({"data.task=segmentation"}).data.task, ImageTaskKind::Segmentation);
  const Strings unnamed = {"data.train.targets=" + (root / "b").string()};
  fs::create_directory_symlink(root / "masks", root / "b");
  write_masks([](int64_t, int64_t y, int64_t x) { return (37 * x + 11 * y) % 200; });
  EXPECT_EQ(guessed(unnamed).data.task, ImageTaskKind::Regression);
  EXPECT_EQ(guessed().data.task, ImageTaskKind::Segmentation);
  write_masks([](int64_t index, int64_t y, int64_t x) { return (x + y * (2 + index)) / 4; });
  EXPECT_EQ(guessed(unnamed).data.task, ImageTaskKind::Regression);
  write_masks([](int64_t, int64_t y, int64_t x) { return y > 20 ? 255 : x + y == 0 ? 3 : 0; });
  EXPECT_FALSE(guessed().data.ignore);
  write_masks([](int64_t index, int64_t y, int64_t x) { return x < 12 ? 255 : x < 14 ? 3 * y + 9 * x + index : 0; });
  EXPECT_EQ(guessed().data.threshold, 127.5);
  write_masks([](int64_t, int64_t y, int64_t) { return y == 0 ? 255 : y / 12; });
  EXPECT_EQ(guessed().data.ignore, MaskValue(255));

  write_data(std::vector<Shape>(2, {8, 12, 12}));
  EXPECT_EQ(guessed().model.dims, 3);
  EXPECT_TRUE(guessed({"data.patch=[8, 8]"}).data.slices);
}

TEST_F(Plan, MeasuresThicknessRarityAndSides) {
  write_masks([](int64_t index, int64_t y, int64_t x) { return y / 4 != index ? 0 : x < 8 ? 1 : x >= 30 ? 2 : 0; });
  const Facts sided = facts();
  EXPECT_EQ(sided.cases, 8);
  EXPECT_THAT(sided.size, ElementsAre(1, 32, 32));
  EXPECT_THAT(sided.thickness, ElementsAre(1, 4, 2));
  EXPECT_THAT(sided.extent, ElementsAre(1, 4, 8));
  EXPECT_EQ(sided.rarest_share, 8.0 / 1024);
  EXPECT_THAT(sided.is_sided, ElementsAre(false, false, true));
  EXPECT_FALSE(sided.has_twins[2]);
  write_masks([](int64_t, int64_t, int64_t x) { return x < 2 ? 1 : x >= 30 ? 2 : 0; });
  EXPECT_THAT(facts().has_twins, ElementsAre(false, false, true));
  write_masks([](int64_t index, int64_t, int64_t x) { return x < 8 ? 1 + index % 2 : x >= 24 ? 2 - index % 2 : 0; });
  EXPECT_THAT(facts().is_sided, ElementsAre(false, false, false));
}

TEST_F(Plan, GreyPicturesSavedAsRgbAreNoPhotos) {
  for (const bool is_colored : {false, true}) {
    write_data(std::vector<Shape>(2, {16, 16}), [&](Image& image, Image&) {
      fit_channels(image, 3);
      if (is_colored) image.values[0] = 0;
    });
    EXPECT_EQ(facts().is_photo, is_colored);
  }
}

TEST_F(Plan, WritesAConfigThatTrainsAndMovesWithItsData) {
  put("dataset.json", R"({"channel_names": {"0": "grey"}, "labels": {"background": 0, "ball": 255}})");
  const Strings arguments = {"plan", ".", "train.steps=3", "--minutes", "0.05", "--out", "planned.yaml"};
  const Exit exit = command(arguments);
  ASSERT_EQ(exit.status, 0) << exit.err;
  const std::string text = read_file(root / "planned.yaml");
  EXPECT_THAT(text, HasSubstr("ball: 255"));
  EXPECT_THAT(text, testing::Not(HasSubstr(root.string())));
  EXPECT_EQ(command({"train", "planned.yaml", "--out", "run"}).status, 0);
  EXPECT_EQ(logged_steps(root / "run").size(), 3);

  put("planned.yaml", text + "# mine");
  EXPECT_THAT(command(arguments).err, HasSubstr("exists, and is kept"));
  EXPECT_EQ(read_file(root / "planned.yaml"), text + "# mine");
  EXPECT_THAT(command({"plan", ".", "--minutes", "0", "--out", "a.yaml"}).err, HasSubstr("--minutes must be"));
  EXPECT_EQ(command({"plan", "nowhere", "--out", "a.yaml"}).status, 2);
}

}  // namespace
}  // namespace tapeline::plan
