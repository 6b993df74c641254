#pragma once

#include <tapeline/option_table.h>

namespace tapeline {

std::vector<option::BuiltIn> built_in_losses();

}  // namespace tapeline
