#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#pragma GCC visibility push(default)

/// What the machine, the process's control groups (v1 or v2) and its resource limits allow.
namespace tapeline {

/// The tightest limits of the process's control groups and their ancestors; infinite where there is none.
struct CgroupLimits {
  double cores;
  double bytes;
};
/// `root` holds proc/ and sys/.
CgroupLimits cgroup_limits(const std::filesystem::path& root = "/");

/// OMP_NUM_THREADS, or else the cores that this process may run on, within its control groups' quota. With several
/// `processes` on the host, each has its part of the quota, and at most `own_cores`.
int default_thread_count(int processes = 1, double own_cores = 1e9);

struct MemoryLimit {
  /// On the resident memory of this process.
  int64_t bytes = 0;
  /// As "the control group's limit".
  std::string source;
};
/// The tightest one, where that many processes share the host. Each of `threads` takes address space for its stack.
MemoryLimit memory_limit(int processes = 1, int threads = 1);

int64_t resident_bytes();

/// Where the tapeline libraries lie, and beside them the modules that they load: for MPI, ONNX and XLA.
std::filesystem::path library_folder();

/// As "3.5 MiB".
std::string format_bytes(int64_t bytes);

}  // namespace tapeline

#pragma GCC visibility pop
