// The keys of the imaging tasks: the sections `data` and `scores`.
#pragma once

#include <tapeline/config_table.h>
#include <tapeline/imaging_config.h>

namespace tapeline::config {

/// `written` decides the form of `data.val`.
void declare_image_keys(Table& table, DataConfig& data, ScoresConfig& scores, const YamlNode& written);
/// Adds a line for each fault between keys, and gives a single `data.spacing` to every axis.
void check_image_keys(const TrainerConfig& config, DataConfig& data, bool needs_targets,
                      std::vector<std::string>& faults);

// Those that have several forms, in data_fields.cpp.
Field images(Folders& folders);
Field classes(std::vector<ClassEntry>& values);
Field mask_values(std::vector<MaskValue>& values);
Field mask_layers(std::optional<std::vector<std::string>>& names);
Field normalization(DataConfig& data);
Field spacing(std::optional<std::vector<double>>& value);
Field nodata(DataConfig& data);

}  // namespace tapeline::config
