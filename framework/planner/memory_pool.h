#pragma once

#include <map>
#include <mutex>

#include "framework/planner/runtime.h"

namespace tapeline {

/// A device's memory. It keeps freed blocks for the next request of their size, so that a steady step does not reach
/// the allocator.
class MemoryPool {
 public:
  /// Any thread may destroy it, which gives it back.
  struct Block : DeviceMemory {
    Block(MemoryPool& owner, int64_t size);
    ~Block() override;
    Block(const Block&) = delete;
    Block& operator=(const Block&) = delete;

    MemoryPool& pool;
    int64_t bytes;
    std::byte* address;
  };

  explicit MemoryPool(Runtime& runtime) : runtime_(runtime) {}

  /// The one arena that all plans share, with at least this size.
  std::byte* arena(int64_t bytes);

 private:
  void release_idle_blocks();

  Runtime& runtime_;
  std::mutex mutex_;
  std::multimap<int64_t, void*> idle_;
  int64_t idle_bytes_ = 0;
  int64_t live_bytes_ = 0;
  void* arena_ = nullptr;
  int64_t arena_bytes_ = 0;
};

}  // namespace tapeline
