#include "train/export/onnx/network.h"

namespace tapeline::exporting {
namespace {

/// A slice may end at INT64_MAX, which as a double is too large to convert back.
int64_t as_integer(double value) { return static_cast<int64_t>(std::clamp(value, -0x1p62, 0x1p62)); }

OnnxGraph::Constant constant_of(const Tensor& tensor, const Name& name) {
  std::string bytes(tensor.numel() * size_of(tensor.dtype()), '\0');
  tensor.read_bytes(std::as_writable_bytes(std::span(bytes)));
  return {name, tensor.dtype(), listed(tensor.shape()), std::move(bytes)};
}

}  // namespace

CallSite::CallSite(OnnxGraph& graph, Sizes& sizes, const Probes& probes, size_t index, Names names)
    : graph(graph), sizes_(&sizes), probes_(&probes), index_(index), names_(std::move(names)) {
  // ONNX Runtime lacks most kernels for them.
  if (is_floating(result_dtype()) && result_dtype() != DType::Float32)
    refuse(fmt::format("gives {}, but an exported model computes in float32", to_string(result_dtype())));
}

Name CallSite::input(size_t input, DType dtype) {
  if (is_number(input)) return scalar(option(Recording::number_key(input))[0], dtype);
  return !has(input) || this->dtype(input) == dtype ? this->input(input) : graph.cast(this->input(input), dtype);
}

std::vector<Series> CallSite::option(const std::string& name) {
  return probes_->option(index_, *read_.insert(name).first);
}

std::string CallSite::text(const std::string& name) { return call().options.text(*read_.insert(name).first); }

double CallSite::fixed(const Series& series, const std::string& what) const {
  if (!is_fixed(series)) refuse(fmt::format("has a {} that follows the input's size, but in ONNX it is fixed", what));
  return series[0];
}

Integers CallSite::integers(const std::string& name) {
  Integers values;
  for (const Series& entry : option(name)) values.push_back(as_integer(fixed(entry, name)));
  return values;
}

Integers CallSite::for_each_axis(const std::string& name) {
  const Integers values = integers(name);
  return values.size() == 1 ? Integers(rank(0) - 2, values[0]) : values;
}

Name CallSite::scalar(const Series& series, DType dtype) {
  if (is_fixed(series)) return graph.scalar(series[0], dtype);
  const std::optional<Name> found = sizes_->find(series);
  if (!found) refuse("takes a number that follows the input's size, by a rule that export cannot work out");
  return dtype == DType::Float64 ? *found : graph.cast(*found, dtype);
}

Name CallSite::list(const std::vector<Series>& entries) {
  if (std::ranges::all_of(entries, is_fixed)) {
    Integers values;
    for (const Series& entry : entries) values.push_back(as_integer(entry[0]));
    return graph.integers(values);
  }
  std::vector<Name> parts;
  for (const Series& entry : entries)
    parts.push_back(graph.add("Unsqueeze", {scalar(entry, DType::Int64), graph.integers({0})}));
  return graph.concat(parts);
}

void CallSite::refuse(const std::string& reason) const { fail<InputError>("the op '{}' {}", call().name, reason); }

void CallSite::require_all_options_read() const {
  if (call().op == nullptr || !call().formula.empty()) return;
  for (const auto& [name, usual] : call().op->definition().options.values()) {
    const bool is_usual =
        call().options.values().at(name) == usual && std::ranges::all_of(probes_->option(index_, name), is_fixed);
    if (!is_usual && !read_.contains(name)) refuse(fmt::format("has no ONNX form with the option '{}'", name));
  }
}

Name add_network(OnnxGraph& graph, const Request::Member& member, const std::string& prefix, const Name& x) {
  const Probes probes(member);
  const Recording& recording = probes.first();
  NamedTensors unwritten = member.model->state_dict();
  std::vector<Name> names(recording.values.size());
  names[0] = x;
  const auto name_of = [&](int value) {
    if (!names[value].empty()) return names[value];
    const Tensor& tensor = recording.values[value].constant;
    const auto weight =
        std::ranges::find_if(unwritten, [&](const auto& entry) { return entry.second.shares_storage(tensor); });
    names[value] = graph.add(constant_of(tensor, weight == unwritten.end() ? "" : prefix + weight->first));
    if (weight != unwritten.end()) unwritten.erase(weight);
    return names[value];
  };

  Sizes sizes(graph);
  sizes.learn(x, probes.shape(0));
  for (size_t index = 0; index < recording.calls.size(); ++index) {
    const Recording::Call& call = recording.calls[index];
    CallSite site(graph, sizes, probes, index, name_of);
    const Form form = call.formula.empty() ? find_form(call.name) : expression_form;
    names[call.result] = form(site);
    site.require_all_options_read();
    sizes.learn(names[call.result], site.result_shape());
  }
  const Name result = name_of(recording.output);
  return recording.values[recording.output].dtype == DType::Float32 ? result : graph.cast(result, DType::Float32);
}

}  // namespace tapeline::exporting
