// Keeps a graph after it has run, and runs it again on other tensors and numbers.

#include <tapeline/capture.h>
#include <tapeline/check.h>

#include <utility>

#include "framework/engine/engine.h"

namespace tapeline {
namespace {

const std::shared_ptr<Buffer>& buffer_of(const Tensor& tensor) { return TensorState::of(tensor).storage->buffer; }

int slot_in(const PendingGraph& pending, const Buffer& buffer) {
  const auto use = pending.uses.find(&buffer);
  return use == pending.uses.end() ? -1 : use->second.slot;
}

}  // namespace

/// What was pending when `Replay::run` was called, and where its inputs lie in that. It holds no value and no address,
/// so two that are equal differ at most in their numbers and in which memory their buffers stand for.
struct GraphPrefix {
  GraphPrefix(Engine& engine, const std::vector<Tensor>& tensors) : engine(&engine) {
    Engine::Recorder recorder(engine);
    for (const Tensor& tensor : tensors)
      inputs.push_back(tensor.defined() ? recorder.read(tensor, layout_of(tensor)) : View{-1});
    const PendingGraph& pending = engine.own_pending();
    switches = pending.switches;
    structure = pending.graph.structure();
    nodes = pending.graph.nodes.size();
    parameters = pending.parameters.size();
    for (const auto& buffer : pending.buffers) buffer_bytes.push_back(buffer->bytes);
  }

  bool operator==(const GraphPrefix&) const = default;

  Engine* engine;
  Switches switches;
  Graph::Structure structure;
  size_t nodes = 0;
  size_t parameters = 0;
  std::vector<int64_t> buffer_bytes;
  std::vector<View> inputs;
};

class Replay::Recording : public Capture {
 public:
  Recording(Engine& engine, const std::vector<Tensor>& inputs)
      : Capture(Mode::Running), engine_(engine), prefix_(engine, inputs) {}

  /// Calls the function and runs its ops. Gives whether they can be run again.
  bool record(std::vector<Tensor> inputs, const Function& function) {
    {
      const auto lock = engine_.lock();
      PendingGraph& own = engine_.own_pending();
      own.capture = this;
      is_whole_ = own.buffers.size() == prefix_.buffer_bytes.size();  // Unless another thread has just run it.
    }
    watch_from_here([&] {
      function(std::move(inputs));
      const auto lock = engine_.lock();
      if (is_whole_) pending_ = engine_.take_pending();
    });
    if (pending_.buffers.empty()) return false;
    const auto lock = engine_.lock();
    pending_.capture = nullptr;
    find_fixed_buffers();
    run();
    return is_whole_;
  }

  /// If the recording fits, takes the inputs, runs it in place of what is pending, and gives true.
  bool replay(std::vector<Tensor>& inputs) {
    const auto lock = engine_.lock();
    engine_.run_if([&](const PendingGraph& other) {
      const auto is_awaited = [&](const Fixed& fixed) { return other.precedes(*fixed.buffer, true); };
      return !other.is_mine() && std::ranges::any_of(fixed_, is_awaited);
    });
    if (GraphPrefix(engine_of(inputs[0]), inputs) != prefix_) return false;
    const PendingGraph& own = engine_.own_pending();
    const auto is_in_place = [&](const Fixed& fixed) {
      // A result may have been dropped, as when another recording has replaced it.
      return (fixed.is_result || (fixed.buffer->held && !fixed.buffer->failure)) &&
             slot_in(own, *fixed.buffer) == fixed.slot_in_prefix;
    };
    if (!std::ranges::all_of(fixed_, is_in_place)) return false;

    inputs.clear();
    adopt(engine_.take_pending());
    for (const Upload& upload : uploads_) {
      const Tensor tensor = upload.source();
      if (upload.slot >= 0) pending_.buffers[upload.slot] = buffer_of(tensor);
    }
    for (const auto& [index, source] : numbers_) pending_.parameters[index] = source();
    for (const Fixed& fixed : fixed_) {
      if (fixed.is_result) fixed.buffer->memory = nullptr;
      if (fixed.is_written) ++fixed.buffer->version;
    }
    run();
    return true;
  }

  // Later ops might depend on a value that was read, and a graph that has run in part is lost.
  void values_read(bool /*waits*/) override { is_whole_ = false; }
  void run_graph(Executable& executable, const Run& run) override {
    is_whole_ = false;
    executable.run(run);
  }

