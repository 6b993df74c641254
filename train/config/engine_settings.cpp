#include "train/config/engine_settings.h"

#include <tapeline/check.h>

namespace tapeline {

AutocastOptions autocast_options(const PrecisionConfig& precision, const Device& device) {
  AutocastOptions options;
  if (precision.dtype == "float32") {
    options.enabled = false;
  } else if (precision.dtype == "mixed") {
    options.dtype = autocast_rules(device.type).default_dtype;
  } else if (precision.dtype == "float16" || precision.dtype == "bfloat16") {
    options.dtype = precision.dtype == "float16" ? DType::Float16 : DType::BFloat16;
  } else {
    fail<InputError>("the precision must be float32, bfloat16, float16 or mixed, not '{}'", precision.dtype);
  }
  for (const auto& [op, policy] : precision.policy) options.policies[op] = parse_cast_policy(policy);
  return options;
}

}  // namespace tapeline
