#pragma once

#include <tapeline/autocast.h>
#include <tapeline/formula.h>
#include <tapeline/layout.h>

#include <any>
#include <exception>

#pragma GCC visibility push(default)

// The pending graph: nodes in the order of their calls, over numbered buffers. It holds no address and no value.
namespace tapeline {

class Op;

/// The user's call that a node is part of.
struct OpLabel {
  /// A registered name or a literal, so that it outlives every plan.
  std::string_view name;
  bool is_gradient = false;
  std::optional<CastPolicy> cast_policy;
  /// Equal for the nodes of one call.
  int64_t call = 0;

  std::string text() const { return std::string(name) + (is_gradient ? "_backward" : ""); }
};

// The constants of docs/order-of-sums.md. A change to them needs a new numerics version.

/// A sum over data is a tree over parts of at most this many terms.
inline constexpr int64_t kPartTerms = 256;

/// Reduces the middle of a term seen as [outer, length, inner]. Only `length` bears on the order.
struct ReductionShape {
  int64_t outer = 1;
  int64_t length = 1;
  int64_t inner = 1;

  static constexpr int64_t kLanes = 16;

  int64_t blocks() const { return divide_up(length, kPartTerms); }
  bool operator==(const ReductionShape&) const = default;
};

struct View {
  int buffer = 0;
  Layout layout;

  bool operator==(const View&) const = default;
};

/// A value for each index of `shape`, from loads of that shape.
struct Term {
  Shape shape;
  DType dtype = DType::Float32;
  std::vector<View> loads;
  Formula formula;
  int result = 0;
  /// The nodes that were inlined into it directly. Their own terms list the rest.
  std::vector<int> inlined;

  static Term loading(const View& view);
};

/// A kernel's settings, in a type of its op's own that has ==.
class Attributes {
 public:
  Attributes() = default;
  template <class T>
  explicit Attributes(T value)
      : value_(std::move(value)),
        equal_([](const Attributes& a, const Attributes& b) { return a.as<T>() == b.as<T>(); }) {}

  template <class T>
  const T& as() const {
    return std::any_cast<const T&>(value_);
  }
  bool operator==(const Attributes& other) const {
    return value_.type() == other.value_.type() && (equal_ == nullptr || equal_(*this, other));
  }

 private:
  std::any value_;
  bool (*equal_)(const Attributes&, const Attributes&) = nullptr;
};

struct Node {
  enum class Kind : uint8_t { Map, Reduce, Kernel };

  Kind kind = Kind::Map;
  OpLabel label;
  /// One, but for a kernel.
  std::vector<Term> inputs;
  std::vector<View> outputs;
  /// Computes in float64.
  bool wide = false;
  /// Nothing has read or written the outputs' elements before.
  bool fresh = true;
  /// A map that only converts. Its rounding is never dropped.
  bool is_copy = false;

  /// Add, Minimum or Maximum.
  Primitive fold = Primitive::Add;
  ReductionShape reduction;

  const Op* op = nullptr;
  Attributes attributes;
  /// The kernel reads and writes through fused expressions.
  bool streams = false;

  /// Planning has made it unnecessary.
  bool removed = false;
};

struct BufferInfo {
  int64_t bytes = 0;
  /// It has no memory yet, and no Tensor refers to it.
  bool temporary = false;
};

/// Null where all went well.
using Failures = std::vector<std::exception_ptr>;

struct Graph {
  /// Equal for graphs that can share a plan.
  struct Structure {
    std::array<uint64_t, 2> hash;
    std::vector<Attributes> attributes;

    bool operator==(const Structure&) const = default;
  };

  std::vector<Node> nodes;
  std::vector<BufferInfo> buffers;

  Structure structure() const;
  /// The buffers that it makes, and that outlive it.
  std::vector<int> results() const;
  /// Passes each node's failure on to the nodes that depend on it, and gives the failure that each buffer ends with.
  Failures spread(Failures& of_nodes) const;
};

}  // namespace tapeline

#pragma GCC visibility pop
