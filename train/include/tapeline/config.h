// The settings of a training run, named as in docs/config.md. An empty optional or path is `auto` or `null`.
#pragma once

#include <tapeline/autocast.h>
#include <tapeline/device.h>
#include <tapeline/options.h>
#include <tapeline/yaml.h>

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#pragma GCC visibility push(default)

namespace tapeline {

namespace config {
class Table;
}

/// Something built in or registered by a plugin, which YAML gives as `name` or `{type: name, option: value}`.
struct Component {
  std::string type;
  Options options;
};

struct GradScalerConfig {
  std::optional<bool> enabled;  ///< auto: on for float16
  double init_scale = 65536;
  double growth_factor = 2;
  double backoff_factor = 0.5;
  int64_t growth_interval = 2000;
  double min_scale = 0x1p-14;
};

struct PrecisionConfig {
  std::string dtype = "float32";              ///< float32 | bfloat16 | float16 | mixed
  std::map<std::string, std::string> policy;  ///< op name -> lower | float32 | promote | fallthrough
  GradScalerConfig grad_scaler;
};

struct FusionConfig {
  bool enabled = true;
  bool emulate_precision_casts = true;
};

struct ModelConfig : Component {
  ModelConfig() : Component{"unet"} {}

  int64_t dims = 2;
  std::optional<int64_t> in_channels;
  std::optional<int64_t> out_channels;
  std::filesystem::path init_from;
  /// If not empty, only these parts start from `init_from`: each one's name in the model, and in the file.
  std::map<std::string, std::string> init_parts;
  /// A safetensors file, or an entry of `pretrained_encoders()`.
  std::filesystem::path encoder_weights;
};

inline constexpr int64_t kMaxFolds = 1000;

/// One round of a cross-validation.
struct Fold {
  int64_t folds = 5;
  /// Which is held out, from 0.
  int64_t fold = 0;
};

/// Which of a task's cases are for validation.
struct HoldOut {
  double share = 0.2;
  /// If set, it takes the place of the share.
  std::optional<Fold> fold;
};

struct LossTerm : Component {
  double weight = 1;
};

/// Settings of their own for some parameters.
struct OptimizerGroup {
  /// A glob over parameter names. A parameter belongs to the first group that matches it.
  std::string match;
  double lr_scale = 1;
  /// If empty, the optimizer's own.
  std::optional<double> weight_decay;
  bool frozen = false;
};

struct OptimizerConfig : Component {
  std::vector<OptimizerGroup> groups;
};

struct ScheduleConfig : Component {
  ScheduleConfig() : Component{"constant"} {}

  int64_t warmup_steps = 0;
  double min_lr = 0;
};

struct TrainConfig {
  int64_t steps = 1000;
  /// If set, it takes the place of `steps`.
  std::optional<int64_t> epochs;
  int64_t batch_size = 8;
  std::optional<int64_t> micro_batch_size;
  std::optional<double> clip_grad_norm;
  std::optional<double> ema_decay;
  std::optional<int64_t> validate_every;
  int64_t checkpoint_every = 100;
  std::optional<int64_t> patience;
};

/// The sections that are the same for every task.
struct TrainerConfig {
  /// If empty, 0, or a fresh seed when not `deterministic`.
  std::optional<uint64_t> seed;
  std::string device = "cpu";  ///< A type, or type:N
  bool deterministic = true;
  bool portable_bits = false;
  std::vector<std::filesystem::path> plugins;
  PrecisionConfig precision;
  FusionConfig fusion;
  ModelConfig model;
  /// Empty for the task's default, which `validated` fills in.
  std::vector<LossTerm> loss;
  OptimizerConfig optimizer = {{"adamw", {{"lr", 1e-3}}}};
  ScheduleConfig schedule;
  TrainConfig train;

  /// Each key that was given, as it was written and where.
  std::map<std::string, config::YamlNode> origins;
  /// The start of an error message about a key: "config.yaml:4: train.steps", or the key alone if it was not given.
  std::string where(const std::string& key) const;
};

struct RunConfig : TrainerConfig {
  /// `data.task`, an entry of `tasks()`.
  std::string task = "segmentation";
  /// The sections that the task reads: the rest of `data`, and any others of its own.
  config::YamlNode task_settings{.kind = config::YamlNode::Map};
};

/// Reads and validates a YAML file, with the files that it extends below it and `key.path=value` overrides on top.
/// A folder stands for its config.yaml. Throws InputError, with a line for each fault that starts with file:line.
/// It loads no plugin, so the keys of what is not registered yet are checked when the run starts.
RunConfig load_config(const std::filesystem::path& path, const std::vector<std::string>& overrides = {});

/// The same for text, as if it were read from `file`.
RunConfig parse_config(std::string_view yaml, const std::filesystem::path& file,
                       const std::vector<std::string>& overrides = {});

/// Checks a config made in C++ as a file's would be, makes its paths absolute, and fills in defaults.
RunConfig validated(const RunConfig& config);

/// Every setting. Loading the text gives the same config, bit for bit.
std::string to_yaml(const RunConfig& config);

/// Every setting as key -> YAML text: "optimizer.lr" -> "0.001", "loss.dice.weight" -> "1".
std::map<std::string, std::string> flatten(const RunConfig& config);

struct ConfigDifference {
  std::string key;
  std::string first;  ///< "unset" where that config lacks the key.
  std::string second;
};
std::vector<ConfigDifference> differences(const RunConfig& first, const RunConfig& second);
/// A line for each, as "  optimizer.lr: 0.001 -> 0.01".
std::string describe(const std::vector<ConfigDifference>& differences);

/// What the registered model is built from: `dims`, the channel counts that are set, and the type's own options.
/// An activation's options appear as "activation.NAME".
Options model_options(const ModelConfig& model);

/// What a `precision` section means on a device. The dtype is set unless autocast is off.
AutocastOptions autocast_options(const PrecisionConfig& precision, const Device& device);

/// A Markdown table of every key under the default task, with its values, default and meaning.
std::string config_reference();

}  // namespace tapeline

#pragma GCC visibility pop
