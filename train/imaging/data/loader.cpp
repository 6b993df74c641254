#include "train/imaging/data/loader.h"

#include <tapeline/check.h>

#include <cfenv>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace tapeline {
namespace {

/// One for each thread, one that is in use and one that is ready.
int slot_count(int threads) { return threads + 2; }

}  // namespace

/// Micro-batch n is made in slot n modulo their number, once the user has let go of that slot's last.
struct Loader::State {
  struct Slot {
    Batch batch;
    std::exception_ptr error;
    int64_t holds = -1;
  };

  ~State() {
    {
      const std::scoped_lock lock(mutex);
      stopping = true;
    }
    freed.notify_all();
    for (std::thread& thread : threads) thread.join();
  }

  void work(const Sampler& sampler, int64_t size, const Positions& positions) {
    std::fesetenv(FE_DFL_ENV);  // Not the creator's rounding and denormal modes.
    std::unique_lock lock(mutex);
    for (bool more = true; more;) {
      freed.wait(lock, [&] { return stopping || claimed < in_use + std::ssize(slots); });
      if (stopping) return;
      const int64_t n = claimed++;
      Slot& slot = slots[n % slots.size()];
      lock.unlock();
      slot.error = nullptr;
      try {
        const std::optional<int64_t> first = positions(n);
        more = first.has_value();
        TAPELINE_CHECK(more, "Loader::next: there is no micro-batch {}", n);
        sampler.fill(slot.batch, *first, size);
      } catch (...) {
        slot.error = std::current_exception();
      }
      lock.lock();
      slot.holds = n;
      filled.notify_one();
    }
  }

  std::mutex mutex;
  std::condition_variable freed, filled;
  std::vector<Slot> slots;
  int64_t claimed = 0;
  int64_t in_use = 0;
  int64_t taken = 0;
  bool stopping = false;
  std::vector<std::thread> threads;
};

Loader::Loader(Sampler sampler, int64_t micro_batch_size, Positions positions, int threads)
    : state_(std::make_unique<State>()) {
  TAPELINE_CHECK(threads > 0, "Loader: needs at least one thread, not {}", threads);
  state_->slots.resize(slot_count(threads));
  const auto work = [state = state_.get(), sampler = std::move(sampler), micro_batch_size,
                     positions = std::move(positions)] { state->work(sampler, micro_batch_size, positions); };
  for (int i = 0; i < threads; ++i) state_->threads.emplace_back(work);
}

Loader::~Loader() = default;

int64_t Loader::bytes(const DataSpec& spec, const Shape& patch, int64_t micro_batch_size, int threads) {
  const int64_t per_pixel = 4 * spec.in_channels + (spec.learns_labels() ? 2 : 4 * spec.target.channels + 1);
  return slot_count(threads) * micro_batch_size * patch.product() * per_pixel;
}

const Batch& Loader::next() {
  State& state = *state_;
  std::unique_lock lock(state.mutex);
  const int64_t n = state.in_use = state.taken;
  state.freed.notify_one();
  const State::Slot& slot = state.slots[n % state.slots.size()];
  state.filled.wait(lock, [&] { return slot.holds == n; });
  // Staying here makes every later call fail alike.
  if (slot.error) std::rethrow_exception(slot.error);
  ++state.taken;
  return slot.batch;
}

}  // namespace tapeline
