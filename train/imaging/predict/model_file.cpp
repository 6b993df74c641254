#include "train/imaging/predict/model_file.h"

#include <tapeline/check.h>
#include <tapeline/json.h>
#include <tapeline/op.h>
#include <tapeline/random.h>
#include <tapeline/text.h>

namespace tapeline {
namespace {

constexpr int kFormatVersion = 1;
constexpr const char* kModelKey = "tapeline.model";
constexpr const char* kDataKey = "tapeline.data";

Json options_json(const Options& options) {
  Json json = Json::object();
  for (const auto& [name, value] : options.values()) {
    if (const auto* number = std::get_if<double>(&value)) json[name] = *number;
    if (const auto* numbers = std::get_if<std::vector<double>>(&value)) json[name] = *numbers;
    if (const auto* text = std::get_if<std::string>(&value)) json[name] = *text;
  }
  return json;
}

Options parse_options(const Json& json) {
  Options options;
  for (const auto& item : json.items()) {
    const Json& value = item.value();
    if (value.is_array()) {
      options.set(item.key(), value.get<std::vector<double>>());
    } else if (value.is_string()) {
      options.set(item.key(), value.get<std::string>());
    } else {
      options.set(item.key(), value.get<double>());
    }
  }
  return options;
}

ModelDescription parse_description(const std::map<std::string, std::string>& metadata) {
  if (!metadata.contains(kModelKey) || !metadata.contains(kDataKey)) {
    fail<InputError>("is not a model file of tapeline: give a run's model.safetensors or best.safetensors");
  }
  try {
    const Json json = parse_json(metadata.at(kModelKey));
    require_format(json, kFormatVersion);
    return {json.at("type").get<std::string>(), parse_options(json.at("options")),
            DataSpec::from_text(metadata.at(kDataKey)), json.at("plugins").get<std::vector<std::string>>(),
            json.at("deterministic").get<bool>()};
  } catch (const Json::exception& error) {
    fail<InputError>("its description of the model is damaged: {}", error.what());
  }
}

void require_registered(const ModelDescription& description) {
  std::string missing;
  if (!models().has(description.type)) {
    missing = fmt::format("the model '{}'", description.type);
  } else if (description.type == "unet" && description.options.has("activation") &&
             !has_op(description.options.text("activation"))) {
    missing = fmt::format("the op '{}'", description.options.text("activation"));
  }
  if (missing.empty()) return;
  fail<InputError>("needs {}, which is not built in: give its library with --plugin{}", missing,
                   description.plugins.empty() ? "" : " (it was trained with " + join(description.plugins, ", ") + ")");
}

}  // namespace

void save_model(const std::filesystem::path& file, const ModelDescription& description, const NamedTensors& weights) {
  const Json json = {{"format_version", kFormatVersion},
                     {"type", description.type},
                     {"options", options_json(description.options)},
                     {"plugins", description.plugins},
                     {"deterministic", description.deterministic}};
  save_safetensors(file, {weights, {{kModelKey, to_text(json)}, {kDataKey, description.data.to_text()}}});
}

LoadedModel load_model(const std::filesystem::path& file) {
  const TensorFile contents = load_safetensors(file);
  try {
    LoadedModel loaded{parse_description(contents.metadata)};
    const ModelDescription& description = loaded.description;
    require_registered(description);
    const Options& options = description.options;
    if (options.number("dims") != description.data.dims ||
        options.number("in_channels") != static_cast<double>(description.data.in_channels) ||
        options.number("out_channels") != static_cast<double>(description.data.out_channels())) {
      fail<InputError>("its descriptions of the model and of the data disagree");
    }
    const RandomScope keeps_callers_stream(RandomStream(0, "overwritten"));
    loaded.model = models().at(description.type)(options);
    loaded.model->load_state_dict(contents.tensors);
    loaded.model->eval();
    return loaded;
  } catch (const InputError& error) {
    fail<InputError>("{}: {}", file.string(), error.what());
  }
}

}  // namespace tapeline
