// From a tree of YAML to a checked config.
#include <tapeline/check.h>
#include <tapeline/files.h>
#include <tapeline/text.h>

#include <numeric>
#include <set>
#include <utility>

#include "train/config/schema.h"

namespace tapeline {
namespace config {
namespace {

constexpr size_t kMaxFaults = 20;
constexpr size_t kMaxLosses = 32;

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      diagonal = std::exchange(row[j], std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter != b[j - 1])}));
    }
  }
  return row.back();
}

std::string last_part(const std::string& key) { return key.substr(key.rfind('.') + 1); }

/// The sections of a tree that are not the trainer's.
YamlNode task_sections(YamlNode root) {
  RunConfig any;
  for (const Setting& setting : schema(any, nullptr, {})) {
    if (setting.key != "data.task") root.erase(setting.key.substr(0, setting.key.find('.')));
  }
  root.erase("loss");
  if (YamlNode* data = root.find("data")) data->erase("task");
  return root;
}

/// Fills a config and its task from a tree, and gathers what is wrong with it.
class Reader {
 public:
  RunConfig read(YamlNode root) {
    choose_types(root);
    config_.task_settings = task_sections(root);
    if (tasks().has(config_.task)) task_ = tasks().at(config_.task)();
    settings_ = schema(config_, task_.get(), root);
    config_.origins[""] = {.origin = root.origin};
    sections_.insert("loss");
    read_all(root);
    if (faults_.empty()) {
      finish();
      check_training();
      check_portable_bits();
      if (task_) task_->check(config_, faults_);
    }
    fail_on_faults();
    return config_;
  }

  /// Only the task's keys, each by itself.
  void read_task_keys(const YamlNode& root, Task& task) {
    Table table;
    table.section("data");
    task.declare(table, root);
    settings_ = std::move(table.settings);
    sections_.insert("data");
    read_all(root);
    fail_on_faults();
  }

  std::unique_ptr<Task> task_;

 private:
  /// Reads what decides which settings there are.
  void choose_types(YamlNode& root) {
    for (const Setting& setting : schema(config_, nullptr, root)) {
      if (setting.key != "data.task" && !setting.key.ends_with(".type")) continue;
      if (const YamlNode* type = root.at(setting.key)) setting.field.read(*type);
    }
    if (YamlNode* loss = root.find("loss")) {
      std::erase_if(loss->children, [](const YamlNode& term) { return term.kind == YamlNode::Null; });
      if (loss->children.size() > kMaxLosses)
        fail<InputError>("{}: loss has more than {} terms", loss->origin, kMaxLosses);
      // By name, so that the order in which they were typed does not change the sum's rounding.
      std::set<std::string> names;
      for (const YamlNode& term : loss->children) names.insert(term.key);
      for (const std::string& name : names) config_.loss.push_back({{name}});
    }
  }

  void read_all(const YamlNode& root) {
    for (const Setting& setting : settings_) {
      for (std::string key = setting.key; setting.applies && key.find('.') != std::string::npos;) {
        key.resize(key.rfind('.'));
        sections_.insert(key);
      }
    }
    for (const YamlNode& entry : root.children) read_entry(entry, "");
  }

  /// A task that is not registered yet keeps its keys unread.
  bool waits_for_task(const std::string& section) const {
    return !task_ && !tasks().has(config_.task) && !config_.task_settings.children.empty() &&
           (section.empty() || section == "data");
  }

