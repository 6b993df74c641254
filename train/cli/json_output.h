#pragma once

#include <tapeline/json.h>

#include "train/cli/command.h"
#include "train/cli/console.h"

namespace tapeline::cli {

/// With the command's warnings, unless it has its own list.
inline int print_json(Json json) {
  if (json.is_object()) json.emplace("warnings", Console::warnings);
  caller != nullptr ? void(caller->json = to_text(json)) : fmt::print("{}\n", to_text(json, 2));
  return kDone;
}

}  // namespace tapeline::cli
