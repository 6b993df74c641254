#pragma once

#include "framework/cuda/recipe.h"

namespace tapeline::cuda {

/// Writes one kernel's source, and adds its launch to a recipe. Sizes, strides, addresses and parameters are arguments
/// and not text, so that one compiled kernel serves all layers and image sizes.
///
/// The source has the types T, to compute in, and Index, which has 64 bits only where a size needs them. Functions that
/// give text also add arguments, so call at most one in an expression: C++ leaves their order open.
class Kernel {
 public:
  /// As in prelude.cuh.
  static constexpr int kMaxThreads = 512;

  Kernel(Recipe& recipe, std::string name, bool wide) : recipe_(recipe), name_(std::move(name)), wide_(wide) {}

  // These declare a name for the body to use.
  void declare_index(std::string_view name, int64_t value);
  void declare_divisor(std::string_view name, int64_t value);
  void declare_pointer(std::string_view name, std::string_view type, const View& view, int64_t byte_offset = 0);
  /// A Volume, from [N, ..., C].
  void declare_volume(std::string_view name, Shape shape);
  /// `T name(position)`.
  void declare_input(std::string_view name, const KernelOperand& operand);
  /// `name(position, value)`.
  void declare_output(std::string_view name, const KernelOperand& operand);

  // These give text about `position`.
  std::string offset(const Layout& layout);
  std::string load(const View& view);
  std::string store(const View& view, std::string_view value);
  /// Computes the formula's values as v0, v1, ..., and does the stores.
  std::string statements(const Program& program);

  /// One thread runs the body for each `position` from 0 to `count`.
  void launch_over(int64_t count, std::string_view body);
  /// The body is that of a block.
  void launch(int64_t blocks, int threads, std::string_view body);

 private:
  struct Address {
    int word;
    View view;
    int64_t byte_offset;
  };
  struct Parameter {
    int word;
    int index;
  };

  std::string word(uint64_t value);
  std::string index(int64_t value);
  std::string divisor(int64_t value);
  std::string pointer(std::string_view type, const View& view, int64_t byte_offset);
  std::string element(const View& view);
  std::string value_of(const Instruction& instruction, const Program& program);

  Recipe& recipe_;
  std::string name_;
  bool wide_;
  std::string declarations_;
  std::vector<uint64_t> words_;
  std::vector<Address> addresses_;
  std::vector<Parameter> parameters_;
  /// Views that step alike share their arithmetic.
  std::vector<std::pair<Layout, std::string>> offsets_;
  int64_t largest_index_ = 0;
};

}  // namespace tapeline::cuda
