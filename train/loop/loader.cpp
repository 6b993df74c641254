#include "train/loop/loader.h"

#include <tapeline/check.h>

#include <cfenv>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace tapeline {

void HostBatch::fill(const Task& task, uint64_t seed, int64_t first, int64_t count) {
  first_ = first;
  count_ = count;
  fields_.clear();
  for (slot_ = 0; slot_ < count; ++slot_) {
    const RandomScope random(RandomStream(seed, "sample", first + slot_));
    field_ = 0;
    task.sample(first + slot_, *this);
    if (field_ < fields_.size())
      fail<InputError>("sample {} lacks '{}', which sample {} has", first + slot_, fields_[field_].name, first);
  }
}

std::span<std::byte> HostBatch::add_bytes(const SampleField& field) {
  const auto describe = [](const SampleField& own) {
    return fmt::format("'{}' ({} {})", own.name, to_string(own.dtype), to_string(own.shape));
  };
  if (slot_ == 0) {
    if (std::ranges::count(fields_, field.name, &SampleField::name) > 0) fail("a sample has '{}' twice", field.name);
    fields_.push_back(field);
    if (values_.size() < fields_.size()) values_.emplace_back();
    values_[field_].assign(count_ * field.bytes(), std::byte{0});
  } else if (field_ == fields_.size() || fields_[field_] != field) {
    fail<InputError>("samples cannot be stacked: sample {} has {} where sample {} has {}", first_ + slot_,
                     describe(field), first_, field_ < fields_.size() ? describe(fields_[field_]) : "nothing");
  }
  return std::span(values_[field_++]).subspan(slot_ * field.bytes(), field.bytes());
}

SampleBatch HostBatch::upload(const Device& device) const {
  return make_batch(fields_, count_, [&](size_t index, const Shape& shape) {
    return Tensor::from_bytes(values_[index], shape, fields_[index].dtype, device);
  });
}

SampleBatch make_batch(const std::vector<SampleField>& fields, int64_t count,
                       const std::function<Tensor(size_t, const Shape&)>& make) {
  SampleBatch batch;
  for (size_t index = 0; index < fields.size(); ++index) {
    Shape shape = fields[index].shape;
    shape.insert(0, count);
    const Tensor values = make(index, shape);
    batch.tensors.emplace_back(fields[index].name, fields[index].channels_last ? values.movedim(-1, 1) : values);
  }
  return batch;
}

/// Micro-batch n is made in slot n modulo their number, once the user has let go of that slot's last.
struct Loader::State {
  struct Slot {
    HostBatch batch;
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

  void work(const Task& task, uint64_t seed, int64_t size, const Positions& positions) {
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
        slot.batch.fill(task, seed, *first, size);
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

Loader::Loader(const Task& task, uint64_t seed, int64_t micro_batch_size, Positions positions, int threads)
    : state_(std::make_unique<State>()) {
  TAPELINE_CHECK(threads > 0, "Loader: needs at least one thread, not {}", threads);
  state_->slots.resize(slot_count(threads));
  const auto work = [state = state_.get(), &task, seed, micro_batch_size, positions = std::move(positions)] {
    state->work(task, seed, micro_batch_size, positions);
  };
  for (int i = 0; i < threads; ++i) state_->threads.emplace_back(work);
}

Loader::~Loader() = default;

const HostBatch& Loader::next() {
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
