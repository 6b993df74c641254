#pragma once

#include <tapeline/module.h>
#include <tapeline/op.h>

#include <tapeline/formula.h>

namespace tapeline::exporting {

/// The calls of one forward pass. Value 0 is its input.
struct Recording {
  /// Inputs that are no values. A number is among the call's options, under `number_key`.
  static constexpr int kLeftOut = -1, kNumber = -2;
  static std::string number_key(size_t input) { return "input " + std::to_string(input); }

  struct Value {
    Shape shape;
    DType dtype = DType::Float32;
    /// Defined for a weight, and for any other tensor that no call made.
    Tensor constant;
  };
  struct Call {
    std::string name;
    std::vector<int> inputs;
    int result = 0;
    Options options;
    /// Null for a view, a cast or a new tensor.
    const Op* op = nullptr;
    /// Of an expression op. Load i is input i, and the last instruction is the result.
    std::vector<Instruction> formula;
  };

  std::vector<Value> values;
  std::vector<Call> calls;
  int output = 0;
  /// The first thing that could not be recorded, as a clause. Nothing else counts then.
  std::string refusal;
};

/// Runs nothing. Expressions and ops that have a form are calls, other compositions are their parts, and any other op
/// is refused. Throws what the model throws.
Recording record_forward(Module& model, const Shape& input);

}  // namespace tapeline::exporting