  void read_entry(const YamlNode& node, const std::string& section) {
    if (faults_.size() > kMaxFaults) return;
    const std::string key = section.empty() ? node.key : section + "." + node.key;
    config_.origins[key] = node;
    const auto setting = std::ranges::find_if(settings_, [&](const Setting& s) { return s.applies && s.key == key; });
    Options* open = open_options(config_, section);
    if (node.key.find('.') != std::string::npos) {
      fault(node, fmt::format("write '{}' as keys inside one another; dots are for the command line", node.key));
    } else if (setting != settings_.end()) {
      read_value(node, key, setting->field);
      for (const YamlNode& part : node.children) {
        if (node.kind == YamlNode::Map) config_.origins[key + "." + part.key] = part;
      }
    } else if (sections_.contains(key)) {
      if (node.kind == YamlNode::Map) {
        for (const YamlNode& entry : node.children) read_entry(entry, key);
      } else if (node.kind != YamlNode::Null) {
        fault(node,
              fmt::format("{} must be a map of keys ({}), not {}", key, join(keys_in(key), ", "), describe(node)));
      }
    } else if (waits_for_task(section)) {
      return;
    } else if (open != nullptr && is_name(node.key)) {
      read_value(node, key, untyped_option(*open, node.key));
    } else if (std::ranges::count(settings_, key, &Setting::key) == 0) {
      fault(node, fmt::format("unknown key '{}'; the nearest is '{}'", key, nearest_key(key)));
    } else if (node.kind != YamlNode::Null) {
      fault(node, fmt::format("{} does not apply to this type, whose keys are {}", key, join(keys_in(section), ", ")));
    }
  }

  void read_value(const YamlNode& node, const std::string& key, const Field& field) {
    if (!field.read(node)) fault(node, fmt::format("{} must be {}, not {}", key, field.values, describe(node)));
  }

  std::vector<std::string> keys_in(const std::string& section) const {
    std::vector<std::string> names;
    for (const Setting& setting : settings_) {
      if (setting.applies && setting.key.starts_with(section + "."))
        names.push_back(setting.key.substr(section.size() + 1));
    }
    return names;
  }

  /// Finds a misspelt key, one under its usual other name, and one in the wrong section.
  std::string nearest_key(const std::string& key) const {
    static const std::map<std::string, std::string> kOtherNames = {
        {"learning_rate", "lr"}, {"masks", "targets"},  {"labels", "targets"},
        {"patch_size", "patch"}, {"validation", "val"}, {"num_classes", "out_channels"}};
    const std::string typed = lower_case(last_part(key)).substr(0, 64);
    const std::string name = kOtherNames.contains(typed) ? kOtherNames.at(typed) : typed;
    const std::string section = key.substr(0, key.rfind('.') + 1);
    std::set<std::string> known = sections_;
    known.insert("extends");
    for (const Setting& setting : settings_) known.insert(setting.key);
    return *std::ranges::min_element(known, {}, [&](const std::string& other) {
      const std::string other_name = last_part(other);
      const bool part = name.size() > 2 && (other_name.starts_with(name) || name.starts_with(other_name));
      return std::min<size_t>(2 * edit_distance(name, other_name), part ? 4 : 999) +
             (other == section + other_name ? 0 : 3);
    });
  }

  void finish() {
    if (!task_) return;
    const std::vector<LossTerm> usual = task_->default_loss();
    require(config_.loss.empty() || !usual.empty(), "loss", "is given, but the task has a loss of its own");
    if (config_.loss.empty()) config_.loss = usual;
    std::ranges::sort(config_.loss, {}, &LossTerm::type);
  }

  void check_training() {
    const RunConfig& c = config_;
    const Options& options = c.optimizer.options;
    require(c.model.init_parts.empty() || (!c.model.init_from.empty() && c.model.encoder_weights.empty()),
            "model.init_parts", "needs model.init_from, and no model.encoder_weights");
    require(c.train.batch_size % c.train.micro_batch_size.value_or(1) == 0, "train.micro_batch_size",
            fmt::format("must divide train.batch_size, which is {}", c.train.batch_size));
    require(!c.train.epochs || !c.origins.contains("train.steps"), "train.epochs",
            "and train.steps are both given; keep one");
    require(c.optimizer.type != "sgd" || !options.flag("nesterov") ||
                (options.number("momentum", 0) > 0 && options.number("dampening", 0) == 0),
            "optimizer.nesterov", "needs a momentum above 0, and no dampening");
    require(c.schedule.min_lr <= options.number("lr"), "schedule.min_lr", "must not be above optimizer.lr");
    require(c.precision.grad_scaler.min_scale <= c.precision.grad_scaler.init_scale, "precision.grad_scaler.init_scale",
            "must not be below min_scale");
    require(c.loss.empty() || std::ranges::any_of(c.loss, [](const LossTerm& term) { return term.weight > 0; }), "loss",
            "needs a term whose weight is above 0");
  }

