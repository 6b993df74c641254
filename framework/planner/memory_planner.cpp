#include "framework/planner/memory_planner.h"

#include <algorithm>

#include "framework/base/layout.h"

namespace tapeline {

// The largest block first, each into the lowest gap that is free for its whole life.
int64_t place_blocks(std::vector<ArenaBlock>& blocks) {
  constexpr int64_t kAlignment = 256;
  std::vector<ArenaBlock*> by_size;
  by_size.reserve(blocks.size());
  for (ArenaBlock& block : blocks) by_size.push_back(&block);
  std::ranges::stable_sort(by_size, std::greater(), &ArenaBlock::bytes);

  std::vector<const ArenaBlock*> by_offset;
  int64_t size = 0;
  for (ArenaBlock* block : by_size) {
    block->offset = 0;
    for (const ArenaBlock* other : by_offset) {
      if (other->last_step < block->first_step || other->first_step > block->last_step) continue;
      if (block->offset + block->bytes <= other->offset) break;
      block->offset = std::max(block->offset, round_up(other->offset + other->bytes, kAlignment));
    }
    by_offset.insert(std::ranges::upper_bound(by_offset, block->offset, {}, &ArenaBlock::offset), block);
    size = std::max(size, block->offset + block->bytes);
  }
  return size;
}

}  // namespace tapeline
