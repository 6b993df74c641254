#pragma once

#include <cfenv>

namespace tapeline {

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
