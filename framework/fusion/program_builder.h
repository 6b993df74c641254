#pragma once

#include "framework/fusion/passes.h"

namespace tapeline {

/// Joins nodes into one Program. A load of what an earlier node stored becomes that node's value.
class ProgramBuilder {
 public:
  ProgramBuilder(int64_t count, bool wide);

  const Program& program() const { return program_; }

  /// Adds a map or a reduction, whose indices become positions in the given order of dimensions.
  void add(const Node& node, const Shape& order);
  /// Makes a term the program's result.
  void set_result(const Term& term);
  /// Stores the value that a kernel hands in.
  void store_incoming(const View& target, bool is_streamed);

  /// Whether adding the node keeps the meaning of running it afterwards, and the program small enough.
  bool accepts(const Node& node, const Shape& order) const;
  /// Whether the node reads, element for element, a whole tensor that the program reads or writes.
  bool shares_memory_with(const Node& node, const Shape& order) const;

  /// Drops the stores to buffers that are not `needed`, and what only they used.
  Program finish(const std::vector<bool>& needed) &&;

 private:
  int add_term(const Term& term, const Shape& order);
  int load(const View& view);
  void store(int value, const View& target);

  Program program_;
};

/// The view in positions.
View flattened(const View& view, const Shape& order);

}  // namespace tapeline
