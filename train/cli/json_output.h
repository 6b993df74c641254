#pragma once

#include "train/run/json.h"

namespace tapeline::cli {

inline void print_json(const Json& json) { fmt::print("{}\n", to_text(json, 2)); }

}  // namespace tapeline::cli