  void check_portable_bits() {
    const RunConfig& c = config_;
    if (!c.portable_bits) return;
    require(!c.device.starts_with("xla"), "portable_bits", "is for the CPU and CUDA: XLA orders its sums itself");
    require(c.deterministic, "portable_bits", "needs deterministic: true");
    require(c.fusion.emulate_precision_casts || !c.fusion.enabled, "portable_bits",
            "needs fusion.emulate_precision_casts: true, because the devices fuse differently");
  }

  void fail_on_faults() const {
    if (!faults_.empty()) throw InputError(join(faults_, "\n", kMaxFaults));
  }

  void require(bool holds, const std::string& key, const std::string& otherwise) {
    if (!holds) faults_.push_back(config_.where(key) + " " + otherwise);
  }

  void fault(const YamlNode& node, const std::string& message) { faults_.push_back(node.origin + ": " + message); }

  RunConfig config_;
  std::vector<Setting> settings_;
  std::set<std::string> sections_;
  std::vector<std::string> faults_;
};

/// Tells each node of a config's own text where it was written. A default counts as standing where its section does.
/// An option that was read without its type's table gets its first text and folder back.
void restore_origins(YamlNode& node, const std::string& key, const RunConfig& config, const YamlNode& outer) {
  const auto written = config.origins.find(key);
  if (written != config.origins.end() && node.kind != YamlNode::Map && node.origin.empty()) {
    Options untyped;
    const Field field = untyped_option(untyped, "any");
    if (field.read(written->second) && to_text(field.write().value_or(YamlNode())) == to_text(node))
      node = written->second;
  }
  if (node.origin.empty()) node.origin = written != config.origins.end() ? written->second.origin : outer.origin;
  if (node.folder.empty()) node.folder = outer.folder;
  for (YamlNode& child : node.children)
    restore_origins(child, key.empty() ? child.key : key + "." + child.key, config, node);
}

YamlNode with_origins(YamlNode root, const RunConfig& config) {
  restore_origins(root, "", config, {.origin = "config", .folder = std::filesystem::current_path().string()});
  return root;
}

}  // namespace
}  // namespace config

std::string TrainerConfig::where(const std::string& key) const {
  const auto found = origins.find(origins.contains(key + ".type") ? key + ".type" : key);
  return found == origins.end() || found->second.origin.empty() ? key : found->second.origin + ": " + key;
}

RunConfig parse_config(std::string_view yaml, const std::filesystem::path& file,
                       const std::vector<std::string>& overrides) {
  return config::Reader().read(config::stack_layers(yaml, file, overrides));
}

RunConfig load_config(const std::filesystem::path& path, const std::vector<std::string>& overrides) {
  std::error_code unknown;
  const std::filesystem::path file = std::filesystem::is_directory(path, unknown) ? path / "config.yaml" : path;
  return parse_config(read_file(file, config::kMaxFileBytes), file, overrides);
}

RunConfig validated(const RunConfig& config) {
  RunConfig own = config::with_defaults(config);
  config::YamlNode root = config::expanded(config::tree_of(config::schema(own, nullptr, {})));
  merge(root, config.task_settings);
  config::Reader reader;
  RunConfig result = reader.read(config::with_origins(std::move(root), config));
  if (reader.task_) result.task_settings = settings_of(*reader.task_);
  result.origins = config.origins;
  result.train.steps = config.train.steps;
  return result;
}

std::unique_ptr<Task> read_task(const RunConfig& config) {
  if (!tasks().has(config.task)) {
    fail<InputError>("{} is '{}', but the tasks are {}. Any other needs its plugin", config.where("data.task"),
                     config.task, join(tasks().names(), ", "));
  }
  std::unique_ptr<Task> task = tasks().at(config.task)();
  config::Reader().read_task_keys(config::with_origins(config.task_settings, config), *task);
  return task;
}

config::YamlNode settings_of(Task& task) {
  config::Table table;
  table.section("data");
  task.declare(table, {});
  return config::tree_of(table.settings);
}

}  // namespace tapeline
