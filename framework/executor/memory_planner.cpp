#include <tapeline/layout.h>

#include <algorithm>

#include "framework/executor/memory.h"

namespace tapeline {

constexpr int64_t kAlignment = 256;

// The largest block first, each into the lowest gap that is free for its whole life.
int64_t place_blocks(std::vector<ArenaBlock>& blocks) {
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

std::vector<ArenaBlock> largest_gaps(std::vector<ArenaBlock> blocks, int steps, int64_t arena_bytes) {
  std::ranges::sort(blocks, {}, &ArenaBlock::offset);
  blocks.push_back({0, 0, steps - 1, arena_bytes});
  std::vector<ArenaBlock> gaps(steps);
  std::vector<int64_t> ends(steps);
  for (const ArenaBlock& block : blocks) {
    for (int step = block.first_step; step <= block.last_step; ++step) {
      if (block.offset - ends[step] > gaps[step].bytes)
        gaps[step] = {block.offset - ends[step], step, step, ends[step]};
      ends[step] = std::max(ends[step], round_up(block.offset + block.bytes, kAlignment));
    }
  }
  return gaps;
}

}  // namespace tapeline
