#include <tapeline/check.h>
#include <tapeline/files.h>
#include <tapeline/text.h>

#include <numeric>
#include <set>
#include <utility>

#include "train/config/layers.h"
#include "train/config/schema.h"
#include "train/config/task_rules.h"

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

/// Fills a Config from a tree, and gathers what is wrong with it.
class Reader {
 public:
  Config read(YamlNode root) {
    choose_types(root);
    settings_ = schema(config_);
    for (const Setting& setting : settings_) {
      for (std::string key = setting.key; setting.applies && key.find('.') != std::string::npos;) {
        key.resize(key.rfind('.'));
        sections_.insert(key);
      }
    }
    sections_.insert("loss");
    for (const YamlNode& entry : root.children) read_entry(entry, "");
    if (faults_.empty()) {
      finish(root.origin);
      check_model_and_training();
      check_portable_bits();
      check_data();
    }
    if (!faults_.empty()) throw InputError(join(faults_, "\n", kMaxFaults));
    return config_;
  }

 private:
  /// Reads what decides which settings there are.
  void choose_types(YamlNode& root) {
    for (const Setting& setting : schema(config_)) {
      if (setting.key != "model.type" && setting.key != "optimizer.type" && setting.key != "schedule.type") continue;
      YamlNode* section = root.find(setting.key.substr(0, setting.key.find('.')));
      if (const YamlNode* type = section != nullptr ? section->find("type") : nullptr) setting.field.read(*type);
    }
    if (YamlNode* data = root.find("data")) {
      YamlNode* val = data->find("val");
      if (val != nullptr && names_fold(*val)) {
        config_.data.val_fold.emplace();
      } else if (val != nullptr && val->kind == YamlNode::Map) {
        config_.data.val = Folders();
      }
      if (val != nullptr && is_null(*val)) {
        val->kind = YamlNode::Scalar;
        val->text = "0";
      }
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

  void read_entry(const YamlNode& node, const std::string& section) {
    if (faults_.size() > kMaxFaults) return;
    const std::string key = section.empty() ? node.key : section + "." + node.key;
    config_.origins[key] = node.origin;
    const auto setting = std::ranges::find_if(settings_, [&](const Setting& s) { return s.applies && s.key == key; });
    Options* open = open_options(config_, section);
    if (node.key.find('.') != std::string::npos) {
      fault(node, fmt::format("write '{}' as keys inside one another; dots are for the command line", node.key));
    } else if (setting != settings_.end()) {
      read_value(node, key, setting->field);
      for (const YamlNode& part : node.children) {
        if (node.kind == YamlNode::Map) config_.origins[key + "." + part.key] = part.origin;
      }
    } else if (sections_.contains(key)) {
      if (node.kind == YamlNode::Map) {
        for (const YamlNode& entry : node.children) read_entry(entry, key);
      } else if (node.kind != YamlNode::Null) {
        fault(node,
              fmt::format("{} must be a map of keys ({}), not {}", key, join(keys_in(key), ", "), describe(node)));
      }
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

  void finish(const std::string& file) {
    Config& c = config_;
    if (c.loss.empty()) c.loss = task_rules(c.data.task).default_loss;

    if (c.data.spacing && c.data.spacing->size() == 1) c.data.spacing->resize(c.model.dims, c.data.spacing->front());

    const auto need_both = [&](const Folders& folders, const std::string& key) {
      if (!folders.source.type.empty()) {
        return require(folders.images.empty() && folders.targets.empty() && folders.scored.empty(), key + ".source",
                       "takes the place of files; give one or the other");
      }
      if (!folders.images.empty() && !folders.targets.empty()) return;
      faults_.push_back(fmt::format("{} must be given as {{images: FOLDER, targets: FOLDER}}",
                                    c.origins.contains(key) ? c.where(key) : file + ": " + key));
    };
    need_both(c.data.train, "data.train");
    if (const auto* val = std::get_if<Folders>(&c.data.val)) need_both(*val, "data.val");
  }

  void check_model_and_training() {
    const Config& c = config_;
    const Options& options = c.optimizer.options;
    require(c.model.upsample != "cubic" || c.model.dims == 2, "model.upsample", "cannot be cubic in 3-D; use linear");
    require(!c.model.add_input || !task_rules(c.data.task).has_masks, "model.add_input",
            "is for data.task: regression");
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
    require(std::ranges::any_of(c.loss, [](const LossTerm& term) { return term.weight > 0; }), "loss",
            "needs a term whose weight is above 0");
    for (const LossTerm& term : c.loss) {
      const bool for_masks =
          term.type == "cross_entropy" || term.type == "dice" || term.type == "focal" || term.type == "bce";
      require(term.weight == 0 || task_rules(c.data.task).has_masks || !for_masks, "loss." + term.type,
              "is for data.task: segmentation");
    }
  }

  void check_portable_bits() {
    const Config& c = config_;
    if (!c.portable_bits) return;
    require(!c.device.starts_with("xla"), "portable_bits", "is for the CPU and CUDA: XLA orders its sums itself");
    require(c.deterministic, "portable_bits", "needs deterministic: true");
    require(c.fusion.emulate_precision_casts || !c.fusion.enabled, "portable_bits",
            "needs fusion.emulate_precision_casts: true, because the devices fuse differently");
  }

  void check_data() {
    const DataConfig& d = config_.data;
    require(d.patch.empty() || d.patch.size() == config_.model.dims, "data.patch",
            fmt::format("has {} sizes, but model.dims is {}", d.patch.size(), config_.model.dims));
    require(d.patch.product() <= 1 << 28, "data.patch", "has more than 2^28 pixels");
    const auto* share = std::get_if<double>(&d.val);
    require(!config_.train.patience || share == nullptr || *share > 0, "train.patience",
            "needs validation, but data.val is 0");
    const Fold fold = d.val_fold.value_or(Fold());
    require(fold.fold < fold.folds, "data.val.fold", fmt::format("counts from 0, so it must be below {}", fold.folds));
    require(!d.threshold || d.classes.size() <= 2, "data.threshold", "makes two classes, but data.classes has more");
    if (!task_rules(d.task).has_masks || task_rules(d.task).has_objects) {
      require(d.classes.empty(), "data.classes", "is for segmentation");
      require(!d.threshold, "data.threshold", "is for segmentation");
    }
    if (!task_rules(d.task).has_masks) {
      require(!d.ignore, "data.ignore", "is for segmentation");
      require(d.foreground_share == 0, "data.foreground_share", "is for segmentation");
    }
    require(!d.slices || config_.model.dims == 2, "data.slices", "is for model.dims: 2");
    require(!d.spacing || d.spacing->empty() || d.spacing->size() == config_.model.dims, "data.spacing",
            fmt::format("needs a length for each of the model's {} axes", config_.model.dims));
    std::set<MaskValue> seen;
    const auto require_new = [&](const MaskValue& first, std::vector<MaskValue> values, const char* key,
                                 const char* fault) {
      values.push_back(first);
      for (const MaskValue& value : values)
        require(seen.insert(value).second, key, fmt::format("has {} {}", to_string(value), fault));
    };
    for (const ClassEntry& entry : d.classes) require_new(entry.value, entry.more_values, "data.classes", "twice");
    if (d.ignore) require_new(*d.ignore, d.more_ignored, "data.ignore", "twice, or it is also one of data.classes");
  }

  void require(bool holds, const std::string& key, const std::string& otherwise) {
    if (!holds) faults_.push_back(config_.where(key) + " " + otherwise);
  }

  void fault(const YamlNode& node, const std::string& message) { faults_.push_back(node.origin + ": " + message); }

  Config config_;
  std::vector<Setting> settings_;
  std::set<std::string> sections_;
  std::vector<std::string> faults_;
};

}  // namespace
}  // namespace config

std::string Config::where(const std::string& key) const {
  const auto found = origins.find(origins.contains(key + ".type") ? key + ".type" : key);
  return found == origins.end() || found->second.empty() ? key : found->second + ": " + key;
}

Config parse_config(std::string_view yaml, const std::filesystem::path& file,
                    const std::vector<std::string>& overrides) {
  return config::Reader().read(config::stack_layers(yaml, file, overrides));
}

Config load_config(const std::filesystem::path& path, const std::vector<std::string>& overrides) {
  std::error_code unknown;
  const std::filesystem::path file = std::filesystem::is_directory(path, unknown) ? path / "config.yaml" : path;
  return parse_config(read_file(file, config::kMaxFileBytes), file, overrides);
}

namespace {

/// A default was written nowhere, and counts as standing where its section does.
void set_origins(config::YamlNode& node, const std::string& key, const Config& config, const std::string& outer) {
  node.origin = config.origins.contains(key) ? config.origins.at(key) : outer;
  for (config::YamlNode& child : node.children)
    set_origins(child, key.empty() ? child.key : key + "." + child.key, config, node.origin);
}

}  // namespace

Config validated(const Config& config) {
  config::YamlNode root =
      config::expanded(config::parse_document(to_yaml(config), "config", std::filesystem::current_path().string()));
  set_origins(root, "", config, "config");
  Config result = config::Reader().read(std::move(root));
  result.origins = config.origins;
  result.train.steps = config.train.steps;
  return result;
}

}  // namespace tapeline
