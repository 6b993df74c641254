
#include <dlfcn.h>
#include <fmt/core.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>
#include <tapeline/machine.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <thread>

namespace tapeline {
namespace {

namespace fs = std::filesystem;

/// The first numbers of a file. Those that are missing, or no numbers, such as "max", are 0.
std::array<double, 6> numbers_in(const fs::path& file) {
  std::array<double, 6> numbers{};
  std::ifstream stream(file);
  for (double& number : numbers) stream >> number;
  return numbers;
}

/// Calls `visit` with the folder of the process's group and of each ancestor, for a v1 controller or "" for v2. A
/// container may see its own group at the top, and none of the folders below.
template <class Visit>
void visit_groups(const fs::path& root, const std::string& controller, const Visit& visit) {
  fs::path group;
  std::ifstream lines(root / "proc/self/cgroup");
  for (std::string id, controllers, path;
       std::getline(std::getline(std::getline(lines, id, ':'), controllers, ':'), path);) {
    if (("," + controllers + ",").find("," + controller + ",") != std::string::npos) group = path;
  }
  fs::path folder = root / "sys/fs/cgroup" / controller;
  visit(folder);
  for (const fs::path& name : group.relative_path()) visit(folder /= name);
}

struct Usage {
  double address_space, resident, data;
};

Usage usage() {
  const auto pages = numbers_in("/proc/self/statm");
  const auto page = static_cast<double>(sysconf(_SC_PAGESIZE));
  return {pages[0] * page, pages[1] * page, pages[5] * page};
}

}  // namespace

CgroupLimits cgroup_limits(const fs::path& root) {
  CgroupLimits limits{INFINITY, INFINITY};
  const auto lower = [](double& limit, double amount, double unit = 1) {
    if (amount > 0 && unit > 0) limit = std::min(limit, amount / unit);
  };
  visit_groups(root, "", [&](const fs::path& group) {
    const auto quota_and_period = numbers_in(group / "cpu.max");
    lower(limits.cores, quota_and_period[0], quota_and_period[1]);
    lower(limits.bytes, numbers_in(group / "memory.max")[0]);
  });
  visit_groups(root, "cpu", [&](const fs::path& group) {
    lower(limits.cores, numbers_in(group / "cpu.cfs_quota_us")[0], numbers_in(group / "cpu.cfs_period_us")[0]);
  });
  visit_groups(root, "memory",
               [&](const fs::path& group) { lower(limits.bytes, numbers_in(group / "memory.limit_in_bytes")[0]); });
  return limits;
}

int default_thread_count(int processes, double own_cores) {
  const char* requested = std::getenv("OMP_NUM_THREADS");
  // It may be a list, whose first number is for the outermost level.
  if (const long count = requested != nullptr ? std::strtol(requested, nullptr, 10) : 0; count > 0)
    return static_cast<int>(std::min(count, 1L << 20));
  cpu_set_t allowed;
  const double cores =
      sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : std::thread::hardware_concurrency();
  return std::max(1, static_cast<int>(std::min({cores, own_cores, std::ceil(cgroup_limits().cores) / processes})));
}

MemoryLimit memory_limit(int processes, int threads) {
  MemoryLimit limit{INT64_MAX};
  const auto lower = [&](double bytes, const std::string& source) {
    if (bytes < static_cast<double>(limit.bytes)) limit = {static_cast<int64_t>(std::max(bytes, 0.0)), source};
  };
  const std::string shared = processes > 1 ? ", shared by " + std::to_string(processes) + " processes" : "";
  struct sysinfo machine {};
  if (sysinfo(&machine) == 0)
    lower(static_cast<double>(machine.totalram + machine.totalswap) * machine.mem_unit / processes,
          "the machine's memory" + shared);
  lower(cgroup_limits().bytes / processes, "the control group's memory limit" + shared);

  // These two count memory that is mapped, whether or not it is resident.
  const auto soft_limit = [](auto resource) {
    rlimit found{RLIM_INFINITY};
    getrlimit(resource, &found);
    return static_cast<double>(found.rlim_cur);
  };
  const Usage now = usage();
  const double stacks = threads * std::min(soft_limit(RLIMIT_STACK), 0x1p23);
  lower(soft_limit(RLIMIT_AS) - (now.address_space - now.resident) - stacks, "what `ulimit -v` leaves");
  lower(soft_limit(RLIMIT_DATA) - (now.data - now.resident) - stacks, "what `ulimit -d` leaves");
  return limit;
}

int64_t resident_bytes() { return static_cast<int64_t>(usage().resident); }

std::filesystem::path library_folder() {
  static const char kInLibrary = 0;
  Dl_info library{};
  ::dladdr(&kInLibrary, &library);
  return std::filesystem::path(library.dli_fname).remove_filename();
}

std::string format_bytes(int64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB"};
  double value = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  return fmt::format("{:.1f} {}", value, kUnits[unit]);
}

}  // namespace tapeline
