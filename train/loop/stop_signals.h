#pragma once

#include <tapeline/process.h>

namespace tapeline {

/// While it exists, the stop signals are only noted. A SIGINT or SIGTERM that comes a second or more after another
/// ends the process. The other signals are left alone if the program ignores or handles them. Several threads may
/// have one each, and all hear a signal.
class StopSignals {
 public:
  StopSignals();
  ~StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;

  /// The first that came, or 0.
  int received() const;
};

}  // namespace tapeline
