#pragma once

#include "framework/base/option_table.h"

namespace tapeline {

/// Of the options that every model has.
inline option::Type dims_type() { return option::whole(2, 3); }
inline option::Type channels_type() { return option::whole(1, 1 << 20); }

std::vector<option::BuiltIn> built_in_models();

}  // namespace tapeline
