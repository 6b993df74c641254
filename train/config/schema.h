// The keys of a config, and the layers that it is made of.
#pragma once

#include <tapeline/config_table.h>
#include <tapeline/task.h>

namespace tapeline::config {

/// Every setting, bound to `config` and to `task`, which may be null. The config's types and its list of losses decide
/// which there are, and for the task, `written` does.
std::vector<Setting> schema(RunConfig& config, Task* task, const YamlNode& written);

/// With each option that its model and its schedule declare, so that a run records them all.
RunConfig with_defaults(RunConfig config);

/// The settings of a config, with a task of their own if its name is registered.
struct BoundConfig {
  explicit BoundConfig(RunConfig given);
  BoundConfig(const BoundConfig&) = delete;
  BoundConfig& operator=(const BoundConfig&) = delete;

  RunConfig config;
  std::unique_ptr<Task> task;
  std::vector<Setting> settings;
};

/// Those that apply and have a value, as one tree.
YamlNode tree_of(const std::vector<Setting>& settings);

/// The options of the component at a key, if it has declared no table, so that it takes any.
Options* open_options(RunConfig& config, const std::string& key);

/// The key that a single value stands for: `optimizer: sgd` is `{type: sgd}`. Empty if there is none.
std::string short_form_key(const std::string& section);

/// An entry of `options`, which `null` leaves out.
Field typed_option(Options& options, const std::string& name, const option::Type& type);
/// The same for an option that no table declares, whose type follows from how it is written.
Field untyped_option(Options& options, const std::string& name);

// In trainer_fields.cpp.
Field seed(std::optional<uint64_t>& value);
Field policies(std::map<std::string, std::string>& values);
Field encoder_weights(std::filesystem::path& value);
Field init_parts(std::map<std::string, std::string>& values);
Field optimizer_groups(std::vector<OptimizerGroup>& values);

/// One tree from a file, the files that it extends and the overrides, with every short form written out.
YamlNode stack_layers(std::string_view yaml, const std::filesystem::path& file,
                      const std::vector<std::string>& overrides);

}  // namespace tapeline::config
