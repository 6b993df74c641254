#include <utility>

#include "framework/executor/memory.h"

namespace tapeline {

MemoryPool::Block::Block(MemoryPool& owner, int64_t size, bool overlaps)
    : pool(owner), bytes(size), overlapping(overlaps) {
  const std::scoped_lock lock(pool.mutex_);
  const auto first = pool.idle_.lower_bound({overlaps, bytes, nullptr});
  const auto end = pool.idle_.lower_bound({overlaps, bytes + 1, nullptr});
  const auto idle =
      std::find_if(first, end, [&](const auto& each) { return !overlaps || each.second != pool.running_; });
  if (idle != end) {
    address = std::get<std::byte*>(idle->first);
    last_use = idle->second;
    pool.idle_.erase(idle);
    pool.idle_bytes_ -= bytes;
  } else {
    // Sizes that never come back, as with images of mixed sizes, must not pile up.
    constexpr int64_t kIdleAllowance = int64_t{16} << 20;
    if (first == end && pool.idle_bytes_ > std::max(kIdleAllowance, pool.live_bytes_ / 2)) pool.release_idle_blocks();
    address = static_cast<std::byte*>(pool.runtime_.allocate(bytes));
  }
  pool.live_bytes_ += bytes;
}

void MemoryPool::Block::borrow(std::shared_ptr<void> memory) {
  const std::scoped_lock lock(pool.mutex_);
  pool.idle_[{overlapping, bytes, address}] = last_use;
  borrowed = std::move(memory);
  address = static_cast<std::byte*>(borrowed.get());
}

MemoryPool::Block::~Block() {
  if (borrowed) return;
  const std::scoped_lock lock(pool.mutex_);
  pool.idle_[{overlapping, bytes, address}] = last_use;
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

std::unique_ptr<MemoryPool::Block> MemoryPool::upload(std::span<const std::byte> bytes) {
  auto block = std::make_unique<Block>(*this, bytes.size(), asynchronous_ && !bytes.empty());
  if (!bytes.empty()) runtime_.upload_after(block->last_use, block->address, bytes);
  block->last_use = runtime_.mark();
  return block;
}

void MemoryPool::download(std::span<std::byte> bytes, const Block& block, int64_t byte_offset) {
  runtime_.download_after(block.last_use, bytes, block.address + byte_offset);
  if (block.last_use >= running_) running_ = -1;
}

void MemoryPool::end_run(std::span<Block* const> blocks) {
  const int64_t mark = runtime_.mark();
  for (Block* block : blocks) block->last_use = mark;
  running_ = mark;
}

void MemoryPool::release_idle_blocks() {
  ++releases_;
  for (const auto& block : std::exchange(idle_, {})) runtime_.release(std::get<std::byte*>(block.first));
  idle_bytes_ = 0;
}

}  // namespace tapeline
