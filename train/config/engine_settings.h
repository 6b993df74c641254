#pragma once

#include <tapeline/autocast.h>
#include <tapeline/config.h>
#include <tapeline/device.h>

#include <tapeline/execution.h>

namespace tapeline {

/// What a config's `precision` section means on a device. The dtype is set unless autocast is off.
AutocastOptions autocast_options(const PrecisionConfig& precision, const Device& device);

}  // namespace tapeline
