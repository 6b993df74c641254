#include <tapeline/image_task.h>
#include <tapeline/random.h>
#include <tapeline/unet.h>

#include <bit>
#include <cmath>

#include "tests/data/scratch.h"

namespace tapeline {
namespace {

using testing::ElementsAre;
using Overrides = std::vector<std::string>;

/// `rest` starts on line 3, inside `data`.
Config parse(const std::string& rest, const Overrides& overrides = {}) {
  return parse_config("data:\n  train: {images: a, targets: ../b/}\n" + rest, "/project/x/config.yaml", overrides);
}

UNetOptions unet(const Config& config) { return UNetOptions::from(config.model.options); }

auto parsing(const std::string& rest, const Overrides& overrides = {}) {
  return [=] { parse(rest, overrides); };
}

TEST(Config, OnlyTheTrainingDataIsRequired) {
  const Config config = parse("");
  EXPECT_EQ(config.data.train.images.at(0), "/project/x/a");
  EXPECT_EQ(config.data.train.targets, "/project/b");
  EXPECT_FALSE(config.seed);
  EXPECT_EQ(config.optimizer.options, Options({{"lr", 1e-3}}));
  EXPECT_EQ(config.loss.at(0).type + "+" + config.loss.at(1).type, "cross_entropy+dice");
  EXPECT_EQ(parse("  task: regression").loss.at(0).type, "l1");
  EXPECT_THAT([] { parse_config("seed: 1", "c.yaml"); }, Refuses("c.yaml:1", "data.train"));
}

TEST(Config, ValuesAreReadByTheirKeysType) {
  const Config config = parse(
      "  shuffle: Off\r\n  val: none\r\nseed: 18446744073709551615\r\ndevice: CUDA:1\r\nfusion: {enabled: 'no'}\r\n"
      "precision: {dtype: BF16, policy: {upsample: FallThrough}}\r\nmodel: {norm: None, upsample: bilinear}\r\n"
      "optimizer: {type: AdamW, lr: '3E-4'}\r\ntrain: {steps: 1e3, batch_size: \"8\", checkpoint_every: 1_000}\r\n");
  EXPECT_FALSE(config.data.shuffle || config.fusion.enabled);
  EXPECT_EQ(std::get<double>(config.data.val), 0);
  EXPECT_EQ(config.seed, UINT64_MAX);
  EXPECT_THAT((std::vector{config.device, config.precision.dtype, config.precision.policy.at("upsample"),
                           unet(config).norm, unet(config).upsample, config.optimizer.type}),
              ElementsAre("cuda:1", "bfloat16", "fallthrough", "none", "linear", "adamw"));
  EXPECT_EQ(config.optimizer.options.number("lr"), 3e-4);
  EXPECT_THAT((std::vector{config.train.steps, config.train.batch_size, config.train.checkpoint_every}),
              ElementsAre(1000, 8, 1000));
  EXPECT_EQ(parse_config("\xef\xbb\xbfseed: 4\rdata: {train: {images: a, targets: b}}", "c.yaml").seed, 4);
}

TEST(Config, AnchorsAndMergeKeysWork) {
  const Config config =
      parse("x-a: &a {steps: 5, batch_size: 2}\nx-b: &b {steps: 6, patience: 3}\ntrain: {batch_size: 4, <<: [*a, *b]}");
  EXPECT_EQ(config.train.steps, 5);
  EXPECT_EQ(config.train.batch_size, 4);
  EXPECT_EQ(config.train.patience, 3);
}

TEST(Config, FaultsNameTheirLineAndCause) {
  const std::vector<std::array<const char*, 2>> cases = {
      {"train: {batchsize: 4}", "unknown key 'train.batchsize'; the nearest is 'train.batch_size'"},
      {"train: {learning_rate: 4}", "the nearest is 'optimizer.lr'"},
      {"steps: 4", "the nearest is 'train.steps'"},
      {"train.steps: 4", "inside one another"},
      {"  train: {}", "duplicate key 'train', first given at /project/x/config.yaml:2"},
      {"train: {steps: -2}", "train.steps must be a whole number from 1 up, not '-2'"},
      {"train: {steps: 2.5}", "not '2.5'"},
      {"train: {steps: }", "not empty"},
      {"model: {norm: }", "not empty"},
      {"train: 5", "must be a map"},
      {"optimizer: {lr: .nan}", "optimizer.lr must be"},
      {"optimizer: {lr: inf}", "optimizer.lr must be"},
      {"optimizer: {momentum: 0.9}", "optimizer.momentum does not apply"},
      {"optimizer: {betas: [0.9, 1]}", "[0, 1)"},
      {"optimizer: {type: sgd, nesterov: true}", "needs a momentum"},
      {"model: {dims: 3, upsample: cubic}", "cubic in 3-D"},
      {"deterministic: -1", "true or false"},
      {"device: cuda:x", "cuda, xla or a registered type"},
      {"precision: {policy: {conv: low}}", "fallthrough"},
      {"train: {micro_batch_size: 3}", "must divide"},
      {"train: {steps: 3, epochs: 3}", "keep one"},
      {"loss: {focal: {gama: 1}}", "loss.focal.gamma"},
      {"loss: {dice: 0}", "weight is above 0"},
      {"loss: [dice, Dice]", "twice"},
      {"  patch: [8, 8, 8]", "model.dims is 2"},
      {"  classes: [0, 1, 1]", "has 1 twice"},
      {"  classes: [0, {values: [1, 0]}]", "has 0 twice"},
      {"  ignore: {values: []}", "data.ignore must be"},
      {"  normalize: {mean: 1, std: 0}", "std > 0"},
      {"  normalize: {mean: [1, 2], std: [1, 2, 3]}", "data.normalize must be"},
      {"  normalize: {clip: [2, 1]}", "data.normalize must be"},
      {"  spacing: [1, 1, 1]", "2 axes"},
      {"  val: {images: a/{id}.png}", "put a pattern in quotes"},
      {"  val: {images: v}", "data.val must be given as"},
      {"seed: [1", "not valid YAML"},
      {"seed: &s [*s]", "its own anchor"},
      {"--- {seed: 1}", "second YAML document"}};
  for (const auto& [text, message] : cases)
    EXPECT_THAT(parsing(text), Refuses("/project/x/config.yaml:3: ", message)) << text;
  EXPECT_THAT(parsing("seed: x\ndevice: 1 2"), Refuses(":3: seed", ":4: device"));
}

TEST(Config, LimitsRefuseDeepNestingAndAliasBombs) {
  EXPECT_THAT(parsing("seed: " + std::string(5000, '[') + std::string(5000, ']')), Refuses("levels deep"));
  EXPECT_THAT(parsing(std::string(300000, '#')), Refuses("limit"));
  std::string bomb = "x-0: &0 [a, a]\n", tower = bomb;
  for (int i = 1; i < 60; ++i) {
    const std::string head = "x-" + std::to_string(i) + ": &" + std::to_string(i), alias = "*" + std::to_string(i - 1);
    bomb.append(head).append(" [").append(alias).append(", ").append(alias).append("]\n");
    tower.append(head).append(" [").append(alias).append("]\n");
  }
  EXPECT_THAT(parsing(bomb), Refuses("aliases"));
  EXPECT_THAT(parsing(tower), Refuses("levels deep"));
}

TEST(Config, OverridesMergeByKey) {
  const Config config = parse("optimizer: sgd\nloss: {dice: 2, focal: {gamma: 3}}\ntrain: {steps: 7}",
                              {"optimizer.momentum=0.5", "loss.dice=null", "loss.focal.weight=4", "train.epochs=2",
                               "model.channels=[4, 8]", "data.train.images=my #1: x"});
  EXPECT_EQ(config.optimizer.type, "sgd");
  EXPECT_EQ(config.optimizer.options, Options({{"lr", 1e-3}, {"momentum", 0.5}}));
  ASSERT_EQ(config.loss.size(), 1);
  EXPECT_EQ(config.loss[0].weight, 4);
  EXPECT_EQ(config.loss[0].options, Options({{"gamma", 3}}));
  EXPECT_EQ(config.train.epochs, 2);
  EXPECT_THAT(unet(config).channels, ElementsAre(4, 8));
  EXPECT_EQ(config.data.train.images.at(0), std::filesystem::current_path() / "my #1: x");
  EXPECT_EQ(config.data.train.targets, "/project/b");
  for (const char* wrong : {"seed", "=1", "a..b=1", "train.step=1", "model.channels=[1"})
    EXPECT_THAT(parsing("", {wrong}), Refuses("command line")) << wrong;
}

TEST(Config, NullRemovesEntriesAndResetsSections) {
  const Config config = parse("optimizer: {eps: 1}\nprecision: {policy: {conv: lower, add: lower}}\ntrain: {steps: 7}",
                              {"optimizer.eps=null", "precision.policy.conv=null", "train=null"});
  EXPECT_FALSE(config.optimizer.options.has("eps"));
  EXPECT_THAT(config.precision.policy, ElementsAre(testing::Key("add")));
  EXPECT_EQ(config.train.steps, TrainConfig().steps);
}

TEST(Config, LossTermsAreInTheOrderOfTheirNames) {
  EXPECT_EQ(to_yaml(parse("loss: [focal, dice]")), to_yaml(parse("loss: [dice, focal]")));
  EXPECT_EQ(parse("loss: [focal, dice]").loss.at(0).type, "dice");
}

TEST(Config, ATildeIsTheHomeFolder) {
  ::setenv("HOME", "/made-up/user", 1);
  EXPECT_EQ(parse("model: {init_from: ~/w}").model.init_from, "/made-up/user/w");
}

TEST(Config, PluginTypesKeepTheirOptionsAndOrigin) {
  const Config config = parse(
      "model: {type: Mine, dims: 3, depth: 4, channels: [1, 2], mode: '7', wide: yes}\n"
      "optimizer: {type: lion, beta: 0.5}\nloss: {type: edge, weight: 2, side: left}");
  EXPECT_EQ(model_options(config.model),
            Options({{"dims", 3}, {"depth", 4}, {"channels", Shape{1, 2}}, {"mode", "7"}, {"wide", true}}));
  EXPECT_EQ(config.optimizer.options, Options({{"lr", 1e-3}, {"beta", 0.5}}));
  EXPECT_EQ(config.where("optimizer"), "/project/x/config.yaml:4: optimizer");
  EXPECT_EQ(config.loss.at(0).options, Options({{"side", "left"}}));
  EXPECT_EQ(config.where("loss.edge"), "/project/x/config.yaml:5: loss.edge");
  EXPECT_EQ(model_options(validated(config).model), model_options(config.model));
  const Options own = model_options(parse("model: {activation: {type: snake, a: 2}}").model);
  EXPECT_EQ(own.text("activation"), "snake");
  EXPECT_EQ(own.number("activation.a"), 2);
}

TEST(Config, ResolvedTextRoundTripsExactly) {
  Config config = parse(
      "  val: {images: \"q\\\"\\\\ \\n#ü\", targets: 'null'}\n  classes: {'a: b': [1, 2, 3], 'null': 7}\n  ignore: "
      "255\n"
      "plugins: p.so\nloss: {cross_entropy: {class_weights: [0.1, 1e-30]}}\ntrain: {epochs: 3}\noptimizer: {amsgrad: "
      "on}");
  RandomStream random(0, "doubles");
  for (int i = 0; i < 20; ++i) {
    config.data.threshold = std::bit_cast<double>(random.bits64() & ~(uint64_t{1} << 52));
    const Config again = parse_config(to_yaml(config), "/elsewhere/config.yaml");
    EXPECT_EQ(again.data.threshold, config.data.threshold);
    EXPECT_EQ(again.data.classes, config.data.classes);
    EXPECT_EQ(std::get<Folders>(again.data.val).images.at(0), "/project/x/q\"\\ \n#ü");
    EXPECT_EQ(to_yaml(again), to_yaml(config));
  }
}

TEST(Config, DataKeysHaveSeveralFormsAndRoundTrip) {
  const Config given = parse(
      "  classes: {a: 0, b: {values: [1, [1, 2, 3]]}}\n  ignore: {values: [8, 9]}\n  spacing: 1.5\n  nodata: .NaN\n"
      "  normalize: [CT, {mean: [1, 2], std: 4, clip: [-1, 7]}]\n  axes: stored\n  slices: yes\n  mask_channel: 0",
      {"data.train.images=['/{id}/a.png', '/{id}/b.png']", "data.train.scored={id}/*.gif", "data.group_by=[a-z]+"});
  for (const DataConfig& d : {given.data, Config(parse_config(to_yaml(given), "/elsewhere/config.yaml")).data}) {
    EXPECT_THAT(d.train.images, ElementsAre("/{id}/a.png", "/{id}/b.png"));
    EXPECT_EQ(d.train.scored, std::filesystem::current_path() / "{id}/*.gif");
    EXPECT_EQ(d.classes.at(1), (ClassEntry{{1, Color{1, 2, 3}}, "b"}));
    EXPECT_TRUE((d.ignore == std::vector<MaskValue>{8, 9}));
    EXPECT_EQ(d.spacing, (std::vector{1.5, 1.5}));
    EXPECT_TRUE(std::isnan(d.nodata.value_or(0)) && d.axes == Axes::Stored && d.slices && d.mask_channel == 0);
    EXPECT_EQ(d.group_by, "[a-z]+");
    const std::array<double, 2> clip = {-1, 7};
    EXPECT_THAT(d.normalize, ElementsAre(ChannelNormalization{Normalization::Ct},
                                         ChannelNormalization{Normalization::Fixed, 1, 4, clip},
                                         ChannelNormalization{Normalization::Fixed, 2, 4, clip}));
  }
  const DataConfig words = Config(validated(parse("  spacing: auto\n  nodata: null\n  normalize: ImageNet"))).data;
  EXPECT_TRUE(words.spacing == std::vector<double>() && !words.file_nodata && !words.nodata);
  EXPECT_THAT(words.normalize, ElementsAre(ChannelNormalization{Normalization::ImageNet}));
  const DataConfig fitted =
      Config(validated(parse("  normalize: [auto, {least_std: 2, background: -1, border: true}]"))).data;
  EXPECT_THAT(fitted.normalize,
              ElementsAre(ChannelNormalization(), ChannelNormalization{Normalization::ZScore, 0, 1, {}, 2, -1, true}));
}

TEST(Config, ModelKeysAndGroupsRoundTrip) {
  const Config given = parse(
      "model: {strides: [[1, '2'], 2, 3], kernels: Auto}\n"
      "optimizer: {groups: [{match: '*.bias', weight_decay: 0}, {match: a, lr_scale: 1e-2, frozen: yes}]}");
  for (const Config& c : {given, Config(validated(given))}) {
    EXPECT_THAT(unet(c).strides, ElementsAre(Shape{1, 2}, Shape{2}, Shape{3}));
    EXPECT_TRUE(unet(c).kernels.empty());
    EXPECT_THAT(c.optimizer.groups, ElementsAre(testing::FieldsAre("*.bias", 1, 0, false),
                                                testing::FieldsAre("a", 0.01, std::nullopt, true)));
  }
  const auto weights = [](const std::string& value) {
    return validated(parse("model: {type: resnet_unet, encoder_weights: " + value + "}")).model.encoder_weights;
  };
  EXPECT_EQ(weights("ImageNet"), "imagenet");
  EXPECT_EQ(weights("./imagenet"), "/project/x/imagenet");
  EXPECT_EQ(model_options(parse("model: resnet_unet").model), Options({{"dims", 2}, {"encoder", "resnet18"}}));
  for (const char* wrong : {"model: {strides: 2}", "model: {strides: [[2, [2]]]}", "model: {kernels: [0]}",
                            "model: {init_parts: [encoder]}", "model: {type: resnet_unet, channels: [4]}",
                            "model: {type: resnet_unet, depth: 4}", "model: {add_input: true}",
                            "optimizer: {groups: [{frozen: true}]}", "optimizer: {groups: [{match: a, lr: 1}]}"}) {
    EXPECT_THAT(parsing(wrong), Refuses("config.yaml:3: ")) << wrong;
  }
}

TEST(Config, DifferencesNameKeysAndBothValues) {
  std::vector<std::string> found;
  for (const ConfigDifference& d :
       differences(parse(""), parse("optimizer: {lr: 1.0001e-3, eps: 1}\nloss: {dice: 1, cross_entropy: 1}"))) {
    found.push_back(d.key + " " + d.first + " " + d.second);
  }
  EXPECT_THAT(found, ElementsAre("optimizer.eps unset 1", "optimizer.lr 0.001 0.0010001"));
}

TEST(Config, OneMadeInCodeIsCheckedToo) {
  Config config;
  config.data.train = {"a", "b"};
  config.optimizer = {{"sgd"}};
  EXPECT_EQ(Config(validated(config)).data.train.images.at(0), std::filesystem::current_path() / "a");
  EXPECT_EQ(validated(config).optimizer.options.number("lr"), 1e-3);
  config.optimizer.options.set("momentun", 0.9);
  EXPECT_THAT([&] { validated(config); }, Refuses("optimizer.momentun", "optimizer.momentum"));
  config.model.options.set("dropout", NAN);
  EXPECT_THAT([&] { validated(config); }, Refuses("model.dropout"));
}

TEST(Config, AgreesWithTheModelOnEveryDefaultAndLimit) {
  const Options defaults = model_options(parse("").model);
  for (const option::Row& row : *models().table("unet")) {
    if (row.name.ends_with("_channels")) continue;  // The data decides them.
    EXPECT_TRUE(defaults.values().at(row.name) == row.variable.get()) << row.name;
  }
  for (const size_t levels : {1, 16, 17}) {
    Config config = parse("");
    config.model.options.set("channels", std::vector<double>(levels, 1));
    if (levels <= 16) {
      EXPECT_EQ(models().at("unet")(model_options(validated(config).model))->total_stride(), 1 << (levels - 1));
    } else {
      EXPECT_THAT([&] { validated(config); }, Refuses("1 to 16 whole numbers"));
      EXPECT_THAT([&] { UNet({.channels = std::vector<int64_t>(levels, 1)}); }, Refuses("1 to 16 whole numbers"));
    }
  }
}

using ConfigFiles = ScratchTest;

TEST_F(ConfigFiles, ExtendsMergesMapsReplacesListsAndKeepsEachFilesFolder) {
  put("base/a.yaml",
      "data: {train: {images: i, targets: t}}\nmodel: {channels: [1, 2, 3], norm: group}\ntrain: {epochs: 3}");
  const Config config = load_config(
      put("b.yaml", "extends: base/a.yaml\nmodel: {channels: [9]}\ndata: {train: {targets: u}}\ntrain: {steps: 4}"));
  EXPECT_EQ(config.data.train.images.at(0), root / "base/i");
  EXPECT_EQ(config.data.train.targets, root / "u");
  EXPECT_THAT(unet(config).channels, ElementsAre(9));
  EXPECT_THAT(config.where("model.norm"), testing::EndsWith("a.yaml:2: model.norm"));
  EXPECT_FALSE(config.train.epochs);
}

TEST_F(ConfigFiles, ExtendsMayGoSixteenFilesDeep) {
  put("0.yaml", "data: {train: {images: i, targets: t}}");
  for (int i = 1; i <= 17; ++i) put(std::to_string(i) + ".yaml", "extends: " + std::to_string(i - 1) + ".yaml");
  EXPECT_EQ(Config(load_config(root / "16.yaml")).data.train.images.at(0), root / "i");
  EXPECT_THAT([&] { load_config(root / "17.yaml"); }, Refuses("16 files deep"));
}

TEST_F(ConfigFiles, CyclesAndMissingFilesAreRefused) {
  put("a.yaml", "extends: b.yaml");
  EXPECT_THAT([&] { load_config(root / "a.yaml"); }, Refuses("a.yaml:1", "b.yaml"));
  EXPECT_THAT([&] { load_config(put("b.yaml", "extends: ./a.yaml")); }, Refuses("cycle"));
  EXPECT_THAT([&] { load_config(root / "c.yaml"); }, Refuses("c.yaml"));
  EXPECT_THAT([&] { load_config(root); }, Refuses("cannot be read"));
}

}  // namespace
}  // namespace tapeline
