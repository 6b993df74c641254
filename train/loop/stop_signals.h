#pragma once

#include <array>
#include <csignal>

namespace tapeline {

/// The requests to stop: from a terminal or `kill`, a lost terminal, and schedulers' warnings of a time limit.
inline constexpr std::array kStopSignals = {SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU};

/// A handler that does what the default would. Linux gives a container's first process no default.
[[noreturn]] void end_by_signal(int signal);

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
