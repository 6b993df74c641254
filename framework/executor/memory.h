#pragma once

#include <tapeline/runtime.h>

#include <map>
#include <mutex>
#include <tuple>

namespace tapeline {

/// A device's memory. It keeps freed blocks for the next request of their size, so that a steady step does not reach
/// the allocator.
class MemoryPool {
 public:
  /// Any thread may destroy it, which gives it back.
  struct Block : DeviceMemory {
    Block(MemoryPool& owner, int64_t size, bool overlaps = false);
    ~Block() override;
    Block(const Block&) = delete;
    Block& operator=(const Block&) = delete;

    /// Makes an empty block stand for memory that is not the pool's.
    void borrow(std::shared_ptr<void> memory);

    MemoryPool& pool;
    int64_t bytes;
    /// Whether it is filled beside the latest run, and so must not be one of that run's. Such blocks take turns among
    /// themselves, which keeps the addresses of a steady loop in a short cycle.
    bool overlapping;
    std::byte* address;
    /// The runtime's mark after which nothing touches it.
    int64_t last_use = 0;
    std::shared_ptr<void> borrowed;
  };

  explicit MemoryPool(Runtime& runtime) : runtime_(runtime), asynchronous_(runtime.mark() > 0) {}

  /// The one arena that all plans share, with at least this size.
  std::byte* arena(int64_t bytes);
  /// These two wait for their own block alone, so they overlap a run that does not use it.
  std::unique_ptr<Block> upload(std::span<const std::byte> bytes);
  void download(std::span<std::byte> bytes, const Block& block, int64_t byte_offset);
  /// Notes that a run with these blocks has been submitted.
  void end_run(std::span<Block* const> blocks);
  /// How often it has given memory back.
  int64_t releases() const { return releases_; }

 private:
  void release_idle_blocks();

  Runtime& runtime_;
  bool asynchronous_;
  std::mutex mutex_;
  /// Each one's last use, by `overlapping`, size and address.
  std::map<std::tuple<bool, int64_t, std::byte*>, int64_t> idle_;
  /// The mark of the latest run, unless that is known to have ended.
  int64_t running_ = -1;
  int64_t releases_ = 0;
  int64_t idle_bytes_ = 0;
  int64_t live_bytes_ = 0;
  void* arena_ = nullptr;
  int64_t arena_bytes_ = 0;
};

/// Memory that is in use from one step to another, both included. The executor counts a wave as one step.
struct ArenaBlock {
  int64_t bytes = 0;
  int first_step = 0;
  int last_step = 0;
  int64_t offset = 0;
};

/// Sets the offsets so that blocks which live at the same time do not overlap, and gives the arena's size.
int64_t place_blocks(std::vector<ArenaBlock>& blocks);

/// For each step, the largest range of the arena that no placed block uses then.
std::vector<ArenaBlock> largest_gaps(std::vector<ArenaBlock> blocks, int steps, int64_t arena_bytes);

}  // namespace tapeline
