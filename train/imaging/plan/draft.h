#pragma once

#include <tapeline/imaging_config.h>
#include <tapeline/unet.h>

namespace tapeline::plan {

/// A config in the making: the settings that the user gave, over choices that each have a reason.
class Draft {
 public:
  /// Throws InputError unless each is of the form `key.path=value`.
  explicit Draft(std::vector<std::string> given = {});

  /// The user's value for a key, or the null that resets its section. Else nothing.
  const config::YamlNode* given(const std::string& key) const;
  /// Whether the key is given or chosen.
  bool has(const std::string& key) const { return given(key) != nullptr || reasons_.contains(key); }
  /// `value` is YAML. It replaces an earlier choice, but not what the user gave.
  void choose(const std::string& key, const std::string& value, const std::string& reason);

  /// Throws InputError as a config file would. `overrides` lie on top of all else.
  Config config(const std::vector<std::string>& overrides = {}) const;
  /// What was chosen or given, with the reasons as comments. Paths below `folder` are relative to it.
  std::string text(const std::filesystem::path& folder) const;

  /// Of choices that had to give way.
  std::vector<std::string> warnings;

 private:
  void write_section(const config::YamlNode& section, const std::string& prefix, const std::string& folder,
                     std::string& out) const;

  std::vector<std::string> assignments_;
  config::YamlNode given_{.kind = config::YamlNode::Map};
  config::YamlNode chosen_{.kind = config::YamlNode::Map};
  std::map<std::string, std::string> reasons_;
};

/// The defaults, if the model is another.
inline UNetOptions unet_of(const Config& config) {
  return config.model.type == "unet" ? UNetOptions::from(config.model.options) : UNetOptions();
}

}  // namespace tapeline::plan
