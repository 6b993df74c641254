#pragma once

#include <map>
#include <mutex>

#include "framework/planner/backend.h"

namespace tapeline {

/// Keeps freed blocks for the next request of their size, so that a steady step does not reach the allocator.
class MemoryPool {
 public:
  explicit MemoryPool(Backend& backend) : backend_(backend) {}

  void* take(int64_t bytes);
  void give_back(void* memory, int64_t bytes);
  /// Hands the idle blocks back to the device.
  void trim();

 private:
  Backend& backend_;
  std::recursive_mutex mutex_;
  std::multimap<int64_t, void*> idle_;
  int64_t idle_bytes_ = 0;
  int64_t live_bytes_ = 0;
};

}  // namespace tapeline
