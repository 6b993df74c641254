#pragma once

#include <tapeline/execution.h>

#include <atomic>
#include <cfenv>

namespace tapeline {

/// What <tapeline/execution.h> sets.
struct Settings {
  std::atomic<bool> fusion_enabled = true;
  std::atomic<bool> emulate_precision_casts = true;
  std::atomic<bool> deterministic = true;
  std::atomic<bool> poison_arena = false;
  /// Null unless a Trace exists.
  TraceReport* trace = nullptr;
  Trace::Mode trace_mode = Trace::Mode::PlanOnly;
};

Settings& settings();

/// Rounds to nearest and keeps subnormals on this thread, whatever the host program has chosen.
class StandardFloatScope {
 public:
  StandardFloatScope() {
    std::fegetenv(&outer_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~StandardFloatScope() { std::fesetenv(&outer_); }
  StandardFloatScope(const StandardFloatScope&) = delete;
  StandardFloatScope& operator=(const StandardFloatScope&) = delete;

 private:
  std::fenv_t outer_{};
};

}  // namespace tapeline
