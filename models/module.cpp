#include <fnmatch.h>
#include <tapeline/backend.h>
#include <tapeline/check.h>
#include <tapeline/module.h>
#include <tapeline/text.h>

#include <set>

#include "framework/engine/tensor_state.h"

namespace tapeline {
namespace {

/// What the names below `subtree` start with.
std::string prefix_of(std::string_view subtree) {
  return subtree.empty() || subtree.ends_with('.') ? std::string(subtree) : fmt::format("{}.", subtree);
}

/// How a convolution's weight [outputs, inputs, taps...] lies on a device, from the slowest dimension to the fastest.
Shape weight_order(const Device& device, int rank) {
  Shape order = channels_last_order(rank);
  if (!device_types().at(device.type).channels_last_weights) std::rotate(order.begin(), order.begin() + 1, order.end());
  return order;
}

/// A tensor that lies as its device's weights do will lie as those of the other. Gradients and slots then follow it.
Tensor moved(const Tensor& tensor, const Device& device) {
  const int rank = tensor.dim();
  if (rank < 3 || !layout_of(tensor).permuted(weight_order(tensor.device(), rank)).is_contiguous())
    return tensor.to(device);
  const Shape order = weight_order(device, rank);
  if (layout_of(tensor).permuted(order).is_contiguous()) return tensor.to(device);
  // The host reorders it, so that no kernel is compiled for that.
  return tensor.to(Device()).permute(order).contiguous().permute(inverse_order(order)).to(device);
}

}  // namespace

Tensor Module::forward(const Tensor& /*x*/) { fail("this module has no forward of one input"); }

std::vector<Tensor> Module::parameters() const {
  std::vector<Tensor> result;
  for (const auto& entry : named_parameters()) result.push_back(entry.second);
  return result;
}

NamedTensors Module::named_parameters() const {
  NamedTensors found;
  collect("", false, found);
  std::set<const void*> seen;  // A tied parameter is listed once, and so steps once.
  std::erase_if(found, [&](const auto& entry) { return !seen.insert(entry.second.identity()).second; });
  return found;
}

NamedTensors Module::named_tensors() const {
  NamedTensors found;
  collect("", true, found);
  return found;
}

NamedTensors Module::state_dict() const {
  NamedTensors found = named_tensors();
  for (auto& entry : found) entry.second = entry.second.detach();
  return found;
}

void Module::collect(const std::string& prefix, bool with_buffers, NamedTensors& found) const {
  for (size_t i = 0; i < tensors_.size(); ++i) {
    if (with_buffers || is_parameter_[i]) found.emplace_back(prefix + tensors_[i].first, tensors_[i].second);
  }
  for (const auto& [name, child] : children_) child->collect(prefix + name + ".", with_buffers, found);
}

void Module::load_state_dict(const NamedTensors& state) { load_subtree("", state); }

void Module::load_subtree(std::string_view subtree, const NamedTensors& state, std::optional<std::string_view> source) {
  const std::string own_prefix = prefix_of(subtree), given_prefix = prefix_of(source.value_or(subtree));
  // Both have the names of `state`, in which the caller will look for what is wrong.
  TensorFile given, own;
  for (const auto& [name, tensor] : state) {
    if (name.starts_with(given_prefix)) given.tensors.emplace_back(name, tensor);
  }
  for (const auto& [name, tensor] : state_dict()) {
    if (name.starts_with(own_prefix)) own.tensors.emplace_back(given_prefix + name.substr(own_prefix.size()), tensor);
  }
  if (own.tensors.empty() && !subtree.empty()) fail<InputError>("the model has no tensor below '{}'", subtree);

  std::string problems;
  for (const auto& [name, tensor] : own.tensors) {
    const Tensor found = given.find(name);
    if (!found.defined()) {
      problems += fmt::format("\n  {} is missing", name);
    } else if (found.shape() != tensor.shape()) {
      problems +=
          fmt::format("\n  {} has the shape {}, not {}", name, to_string(found.shape()), to_string(tensor.shape()));
    }
  }
  for (const auto& entry : given.tensors) {
    const std::string& name = entry.first;
    if (!own.find(name).defined() && !name.ends_with("num_batches_tracked"))
      problems += fmt::format("\n  {} is not in the model", name);
  }
  if (!problems.empty()) fail<InputError>("the weights do not fit the model:{}", problems);
  for (const auto& [name, tensor] : own.tensors) tensor.copy_(given.find(name).detach());
}

std::vector<Tensor> Module::parameters_matching(const std::string& glob) const {
  NamedTensors all;
  collect("", false, all);
  std::vector<Tensor> found;
  std::set<const void*> seen;
  std::vector<std::string> tops;
  for (const auto& [name, tensor] : all) {
    if (::fnmatch(glob.c_str(), name.c_str(), 0) == 0 && seen.insert(tensor.identity()).second) found.push_back(tensor);
    const size_t dot = name.find('.');
    const std::string top = dot == std::string::npos ? name : name.substr(0, dot) + ".*";
    if (std::ranges::count(tops, top) == 0) tops.push_back(top);
  }
  if (found.empty()) fail<InputError>("'{}' matches no parameter; the model has {}", glob, join(tops, ", "));
  return found;
}

void Module::set_frozen(const std::vector<Tensor>& parameters, bool frozen) {
  bool is_touched = false, learns = false, has_buffers = false;
  for (size_t i = 0; i < tensors_.size(); ++i) {
    const Tensor& own = tensors_[i].second;
    const auto is_own = [&](const Tensor& given) { return given.identity() == own.identity(); };
    if (is_parameter_[i] && std::ranges::any_of(parameters, is_own)) {
      own.set_requires_grad(!frozen).set_grad({});
      is_touched = true;
    }
    learns |= own.requires_grad();
    has_buffers |= !is_parameter_[i];
  }
  if (is_touched) keeps_statistics_ = has_buffers && !learns;
  for (const auto& child : children_) child.second->set_frozen(parameters, frozen);
}

EvalScope::EvalScope(Module& module) : modes_{{&module, module.training_}} {
  for (size_t index = 0; index < modes_.size(); ++index) {
    for (const auto& child : modes_[index].first->children_)
      modes_.emplace_back(child.second.get(), child.second->training_);
  }
  module.eval();
}

EvalScope::~EvalScope() {
  for (const auto& [module, training] : modes_) module->training_ = training;
}

void Module::train(bool training) {
  training_ = training;
  for (const auto& child : children_) child.second->train(training);
}

void Module::to(const Device& device) {
  require_device(device);
  for (const auto& entry : named_tensors()) rebind(entry.second, moved(entry.second.detach(), device));
}

void Module::to(DType dtype) {
  TAPELINE_CHECK(is_floating(dtype), "a module's dtype must be floating-point, not {}", to_string(dtype));
  for (const auto& entry : named_tensors()) {
    if (is_floating(entry.second.dtype())) rebind(entry.second, entry.second.detach().to(dtype));
  }
}

Tensor Module::register_parameter(std::string name, Tensor value) {
  register_buffer(std::move(name), value);
  TensorState::of(value).origin = nullptr;
  tensors_.back().second = value.set_requires_grad();
  is_parameter_.back() = true;
  return value;
}

Tensor Module::register_buffer(std::string name, Tensor value) {
  TAPELINE_CHECK(std::ranges::count(tensors_, name, &NamedTensors::value_type::first) == 0,
                 "the module already has a tensor '{}'", name);
  if (value.requires_grad()) value = value.detach();
  tensors_.emplace_back(std::move(name), value);
  is_parameter_.push_back(false);
  return value;
}

Module& Module::adopt(std::string name, std::unique_ptr<Module> child) {
  TAPELINE_CHECK(child && std::ranges::none_of(children_, [&](const auto& other) { return other.first == name; }),
                 "the child '{}' is null, or its name is taken", name);
  child->train(training_);
  return *children_.emplace_back(std::move(name), std::move(child)).second;
}

}  // namespace tapeline
