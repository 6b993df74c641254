#pragma once

#include <map>

#include "framework/autograd/tape.h"

// What the tape is made of. tape.cpp writes it, and backward.cpp walks it.
namespace tapeline {

struct Recomputation;

/// One call of an op.
struct TapeEntry : std::enable_shared_from_this<TapeEntry> {
  /// Where one input's gradient goes: to an earlier entry, to a leaf, or nowhere.
  struct Edge {
    std::shared_ptr<TapeEntry> entry;
    Tensor leaf;
    Shape shape;
    DType dtype = DType::Float32;
    /// Which of the entry's results the input is.
    int result = 0;
  };

  struct Saved {
    /// Off the tape, since a result that held its own entry would never be freed.
    Tensor tensor;
    uint64_t version = 0;
    /// Which of the entry's inputs or results it is, or -1.
    int input = -1;
    int result = -1;
  };

  struct Watchers {
    GradientHooks hooks;
    /// Set by `retain_grad`.
    std::weak_ptr<TensorState> keeper;
  };

  TapeEntry() = default;
  ~TapeEntry();
  TapeEntry(const TapeEntry&) = delete;
  TapeEntry& operator=(const TapeEntry&) = delete;

  OpLabel label;
  std::vector<Edge> edges;
  std::vector<Saved> saved;
  /// Empty once backward has passed.
  JointGradientRule rule;
  Tensor loss_scale;
  /// By result.
  std::map<int, Watchers> watchers;
  /// If it is set, the saved tensors are there only while `is_recomputed`.
  std::shared_ptr<Recomputation> checkpoint;
  bool is_recomputed = false;
};

uint64_t version_of(const Tensor& tensor);
TapeEntry::Edge edge_to(const Tensor& input);
/// Makes a new tensor the entry's result with this number.
void set_origin(const Tensor& tensor, std::shared_ptr<TapeEntry> entry, int result);

/// Brings a leaf's gradient from the loss scale that it carries to this one.
void rescale_gradient(const Tensor& leaf, const Tensor& scale);

/// Tells the checkpoint whose function is running, if there is one, of a new entry.
void note_for_checkpoint(const std::shared_ptr<TapeEntry>& entry, const std::vector<Tensor>& inputs);
/// Gives all the checkpoint's entries their saved tensors back.
void recompute(const Recomputation& checkpoint);

}  // namespace tapeline