  void vary_last_parameter(const std::function<double()>& source) {
    const auto lock = engine_.lock();
    numbers_.emplace_back(engine_.own_pending().parameters.size() - 1, source);
  }
  void vary_upload(const Tensor& tensor, const std::function<Tensor()>& source) {
    uploads_.push_back({source, buffer_of(tensor)});
  }

 private:
  /// A tensor's buffer that the function reached by itself, and so is the same in each replay.
  struct Fixed {
    std::shared_ptr<Buffer> buffer;
    /// Or -1.
    int slot_in_prefix;
    bool is_written;
    /// The function made it.
    bool is_result;
  };
  struct Upload {
    std::function<Tensor()> source;
    /// The first one, until its slot is known.
    std::shared_ptr<Buffer> buffer;
    int slot = -1;
  };

  void find_fixed_buffers() {
    for (Upload& upload : uploads_) upload.slot = slot_in(pending_, *std::exchange(upload.buffer, nullptr));
    std::map<int, bool> is_written;
    for (const Node& node : std::span(pending_.graph.nodes).subspan(prefix_.nodes)) {
      for (const Term& term : node.inputs) {
        for (const View& load : term.loads) is_written.try_emplace(load.buffer, false);
      }
      for (const View& output : node.outputs) is_written[output.buffer] = true;
    }
    for (const auto& [slot, written] : is_written) {
      const std::shared_ptr<Buffer>& buffer = pending_.buffers[slot];
      if (slot < prefix_.buffer_bytes.size()) {
        if (written || std::ranges::count(prefix_.inputs, slot, &View::buffer) == 0)
          fixed_.push_back({buffer, slot, written, false});
      } else if (buffer->held && std::ranges::count(uploads_, slot, &Upload::slot) == 0) {
        fixed_.push_back({buffer, -1, written, !buffer->memory});
      }
    }
  }

  /// Puts a prefix's buffers and numbers in the place of the recorded one's.
  void adopt(const PendingGraph& prefix) {
    std::ranges::copy(prefix.parameters, pending_.parameters.begin());
    for (size_t slot = 0; slot < prefix.buffers.size(); ++slot) {
      const bool is_temporary = (pending_.buffers[slot] = prefix.buffers[slot])->is_temporary();
      // Its code may keep a result that it dropped before. That takes another plan of the same nodes.
      if (std::exchange(pending_.graph.buffers[slot].temporary, is_temporary) != is_temporary)
        pending_.executable = nullptr;
    }
  }

  void run() {
    if (const std::exception_ptr failure = engine_.run(pending_)) std::rethrow_exception(failure);
    std::fill_n(pending_.buffers.begin(), prefix_.buffer_bytes.size(), nullptr);
    for (const Upload& upload : uploads_) {
      if (upload.slot >= 0) pending_.buffers[upload.slot] = nullptr;
    }
  }

  Engine& engine_;
  GraphPrefix prefix_;
  PendingGraph pending_;
  /// Whether all the ops are in one graph, and depend on no value.
  std::atomic<bool> is_whole_ = true;
  std::vector<Fixed> fixed_;
  std::vector<std::pair<size_t, std::function<double()>>> numbers_;
  std::vector<Upload> uploads_;
};

Replay::Replay() = default;

Replay::~Replay() = default;

void Replay::run(std::vector<Tensor> inputs, const Function& function) {
  // After an error there is no recording.
  std::unique_ptr<Recording> recording = std::move(recording_);
  if (current_capture != nullptr) {
    const ScopedValue as_in_a_replay(uploads_are_kept, true);
    function(std::move(inputs));
    return evaluate();
  }
  if (!recording || !recording->replay(inputs)) {
    recording = std::make_unique<Recording>(engine_of(inputs.at(0)), inputs);
    if (!recording->record(std::move(inputs), function)) return;
  }
  recording_ = std::move(recording);
}

void prevent_replay() {
  if (auto* recording = dynamic_cast<Replay::Recording*>(current_capture)) recording->values_read(false);
}

Tensor varying_number(const std::function<double()>& source, DType dtype, const Device& device) {
  Tensor number = full({}, source(), dtype, device);
  if (auto* recording = dynamic_cast<Replay::Recording*>(current_capture)) recording->vary_last_parameter(source);
  return number;
}

Tensor varying_upload(const std::function<Tensor()>& upload) {
  const ScopedValue in_each_replay(uploads_are_kept, false);
  Tensor tensor = upload();
  if (auto* recording = dynamic_cast<Replay::Recording*>(current_capture)) recording->vary_upload(tensor, upload);
  return tensor;
}

}  // namespace tapeline
