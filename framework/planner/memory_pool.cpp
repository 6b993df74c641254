#include "framework/planner/memory_pool.h"

namespace tapeline {

void* MemoryPool::take(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  if (const auto block = idle_.extract(bytes)) {
    idle_bytes_ -= bytes;
    live_bytes_ += bytes;
    return block.mapped();
  }
  // Sizes that never come back, as with images of mixed sizes, must not pile up.
  constexpr int64_t kIdleAllowance = int64_t{16} << 20;
  if (idle_bytes_ > std::max(kIdleAllowance, live_bytes_ / 2)) trim();
  void* memory = backend_.allocate(bytes);
  live_bytes_ += bytes;
  return memory;
}

void MemoryPool::give_back(void* memory, int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  idle_.emplace(bytes, memory);
  idle_bytes_ += bytes;
  live_bytes_ -= bytes;
}

void MemoryPool::trim() {
  const std::scoped_lock lock(mutex_);
  for (const auto& block : idle_) backend_.release(block.second);
  idle_.clear();
  idle_bytes_ = 0;
}

}  // namespace tapeline
