#include "framework/cpu/scratch.h"

#include <sys/mman.h>
#include <tapeline/check.h>
#include <tapeline/shape.h>

#include <cstdlib>
#include <utility>

namespace tapeline::cpu {
namespace {

#ifdef TAPELINE_SANITIZE
/// Blocks of their own let the sanitizer see overruns.
constexpr bool kStacked = false;
#else
constexpr bool kStacked = true;
#endif

struct ScratchStack {
  ~ScratchStack() { std::free(memory); }

  std::byte* memory = nullptr;
  int64_t capacity = 0;
  int64_t used = 0;
  /// The peak demand so far. The stack grows to it when it is next empty.
  int64_t wanted = 0;
  /// What is left of it.
  std::span<std::byte> loan;
};

thread_local ScratchStack stack;

}  // namespace

void* allocate_aligned(int64_t bytes) {
  constexpr int64_t kHugePage = int64_t{2} << 20;
  const bool huge = bytes >= kHugePage;
  void* memory = nullptr;
  if (posix_memalign(&memory, huge ? kHugePage : 256, std::max<int64_t>(bytes, 1)) != 0) {
    fail<SystemError>(
        "out of memory for {} MiB more: lower train.micro_batch_size or data.patch, or to predict, --tile",
        divide_up(bytes, 1 << 20));
  }
  if (huge) madvise(memory, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  return memory;
}

ScratchBytes::ScratchBytes(int64_t bytes) : bytes_(round_up(bytes, 64)) {
  // Smaller ones do better on the stack, which stays in the cache from kernel to kernel.
  constexpr int64_t kLeastBorrowed = int64_t{6} << 20;
  if (kStacked && bytes_ >= kLeastBorrowed && bytes_ <= std::ssize(stack.loan)) {
    source_ = Source::Loan;
    data_ = std::exchange(stack.loan, stack.loan.subspan(bytes_)).data();
    return;
  }
  if (kStacked && stack.used == 0 && stack.capacity < std::max(stack.wanted, bytes_)) {
    std::free(stack.memory);
    stack.memory = nullptr;
    stack.capacity = 0;
    stack.memory = static_cast<std::byte*>(allocate_aligned(std::max(stack.wanted, bytes_)));
    stack.capacity = std::max(stack.wanted, bytes_);
  }
  source_ = stack.used + bytes_ > stack.capacity ? Source::Heap : Source::Stack;
  data_ = source_ == Source::Heap ? allocate_aligned(bytes) : stack.memory + stack.used;
  stack.used += bytes_;
  stack.wanted = std::max(stack.wanted, stack.used);
}

ScratchBytes::~ScratchBytes() {
  if (source_ == Source::Loan) {
    stack.loan = {stack.loan.data() - bytes_, stack.loan.size() + bytes_};
    return;
  }
  stack.used -= bytes_;
  if (source_ == Source::Heap) std::free(data_);
}

ScratchLoan::ScratchLoan(std::span<std::byte> memory) : outer_(std::exchange(stack.loan, memory)) {}

ScratchLoan::~ScratchLoan() { stack.loan = outer_; }

}  // namespace tapeline::cpu
