#pragma once

#include <tapeline/model_file.h>

#include "train/imaging/data/data_spec.h"

namespace tapeline {

/// All that it takes to use a model's weights.
struct ModelDescription {
  std::string type;
  Options options;
  DataSpec data;
  /// The file names of the plugins that it was trained with. They serve error messages alone.
  std::vector<std::string> plugins;
  /// If not, it may hold ops that determinism refuses.
  bool deterministic = true;
};

struct LoadedModel {
  ModelDescription description;
  std::unique_ptr<Model> model;
};

DataSpec data_spec_in(const std::map<std::string, std::string>& metadata);

void save_model(const std::filesystem::path& file, const ModelDescription& description, const NamedTensors& weights);

/// On the CPU. Throws InputError for a file that is no model, or needs something that is not registered.
LoadedModel load_model(const std::filesystem::path& file);

}  // namespace tapeline
