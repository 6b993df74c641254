#pragma once

#include <tapeline/model.h>
#include <tapeline/option_table.h>

namespace tapeline {

/// Of the options that every model has.
inline option::Type dims_type() { return option::whole(2, 3); }
inline option::Type channels_type() { return option::whole(1, 1 << 20); }

inline std::vector<std::string> built_in_activations() { return {"relu", "leaky_relu", "silu", "gelu"}; }

/// The tables of the models' options, whose variables hold the defaults.
std::vector<option::BuiltIn> built_in_models();

option::Table unet_table();
std::unique_ptr<Model> make_unet(const Options& given);
option::Table resnet_unet_table();
std::unique_ptr<Model> make_resnet_unet(const Options& given);

}  // namespace tapeline
