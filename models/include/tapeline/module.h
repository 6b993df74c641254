#pragma once

#include <tapeline/safetensors.h>
#include <tapeline/tensor.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#pragma GCC visibility push(default)

namespace tapeline {

/// A tree of named parameters and buffers, as in PyTorch. Parameters are drawn from current_random_stream().
class Module {
 public:
  Module() = default;
  virtual ~Module() = default;
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;

  /// Throws, unless overridden: containers and modules of several inputs have none.
  virtual Tensor forward(const Tensor& x);
  Tensor operator()(const Tensor& x) { return forward(x); }

  std::vector<Tensor> parameters() const;
  NamedTensors named_parameters() const;
  /// Parameters and buffers, in the order of PyTorch's state_dict. They share the module's storage.
  NamedTensors state_dict() const;
  /// The same as the module's own handles, which follow `to`.
  NamedTensors named_tensors() const;
  /// Copies values in. Missing, misshapen and unknown tensors are one InputError that lists them, and nothing changes;
  /// `num_batches_tracked` is ignored.
  void load_state_dict(const NamedTensors& state);
  /// The same for the tensors below one name, such as "encoder". In `state` they are below `source`, which by default
  /// is that name too, and "" for the top. Tensors outside the subtree are left alone.
  void load_subtree(std::string_view subtree, const NamedTensors& state, std::optional<std::string_view> source = {});

  /// Those whose names match a glob, such as "encoder.*". Throws InputError if there are none.
  std::vector<Tensor> parameters_matching(const std::string& glob) const;
  /// Stops these parameters' gradients. A layer with running statistics, all of whose parameters are frozen, is in
  /// evaluation mode from then on.
  void freeze(const std::vector<Tensor>& parameters) { set_frozen(parameters, true); }
  void unfreeze(const std::vector<Tensor>& parameters) { set_frozen(parameters, false); }

  void train(bool training = true);
  void eval() { train(false); }
  bool is_training() const { return training_ && !keeps_statistics_; }

  /// Moves the tensors in place, so handles to them stay good. Make the optimizer afterwards.
  void to(const Device& device);
  void to(DType dtype);

 protected:
  /// `value` itself becomes the parameter: a leaf that requires a gradient. Registering it twice ties the two.
  Tensor register_parameter(std::string name, Tensor value);
  Tensor register_buffer(std::string name, Tensor value);

  /// Makes a child. Its name may hold dots, as in "encoder.0".
  template <class Child, class... Args>
  Child& add_module(const std::string& name, Args&&... args) {
    return static_cast<Child&>(adopt(name, std::make_unique<Child>(std::forward<Args>(args)...)));
  }
  Module& adopt(std::string name, std::unique_ptr<Module> child);

 private:
  NamedTensors tensors_;
  std::vector<bool> is_parameter_;
  std::vector<std::pair<std::string, std::unique_ptr<Module>>> children_;
  bool training_ = true;
  bool keeps_statistics_ = false;

  friend class EvalScope;
  void set_frozen(const std::vector<Tensor>& parameters, bool frozen);
  void collect(const std::string& prefix, bool with_buffers, NamedTensors& found) const;
};

/// Puts a module in evaluation mode until the end of the scope. Each of its parts then has the mode that it had.
class EvalScope {
 public:
  explicit EvalScope(Module& module);
  ~EvalScope();
  EvalScope(const EvalScope&) = delete;
  EvalScope& operator=(const EvalScope&) = delete;

 private:
  std::vector<std::pair<Module*, bool>> modes_;
};

}  // namespace tapeline

#pragma GCC visibility pop
