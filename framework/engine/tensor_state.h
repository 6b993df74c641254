#pragma once

#include <tapeline/autograd.h>

#include <tapeline/graph.h>

namespace tapeline {

class Engine;
struct Buffer;
struct TapeEntry;

/// Of the op that this thread is in the middle of. An OpScope sets it.
inline thread_local OpLabel current_label;

/// What views share. The pending graph refers to the buffer alone, so this dies with the last Tensor.
struct Storage {
  Storage(Engine& engine, int64_t bytes);
  ~Storage();
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;

  std::shared_ptr<Buffer> buffer;
};

using GradientHooks = std::vector<std::shared_ptr<GradientHook>>;

struct TensorState {
  std::shared_ptr<Storage> storage;
  Layout layout;
  bool requires_grad = false;
  /// Null for a leaf.
  std::shared_ptr<TapeEntry> origin;
  /// Which of its origin's results it is.
  int result = 0;
  Tensor grad;
  /// The loss scale that `grad` carries, if any.
  Tensor grad_scale;
  /// A leaf's. Those of a result are in its origin.
  GradientHooks hooks;

  /// Throws for an undefined tensor.
  [[gnu::visibility("hidden")]] static TensorState& of(const Tensor& tensor);
  [[gnu::visibility("hidden")]] static Tensor make(std::shared_ptr<Storage> storage, const Layout& layout);
  static std::weak_ptr<TensorState> watch(const Tensor& tensor) { return tensor.state_; }
};

Engine& engine_of(const Tensor& tensor);

/// New storage for a dense layout. The caller records the nodes that fill it.
Tensor allocate_tensor(const Layout& layout, Engine& engine);
/// Another view of the same storage, off the tape.
Tensor restrided(const Tensor& tensor, const Layout& layout);
/// Makes `tensor`, and every copy of the handle, show `source`'s storage.
void rebind(const Tensor& tensor, const Tensor& source);

}  // namespace tapeline
