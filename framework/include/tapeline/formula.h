#pragma once

#include <tapeline/dtype.h>
#include <tapeline/expression.h>

#include <tapeline/primitive.h>

#include <array>
#include <bit>
#include <vector>

#pragma GCC visibility push(default)

// An Expr in the form that devices and exporters read.
namespace tapeline {

struct Instruction {
  Primitive primitive;
  /// Earlier instructions. For Load and Parameter, the first is the index of what they read.
  std::array<int, 3> arguments{};
  double literal = 0;

  bool operator==(const Instruction& other) const {
    return primitive == other.primitive && arguments == other.arguments &&
           std::bit_cast<uint64_t>(literal) == std::bit_cast<uint64_t>(other.literal);
  }
};

/// Straight-line code in which each value is named by its instruction's index.
class Formula {
 public:
  const std::vector<Instruction>& code() const { return code_; }

  /// Gives the index of an equal instruction, if there is one.
  int add(const Instruction& instruction);
  int add(const Expr& expression);
  /// Adds what it takes to make a value one that `dtype` can hold. Integers saturate, and NaN becomes 0.
  int add_rounding(int value, DType dtype, bool wide);

  /// Copies `other`, with `load(i)` as the value of its load i, and gives the new name of its value `result`.
  template <class Loader>
  int splice(const Formula& other, int result, const Loader& load) {
    std::vector<int> renamed;
    for (Instruction instruction : other.code_) {
      for (int i = 0; i < arity(instruction.primitive); ++i)
        instruction.arguments[i] = renamed[instruction.arguments[i]];
      renamed.push_back(instruction.primitive == Primitive::Load ? load(instruction.arguments[0]) : add(instruction));
    }
    return renamed[result];
  }

  /// Drops the instructions that `roots` do not need, and renames the roots. Loads are numbered afresh: the result
  /// lists their old indices.
  std::vector<int> prune(const std::vector<int*>& roots);

  /// Roughly, in additions.
  int cost() const;

 private:
  std::vector<Instruction> code_;
};

/// A node of an Expr.
struct ExprNode {
  Instruction instruction;
  std::array<std::shared_ptr<const ExprNode>, 3> arguments;

  static Expr make(Primitive primitive, std::initializer_list<Expr> arguments);
  /// A Load or a Parameter.
  static Expr source(Primitive primitive, int index);
  static const ExprNode& of(const Expr& expression) { return *expression.node_; }
};

/// Whether values of this dtype need float64 arithmetic.
constexpr bool is_wide(DType dtype) {
  return dtype == DType::Float64 || dtype == DType::Int32 || dtype == DType::Int64;
}

}  // namespace tapeline

#pragma GCC visibility pop
