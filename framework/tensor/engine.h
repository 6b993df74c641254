#pragma once

#include <tapeline/embedding.h>

#include <atomic>
#include <list>
#include <mutex>
#include <unordered_map>

#include "framework/graph/backend.h"
#include "framework/tensor/settings.h"
#include "framework/tensor/tensor_state.h"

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
};

/// Whose work a pending graph is: a thread's, or that of a dry run on it.
struct Author {
  /// This thread's. It dies with the thread.
  static std::shared_ptr<Author>& current();

  TraceReport* trace = nullptr;
  Trace::Mode trace_mode = Trace::Mode::PlanOnly;
  /// Set in a dry run, where it takes the place of running.
  std::function<void(const Graph&, const std::vector<std::shared_ptr<Buffer>>&)> inspect;
  /// Set in a dry run, to add up what running would cost.
  Cost* cost = nullptr;
  /// The dry run stands for a replay, which keeps the constants that were uploaded while it was recorded.
  bool keeps_uploads = false;
};

/// One device, with a pending graph for each author. Graphs run one at a time.
class Engine {
  struct Pending;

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
    Pending& pending_;
  };

  /// Opens the device on first use.
  static Engine& of(const Device& device);

  const Device& device() const { return device_; }
  const Backend& backend() const { return *backend_; }
  bool runs_ahead() const { return device_types().at(device_.type).runs_ahead; }

  /// Runs this thread's graph, and gives its first failure.
  std::exception_ptr evaluate();
  void upload(Buffer& buffer, std::span<const std::byte> bytes);
  /// First runs the graph that writes the buffer.
  void download(std::span<std::byte> bytes, const Buffer& buffer, int64_t byte_offset);
  /// Runs the graphs that read or write the buffer.
  void settle(const Buffer& buffer);

 private:
  friend void before_fork();
  friend void after_fork(bool is_child);
  friend class Replay;

  struct Pending {
    struct Use {
      int slot;
      bool writes = false;
    };

    std::weak_ptr<Author> author;
    /// As they were when its nodes were recorded.
    Author circumstances;
    Settings settings;
    Graph graph;
    std::vector<std::shared_ptr<Buffer>> buffers;
    std::unordered_map<const Buffer*, Use> uses;
    std::vector<double> parameters;
    /// Set by a Replay, until its author reads a value, on which later ops might depend.
    bool is_unseen = false;
    /// Once it has run.
    std::shared_ptr<Executable> executable;

    bool is_mine() const { return author.lock() == Author::current(); }
    /// Whether it has to run before another graph reads or writes the buffer.
    bool precedes(const Buffer& buffer, bool writes) const;
  };

  struct CachedPlan {
    Graph::Structure structure;
    Settings settings;
    std::string instruction_set;
    std::shared_ptr<Executable> executable;
  };

  Engine(Device device, std::unique_ptr<Backend> backend) : device_(std::move(device)), backend_(std::move(backend)) {}

  Pending& own_pending();
  /// Runs and removes the chosen graphs, and gives the first failure of this thread's.
  std::exception_ptr run_if(const std::function<bool(const Pending&)>& chosen);
  std::exception_ptr run(Pending& pending);
  void compile_and_run(Pending& pending, Failures& failures);
  std::shared_ptr<Executable> executable_for(const Graph& graph);

  Device device_;
  std::unique_ptr<Backend> backend_;
  /// Recursive, so that a kernel that calls an op gets an error and no deadlock.
  std::recursive_mutex mutex_;
  bool running_ = false;
  int64_t runs_ = 0;
  /// The last of them that a dry run has counted a wait for.
  int64_t awaited_ = 0;
  std::list<Pending> pending_;
  /// The most recently used first.
  std::list<CachedPlan> plans_;
};

}  // namespace tapeline
