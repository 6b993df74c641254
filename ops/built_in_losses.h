#pragma once

#include "framework/base/option_table.h"

namespace tapeline {

std::vector<option::BuiltIn> built_in_losses();

}  // namespace tapeline
