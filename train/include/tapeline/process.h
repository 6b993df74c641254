// What a program around the trainer needs to know of launchers and signals.
#pragma once

#include <array>
#include <csignal>
#include <filesystem>

#pragma GCC visibility push(default)

namespace tapeline {

/// What a launcher such as `mpirun` or `srun` has told this process through its environment.
struct Launch {
  int rank = 0;
  /// 0 if only MPI can tell.
  int size = 1;
  /// Among the processes on this host.
  int local_rank = 0;
  /// Tasks that `srun` has started with no way to reach one another.
  int unconnected_tasks = 1;

  static Launch from_environment();
};

/// The module that talks to MPI, beside the library. It is absent from a build without MPI.
std::filesystem::path mpi_module_path();

/// The requests to stop: from a terminal or `kill`, a lost terminal, and schedulers' warnings of a time limit.
inline constexpr std::array kStopSignals = {SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU};

/// A handler that does what the default would. Linux gives a container's first process no default.
[[noreturn]] void end_by_signal(int signal);

}  // namespace tapeline

#pragma GCC visibility pop
