#pragma once

#include <tapeline/layout.h>

#include <optional>

#include "framework/xla/stablehlo.h"

namespace tapeline::xla {

/// What a buffer holds at one point of a graph. StableHLO has only values, so reading a view becomes slices, transposes
/// and broadcasts, and writing one gives a new value. Only a view that no reshape makes a slice needs a gather.
class Contents {
 public:
  /// `before` gives the elements as the graph finds them. It is called only if they are needed, and then once.
  Contents(int64_t count, std::function<Value()> before) : count_(count), before_(std::move(before)) {}

  Value read(const Layout& view);
  /// The value has the view's dimensions in `order`. `fresh` says that nothing has written these elements before.
  void write(const Layout& view, const Shape& order, const Value& value, bool fresh);
  /// All elements, in one dimension.
  Value flat();

 private:
  struct Part {
    Layout view;
    Shape order;
    Value value;
  };

  /// All elements in their order, in any shape.
  const Value& whole();
  void store(const Part& part);
  void store_parts();
  std::optional<Part> joined_parts(int dim) const;

  int64_t count_;
  std::function<Value()> before_;
  std::optional<Value> whole_;
  /// Fresh writes wait here for a reader, since those of a `cat` are better one concatenation than several updates.
  std::vector<Part> parts_;
};

}  // namespace tapeline::xla
