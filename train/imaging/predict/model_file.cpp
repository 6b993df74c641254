#include "train/imaging/predict/model_file.h"

namespace tapeline {

DataSpec data_spec_in(const std::map<std::string, std::string>& metadata) {
  if (!metadata.contains(kDataKey)) fail<InputError>("was not trained by an imaging task, so it takes no images");
  return DataSpec::from_text(metadata.at(kDataKey));
}

void save_model(const std::filesystem::path& file, const ModelDescription& description, const NamedTensors& weights) {
  save_model(file,
             SavedModel{description.type,
                        description.options,
                        description.plugins,
                        description.deterministic,
                        {{kDataKey, description.data.to_text()}}},
             weights);
}

LoadedModel load_model(const std::filesystem::path& file) {
  OpenedModel opened = open_model(file);
  const SavedModel& saved = opened.saved;
  DataSpec data;
  naming(file, [&] {
    data = data_spec_in(saved.metadata);
    if (saved.options.number("dims") != data.dims ||
        saved.options.number("in_channels") != static_cast<double>(data.in_channels) ||
        saved.options.number("out_channels") != static_cast<double>(data.out_channels())) {
      fail<InputError>("its descriptions of the model and of the data disagree");
    }
  });
  return {{saved.type, saved.options, data, saved.plugins, saved.deterministic}, std::move(opened.model)};
}

}  // namespace tapeline
