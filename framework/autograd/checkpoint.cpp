// Activation checkpointing. A function's entries go on the tape as usual, and only their saved tensors are dropped and
// made again. So the gradients add up in the same order as without it.

#include <tapeline/random.h>

#include "framework/autograd/tape_entry.h"
#include "framework/engine/engine.h"
#include "framework/engine/op_scope.h"

namespace tapeline {
namespace {

/// What one call of the function put on the tape.
struct Segment {
  std::vector<std::shared_ptr<TapeEntry>> entries;
  std::vector<std::weak_ptr<Storage>> read;
};

thread_local Segment* open_segment = nullptr;
thread_local bool recomputing = false;

void note_reads(Segment& segment, const std::vector<Tensor>& tensors) {
  for (const Tensor& tensor : tensors) {
    if (tensor.defined()) segment.read.push_back(TensorState::of(tensor).storage);
  }
}

}  // namespace

/// What the entries of one checkpoint share.
struct Recomputation {
  std::function<void()> call_again;
  RandomStream stream = current_random_stream();
  std::vector<std::weak_ptr<TapeEntry>> entries;
  /// The versions that the first call left its ops' inputs with.
  std::vector<std::pair<std::weak_ptr<Storage>, uint64_t>> versions;
};

void note_for_checkpoint(const std::shared_ptr<TapeEntry>& entry, const std::vector<Tensor>& inputs) {
  if (open_segment == nullptr) return;
  open_segment->entries.push_back(entry);
  note_reads(*open_segment, inputs);
}

std::vector<Tensor> checkpoint(const TensorsFunction& function, const std::vector<Tensor>& inputs) {
  if (!taping) return function(inputs);
  // A replay would give the second call other random keys than the first.
  prevent_replay();
  const auto record = std::make_shared<Recomputation>();
  record->call_again = under_present_autocast([function, inputs] { function(inputs); });
  Segment segment;
  note_reads(segment, inputs);
  const ScopedValue open(open_segment, &segment);
  std::vector<Tensor> outputs = function(inputs);

  for (const auto& entry : segment.entries) {
    record->entries.push_back(entry);
    if (std::ranges::any_of(entry->saved, [](const auto& saved) { return saved.tensor.defined(); }))
      entry->checkpoint = record;
    for (TapeEntry::Saved& saved : entry->saved) saved.tensor = {};
  }
  for (const auto& read : segment.read) {
    if (const auto storage = read.lock()) record->versions.emplace_back(read, storage->buffer->version);
  }
  return outputs;
}

void recompute(const Recomputation& checkpoint) {
  prevent_replay();
  Segment again;
  {
    const ScopedValue open(open_segment, &again);
    const ScopedValue on_tape(taping, true), second_call(recomputing, true);
    const RandomScope same_draws(checkpoint.stream);
    checkpoint.call_again();
  }
  for (const auto& [read, version] : checkpoint.versions) {
    const auto storage = read.lock();
    TAPELINE_CHECK(!storage || storage->buffer->version == version,
                   "checkpoint: a tensor that the function reads was overwritten after its first call");
  }
  constexpr const char* kDiffers = "checkpoint: the function did not call the same ops again";
  TAPELINE_CHECK(again.entries.size() == checkpoint.entries.size(), kDiffers);
  for (size_t i = 0; i < again.entries.size(); ++i) {
    const std::shared_ptr<TapeEntry> entry = checkpoint.entries[i].lock();
    if (!entry || !entry->checkpoint) continue;
    TapeEntry& twin = *again.entries[i];
    TAPELINE_CHECK(
        twin.saved.size() == entry->saved.size() &&
            std::ranges::equal(twin.edges, entry->edges, {}, &TapeEntry::Edge::shape, &TapeEntry::Edge::shape),
        kDiffers);
    entry->saved = std::move(twin.saved);
    entry->is_recomputed = true;
  }
}

bool is_recomputing() { return recomputing; }

}  // namespace tapeline
