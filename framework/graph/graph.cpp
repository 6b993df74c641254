// A graph's structure, by which plans are cached, and the spread of failures through it.

#include <tapeline/graph.h>

#include <xxhash.h>

namespace tapeline {
namespace {

/// Lists every field that a plan depends on, with lengths, so that no two graphs give the same words.
class Description {
 public:
  template <class... Values>
  void add(const Values&... values) {
    (add_one(values), ...);
  }

  std::array<uint64_t, 2> hash() const {
    const XXH128_hash_t hash = XXH3_128bits(words_.data(), used_ * sizeof(uint64_t));
    return {hash.low64, hash.high64};
  }

 private:
  /// A full list makes way for its own hash, so that it stays in the cache.
  void add_word(uint64_t word) {
    if (used_ == words_.size()) {
      std::ranges::copy(hash(), words_.begin());
      used_ = 2;
    }
    words_[used_++] = word;
  }

  template <class Value>
  void add_one(const Value& value) {
    if constexpr (requires { value.size(); }) {
      add(value.size());
      for (const auto& element : value) add(element);
    } else if constexpr (std::is_pointer_v<Value>) {
      add_word(reinterpret_cast<uintptr_t>(value));
    } else {
      add_word(static_cast<uint64_t>(value));
    }
  }
  void add_one(double value) { add_word(std::bit_cast<uint64_t>(value)); }
  void add_one(const View& view) {
    add(view.buffer, view.layout.shape, view.layout.strides, view.layout.offset, view.layout.dtype);
  }
  void add_one(const Instruction& step) { add(step.primitive, step.arguments, step.literal); }
  void add_one(const Term& term) { add(term.shape, term.dtype, term.loads, term.formula.code(), term.result); }
  void add_one(const BufferInfo& buffer) { add(buffer.bytes, buffer.temporary); }
  void add_one(const Node& node) {
    const auto& policy = node.label.cast_policy;
    add(node.label.name.data(), node.label.is_gradient, policy ? static_cast<int>(*policy) : -1);
    add(node.kind, node.inputs, node.outputs, node.wide, node.fresh, node.is_copy, node.fold);
    add(node.reduction.outer, node.reduction.length, node.reduction.inner, node.op);
  }

  std::array<uint64_t, 1024> words_{};
  size_t used_ = 0;
};

}  // namespace

Term Term::loading(const View& view) {
  Term term{view.layout.shape, view.layout.dtype, {view}};
  term.result = term.formula.add(Instruction{Primitive::Load});
  return term;
}

Graph::Structure Graph::structure() const {
  Description description;
  description.add(nodes, buffers);
  Structure result{description.hash()};
  for (const Node& node : nodes) {
    if (node.kind == Node::Kind::Kernel) result.attributes.push_back(node.attributes);
  }
  return result;
}

std::vector<int> Graph::results() const {
  std::vector<bool> is_new(buffers.size());
  for (const Node& node : nodes) {
    for (const View& output : node.outputs) is_new[output.buffer] = is_new[output.buffer] || node.fresh;
  }
  std::vector<int> found;
  for (int buffer = 0; buffer < buffers.size(); ++buffer) {
    if (is_new[buffer] && !buffers[buffer].temporary) found.push_back(buffer);
  }
  return found;
}

Failures Graph::spread(Failures& of_nodes) const {
  Failures of_buffers(buffers.size());
  for (size_t index = 0; index < nodes.size(); ++index) {
    std::exception_ptr& failure = of_nodes[index];
    for (const Term& term : nodes[index].inputs) {
      for (const View& load : term.loads) failure = failure ? failure : of_buffers[load.buffer];
    }
    for (const auto& [buffer, layout] : nodes[index].outputs) {
      if (failure || layout.covers(buffers[buffer].bytes)) of_buffers[buffer] = failure;
    }
  }
  return of_buffers;
}

}  // namespace tapeline
