#pragma once

#include <set>

#include "train/export/onnx/sizes.h"

namespace tapeline::exporting {

/// Adds the member's forward pass to the graph, and gives its result. x's sizes are multiples of the model's strides.
/// `prefix` goes before the names of its weights.
Name add_network(OnnxGraph& graph, const Request::Member& member, const std::string& prefix, const Name& x);

/// One recorded call, as the form that translates it sees it. Every accessor either gives what holds for all sizes, or
/// refuses the export.
class CallSite {
 public:
  using Names = std::function<Name(int value)>;
  CallSite(OnnxGraph& graph, Sizes& sizes, const Probes& probes, size_t index, Names names);

  const Recording::Call& call() const { return probes_->first().calls[index_]; }
  bool has(size_t input) const { return call().inputs[input] != Recording::kLeftOut; }
  bool is_number(size_t input) const { return call().inputs[input] == Recording::kNumber; }
  /// Empty if it is left out.
  Name input(size_t input) const { return has(input) ? names_(call().inputs[input]) : ""; }
  Name input(size_t input, DType dtype);
  DType dtype(size_t input) const { return value(input).dtype; }
  int rank(size_t input) const { return value(input).shape.size(); }
  std::vector<Series> shape(size_t input) const { return probes_->shape(call().inputs[input]); }
  DType result_dtype() const { return probes_->first().values[call().result].dtype; }
  std::vector<Series> result_shape() const { return probes_->shape(call().result); }

  std::vector<Series> option(const std::string& name);
  std::string text(const std::string& name);
  // For options that become attributes, and so may not follow the size.
  double fixed(const Series& series, const std::string& what) const;
  double number(const std::string& name) { return fixed(option(name).at(0), name); }
  int64_t whole(const std::string& name) { return static_cast<int64_t>(number(name)); }
  Integers integers(const std::string& name);
  /// Repeats a single value for each spatial axis of the first input.
  Integers for_each_axis(const std::string& name);
  /// An axis of the first input, counted from the front.
  int64_t axis(const std::string& name) { return (whole(name) + rank(0)) % std::max(rank(0), 1); }

  // For numbers that the graph can compute.
  Name scalar(const Series& series, DType dtype);
  /// A list of int64.
  Name list(const std::vector<Series>& entries);

  /// `reason` follows the op's name.
  [[noreturn]] void refuse(const std::string& reason) const;
  /// So that an op which gains an option is refused, until its form knows of it.
  void require_all_options_read() const;

  OnnxGraph& graph;

 private:
  const Recording::Value& value(size_t input) const { return probes_->first().values[call().inputs[input]]; }

  Sizes* sizes_;
  const Probes* probes_;
  size_t index_;
  Names names_;
  std::set<std::string> read_;
};

/// Adds the nodes of one call, and gives its result.
using Form = Name (*)(CallSite& call);
/// For a built-in op, a view, a cast or a new tensor. Null if there is none.
Form find_form(std::string_view name);

// Forms that have files of their own.
Name expression_form(CallSite& call);
Name resize_form(CallSite& call);
Name adaptive_pool_form(CallSite& call);

}  // namespace tapeline::exporting
