#pragma once

#include <tapeline/autocast.h>
#include <tapeline/config.h>
#include <tapeline/device.h>
#include <tapeline/execution.h>

namespace tapeline {

/// Sets the process-wide switches until the end of the scope.
class EngineSettings {
 public:
  EngineSettings(const FusionOptions& fusion_options, bool require_determinism);
  ~EngineSettings();
  EngineSettings(const EngineSettings&) = delete;
  EngineSettings& operator=(const EngineSettings&) = delete;

 private:
  FusionOptions outer_fusion_ = fusion();
  bool outer_deterministic_ = deterministic();
};

/// What a config's `precision` section means on a device. The dtype is set unless autocast is off.
AutocastOptions autocast_options(const PrecisionConfig& precision, const Device& device);

}  // namespace tapeline
