#include "framework/graph/settings.h"

#include <cstdlib>

#include "framework/base/check.h"
#include "framework/tensor/engine.h"

namespace tapeline {

Settings& settings() {
  static const char* const kPoison = std::getenv("TAPELINE_POISON_ARENA");
  static Settings instance{.poison_arena = kPoison != nullptr && std::string_view(kPoison) == "1"};
  return instance;
}

void evaluate() { Engine::evaluate_all(); }

FusionOptions fusion() { return {settings().fusion_enabled, settings().emulate_precision_casts}; }

void set_fusion(const FusionOptions& options) {
  evaluate();
  settings().fusion_enabled = options.enabled;
  settings().emulate_precision_casts = options.emulate_precision_casts;
}

bool deterministic() { return settings().deterministic; }

void set_deterministic(bool required) {
  evaluate();
  settings().deterministic = required;
}

void set_poison_arena(bool enabled) { settings().poison_arena = enabled; }

std::string version() { return TAPELINE_VERSION; }

int numerics_version() { return 1; }

Trace::Trace(Mode mode) {
  TAPELINE_CHECK(settings().trace == nullptr, "only one Trace can exist at a time");
  evaluate();
  settings().trace = &report_;
  settings().trace_mode = mode;
}

Trace::~Trace() {
  try {
    evaluate();
  } catch (const std::exception&) {
    // The tensors of a failed run say so when they are read.
  }
  settings().trace = nullptr;
}

const TraceReport& Trace::report() {
  evaluate();
  return report_;
}

}  // namespace tapeline
