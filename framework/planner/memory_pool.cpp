#include "framework/planner/memory_pool.h"

#include <utility>

namespace tapeline {

MemoryPool::Block::Block(MemoryPool& owner, int64_t size) : pool(owner), bytes(size) {
  const std::scoped_lock lock(pool.mutex_);
  // Sizes that never come back, as with images of mixed sizes, must not pile up.
  constexpr int64_t kIdleAllowance = int64_t{16} << 20;
  const auto idle = pool.idle_.extract(bytes);
  if (idle) pool.idle_bytes_ -= bytes;
  if (!idle && pool.idle_bytes_ > std::max(kIdleAllowance, pool.live_bytes_ / 2)) pool.release_idle_blocks();
  address = static_cast<std::byte*>(idle ? idle.mapped() : pool.runtime_.allocate(bytes));
  pool.live_bytes_ += bytes;
}

MemoryPool::Block::~Block() {
  const std::scoped_lock lock(pool.mutex_);
  pool.idle_.emplace(bytes, address);
  pool.idle_bytes_ += bytes;
  pool.live_bytes_ -= bytes;
}

std::byte* MemoryPool::arena(int64_t bytes) {
  if (bytes > arena_bytes_) {
    const std::scoped_lock lock(mutex_);
    if (std::exchange(arena_bytes_, 0) > 0) runtime_.release(arena_);
    release_idle_blocks();
    arena_ = runtime_.allocate(bytes);
    arena_bytes_ = bytes;
  }
  return static_cast<std::byte*>(arena_);
}

void MemoryPool::release_idle_blocks() {
  for (const auto& block : std::exchange(idle_, {})) runtime_.release(block.second);
  idle_bytes_ = 0;
}

}  // namespace tapeline
