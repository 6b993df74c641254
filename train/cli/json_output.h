#pragma once

#include <tapeline/json.h>

#include "train/cli/command.h"

namespace tapeline::cli {

inline int print_json(const Json& json) {
  fmt::print("{}\n", to_text(json, 2));
  return kDone;
}

}  // namespace tapeline::cli
