// A config from its layers: the files that it extends, the run that it starts from, and overrides.
#include <tapeline/check.h>
#include <tapeline/files.h>

#include "train/config/schema.h"

namespace tapeline::config {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxExtends = 16;

/// Brings `name`, `{type: name}`, lists of those, and `{name: weight}` to the last form.
void name_losses(YamlNode& loss) {
  std::vector<YamlNode> terms =
      loss.kind == YamlNode::Scalar || loss.find("type") != nullptr ? std::vector{loss} : loss.children;
  const bool keyed = loss.kind == YamlNode::Map && loss.find("type") == nullptr;
  loss.kind = YamlNode::Map;
  loss.children.clear();
  for (YamlNode& term : terms) {
    YamlNode name = word(term.key);
    if (const YamlNode* type = term.find("type")) {
      name = *type;
      term.erase("type");
    } else if (!keyed) {
      name = term;
      term.kind = YamlNode::Map;
    }
    if (!typed(&term.key, option::registered(losses().names())).read(name) || term.key == "type") {
      fail<InputError>("{}: {} is not the name of a loss", term.origin, describe(name));
    }
    if (loss.find(term.key) != nullptr) fail<InputError>("{}: the loss '{}' is given twice", term.origin, term.key);
    loss.children.push_back(std::move(term));
  }
}

void expand(YamlNode& node, const std::string& key) {
  if (key == "loss" && node.kind != YamlNode::Null) name_losses(node);
  if (node.kind == YamlNode::Scalar && !short_form_key(key).empty()) node = node.wrapped(short_form_key(key));
  if (node.kind != YamlNode::Map) return;
  for (YamlNode& child : node.children) expand(child, key.empty() ? child.key : key + "." + child.key);
}

void lay_over(YamlNode& base, YamlNode layer) {
  // The run's length is one setting with two names.
  YamlNode* train = layer.find("train");
  if (YamlNode* earlier = base.find("train"); train != nullptr && earlier != nullptr) {
    const YamlNode* epochs = train->find("epochs");
    if (train->find("steps") != nullptr) earlier->erase("epochs");
    if (epochs != nullptr && epochs->kind != YamlNode::Null) earlier->erase("steps");
  }
  // Folds and folders replace each other, as a share does either.
  YamlNode* data = layer.find("data");
  if (YamlNode* earlier = base.find("data"); data != nullptr && earlier != nullptr) {
    const YamlNode *val = data->find("val"), *before = earlier->find("val");
    if (val != nullptr && before != nullptr && names_fold(val) != names_fold(before)) earlier->erase("val");
  }
  // Terms merge under their proper names; `loss: name` replaces them all.
  if (YamlNode* loss = layer.find("loss");
      loss != nullptr && loss->kind == YamlNode::Map && loss->find("type") == nullptr) {
    name_losses(*loss);
  } else if (loss != nullptr) {
    base.erase("loss");
  }
  merge(base, std::move(layer));
  expand(base, "");
}

YamlNode read_layers(std::string_view yaml, const fs::path& file, std::vector<fs::path> chain) {
  std::error_code unresolved;
  const fs::path absolute = fs::absolute(file, unresolved);
  chain.push_back(fs::weakly_canonical(absolute, unresolved));
  YamlNode root =
      parse_document(yaml, file.string(), fs::weakly_canonical(absolute.parent_path(), unresolved).string());
  if (root.kind != YamlNode::Map) {
    fail<InputError>("{}:1: a config is a map of settings such as `data:`, but this is {}", file.string(),
                     describe(root));
  }
  YamlNode base{.kind = YamlNode::Map, .origin = root.origin};
  if (const YamlNode* extends = root.find("extends"); extends != nullptr && extends->kind != YamlNode::Null) {
    fs::path parent;
    if (!path(parent).read(*extends)) fail<InputError>("{}: extends must be a path", extends->origin);
    if (std::ranges::count(chain, fs::weakly_canonical(parent, unresolved)) > 0) {
      fail<InputError>("{}: extends forms a cycle through {}", extends->origin, parent.string());
    }
    if (chain.size() > kMaxExtends)
      fail<InputError>("{}: extends goes more than {} files deep", extends->origin, kMaxExtends);
    if (!fs::is_regular_file(parent, unresolved)) {
      fail<InputError>("{}: extends {}, which is not a file", extends->origin, parent.string());
    }
    base = read_layers(read_file(parent, kMaxFileBytes), parent, chain);
  }
  std::erase_if(root.children,
                [](const YamlNode& entry) { return entry.key == "extends" || entry.key.starts_with("x-"); });
  base.origin = root.origin;
  lay_over(base, std::move(root));
  return base;
}

/// Takes the model settings that are not given from the run that `model.init_from` names. A run's own config gives them
/// all, and so does not depend on that folder.
void inherit_model_settings(YamlNode& root) {
  YamlNode* model = root.find("model");
  const YamlNode* init_from = model != nullptr ? model->find("init_from") : nullptr;
  fs::path run;
  if (init_from == nullptr || is_null(*init_from) || !path(run).read(*init_from)) return;
  const fs::path file = run / "config.yaml";
  if (std::error_code unknown; !fs::is_regular_file(file, unknown)) return;

  YamlNode source = read_layers(read_file(file, kMaxFileBytes), file, {});
  YamlNode* inherited = source.find("model");
  if (inherited == nullptr) return;
  const YamlNode *own_type = model->find("type"), *type = inherited->find("type");
  if (own_type != nullptr && !is_word(*own_type, type != nullptr ? type->text : "unet")) return;
  // These follow from the new data, or say where that run's own weights came from.
  for (const char* key : {"in_channels", "out_channels", "encoder_weights", "init_parts"}) inherited->erase(key);
  const YamlNode *task = root.at("data.task"), *task_before = source.at("data.task");
  if (task == nullptr || task_before == nullptr || !is_word(*task, task_before->text)) inherited->erase("add_input");
  for (const YamlNode& setting : inherited->children) {
    if (model->find(setting.key) == nullptr) model->children.push_back(setting);
  }
}

}  // namespace

YamlNode stack_layers(std::string_view yaml, const fs::path& file, const std::vector<std::string>& overrides) {
  YamlNode root = read_layers(yaml, file, {});
  for (const std::string& assignment : overrides) {
    YamlNode layer = parse_override(assignment);
    if (layer.find("extends") != nullptr) fail<InputError>("{}: extends can be set only in a file", layer.origin);
    lay_over(root, std::move(layer));
  }
  inherit_model_settings(root);
  return root;
}

bool names_fold(const YamlNode* val) {
  return val != nullptr && (val->at("folds") != nullptr || val->at("fold") != nullptr);
}

YamlNode expanded(YamlNode root) {
  expand(root, "");
  return root;
}

}  // namespace tapeline::config
