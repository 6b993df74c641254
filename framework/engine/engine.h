#pragma once

#include <tapeline/backend.h>
#include <tapeline/capture.h>
#include <tapeline/embedding.h>
#include <tapeline/execution.h>

#include <atomic>
#include <list>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "framework/engine/tensor_state.h"

namespace tapeline {

/// A tensor's memory, which may not exist until a pending graph runs.
struct Buffer {
  Engine& engine;
  const int64_t bytes;
  std::unique_ptr<DeviceMemory> memory;
  /// Whether a Tensor still refers to it.
  std::atomic<bool> held = true;
  /// Why its values were not computed.
  std::exception_ptr failure;
  /// How many graphs its engine had run or planned, up to the last that used it.
  int64_t last_run = 0;
  /// How many parties outside the engine may read or write its memory.
  std::atomic<int> sharers = 0;
  /// The number of writes in place, which the tape checks.
  uint64_t version = 0;

  bool is_temporary() const { return !memory && !held; }
};

/// Whose work a pending graph is: a thread's, or that of a dry capture on it.
struct GraphOwner {
  /// This thread's. It dies with the thread.
  static std::shared_ptr<GraphOwner>& current();

  /// The results that a dry capture has only planned.
  std::vector<std::shared_ptr<Buffer>> planned;
};

/// This thread's innermost, or null.
inline thread_local Capture* current_capture = nullptr;
/// Whether a replay would keep what is uploaded now, so that no capture needs to hear of it.
inline thread_local bool uploads_are_kept = false;

/// Ops that have been called and have not run, with the buffers and numbers that they refer to.
struct PendingGraph {
  struct Use {
    int slot;
    bool writes = false;
  };

  std::weak_ptr<GraphOwner> owner;
  /// These two are as they were when its nodes were recorded, whichever thread runs them.
  Capture* capture = nullptr;
  Switches switches;
  Graph graph;
  std::vector<std::shared_ptr<Buffer>> buffers;
  std::unordered_map<const Buffer*, Use> uses;
  std::vector<double> parameters;
  /// Once it has run.
  std::shared_ptr<Executable> executable;

  bool is_mine() const { return owner.lock() == GraphOwner::current(); }
  bool is_dry() const { return capture != nullptr && capture->mode() == Capture::Mode::Dry; }
  /// Whether it has to run before another graph reads or writes the buffer.
  bool precedes(const Buffer& buffer, bool writes) const;
};

/// One device, with a pending graph for each owner. Graphs run one at a time.
class Engine {
 public:
  static constexpr size_t kMaxCachedPlans = 32;

  /// Adds one node to this thread's pending graph.
  class Recorder {
   public:
    explicit Recorder(Engine& engine);

    /// These first run other threads' graphs where the order matters, so a tensor is right on any thread.
    View read(const Tensor& tensor, const Layout& layout) { return view(tensor, layout, false); }
    View write(const Tensor& tensor, const Layout& layout) { return view(tensor, layout, true); }
    /// A number that the plan takes as an input.
    Expr parameter(double value);
    void add(Node node) { pending_.graph.nodes.push_back(std::move(node)); }

   private:
    View view(const Tensor& tensor, const Layout& layout, bool writes);

    Engine& engine_;
    std::scoped_lock<std::recursive_mutex> lock_;
    PendingGraph& pending_;
  };

  /// Opens the device on first use.
  static Engine& of(const Device& device);

  const Device& device() const { return device_; }
  const Backend& backend() const { return *backend_; }

  /// Runs this thread's graph, and gives its first failure.
  std::exception_ptr evaluate();
  void upload(Buffer& buffer, std::span<const std::byte> bytes);
  /// First runs the graph that writes the buffer.
  void download(std::span<std::byte> bytes, const Buffer& buffer, int64_t byte_offset);
  /// Runs the graphs that read or write the buffer.
  void settle(const Buffer& buffer);

  // For a Replay, which holds the lock around the others.
  std::unique_lock<std::recursive_mutex> lock() { return std::unique_lock(mutex_); }
  PendingGraph& own_pending();
  /// Removes this thread's graph without running it.
  PendingGraph take_pending();
  /// Runs and removes the chosen graphs, and gives the first failure of this thread's.
  std::exception_ptr run_if(const std::function<bool(const PendingGraph&)>& chosen);
  std::exception_ptr run(PendingGraph& pending);

 private:
  friend void before_fork();
  friend void after_fork(bool is_child);

  struct CachedPlan {
    Graph::Structure structure;
    Switches switches;
    std::string instruction_set;
    std::shared_ptr<Executable> executable;
  };

  Engine(Device device, std::unique_ptr<Backend> backend) : device_(std::move(device)), backend_(std::move(backend)) {}

  void compile_and_run(PendingGraph& pending, Failures& failures);
  std::shared_ptr<Executable> executable_for(const Graph& graph);

  Device device_;
  std::unique_ptr<Backend> backend_;
  /// Recursive, so that a kernel that calls an op gets an error and no deadlock.
  std::recursive_mutex mutex_;
  bool running_ = false;
  int64_t runs_ = 0;
  /// The last of them that a capture has heard of a wait for.
  int64_t awaited_ = 0;
  std::list<PendingGraph> pending_;
  /// The most recently used first.
  std::list<CachedPlan> plans_;
};

}  // namespace tapeline
