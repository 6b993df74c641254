#pragma once

#include <tapeline/dtype.h>
#include <tapeline/shape.h>

#include <functional>
#include <map>
#include <string>
#include <vector>

// Writes StableHLO as text. The functions on values have the names and meanings of its ops.
namespace tapeline::xla {

/// The dtypes in their order, and two more for bit mixing.
enum class Element : uint8_t { I1, U8, I16, I32, I64, F16, BF16, F32, F64, U32, U64 };

constexpr Element element_of(DType dtype) { return static_cast<Element>(dtype); }

struct Type {
  Element element = Element::F32;
  Shape shape;
};

class Builder;

struct Value : Type {
  Builder* builder = nullptr;
  std::string name;

  int rank() const { return shape.size(); }
};

using Values = std::vector<Value>;
/// Folds two lists of scalars into one: the first half of its argument, and the second.
using Combiner = std::function<Values(const Values&)>;

/// The body of one function or region.
class Builder {
 public:
  /// A region needs a prefix of its own, since its names may not hide those around it.
  explicit Builder(std::string prefix = "v") : prefix_(std::move(prefix)) {}

  Value argument(const Type& type);
  /// Adds an op, unless an equal one is there. `op` has its dialect; `attributes` and `region` are MLIR's text.
  Values add(std::string_view op, const Values& operands, const std::vector<Type>& results,
             std::string_view attributes = "", std::string_view region = "");

  /// `values` in row-major order, or one for all.
  Value constant(const Type& type, const std::vector<double>& values);
  /// The sum of each index times its stride, plus the offset.
  Value positions(const Type& type, const Shape& strides, int64_t offset = 0);

  /// The whole program. `donated` gives for an argument the result that may take its memory.
  std::string module(const Values& results, const std::map<int, int>& donated) const;
  static std::string region(const std::vector<Element>& elements, const Combiner& combine);

 private:
  std::string prefix_;
  Values arguments_;
  std::string text_;
  /// The name of each op, by its text.
  std::map<std::string, std::string> names_;
};

/// As "1, 2".
std::string listed(const Shape& numbers);
/// As "array<i64: 1, 2>".
std::string array_of(const Shape& numbers);

/// Any op of StableHLO that has one result.
Value emit(std::string_view op, const Values& operands, const Type& result, std::string_view attributes = "",
           std::string_view region = "");
/// One whose result has its first operand's type.
Value emit(std::string_view op, const Values& operands);

/// `number` in the type of `model`.
Value like(const Value& model, double number);
Value operator+(const Value& a, const Value& b);
Value operator-(const Value& a, const Value& b);
Value operator*(const Value& a, const Value& b);
Value operator&(const Value& a, const Value& b);
Value operator|(const Value& a, const Value& b);
Value operator^(const Value& a, const Value& b);
Value operator>>(const Value& a, int bits);
/// `direction` is EQ, NE, LT, LE, GT or GE.
Value compare(const Value& a, std::string_view direction, const Value& b);
Value is_nan(const Value& x);
Value select(const Value& condition, const Value& a, const Value& b);
Value convert(const Value& x, Element element);

Value reshape(const Value& x, const Shape& shape);
Value transpose(const Value& x, const Shape& order);
Value reverse(const Value& x, const Shape& dims);
/// x's dimensions become `dims` of the result, which ascend.
Value broadcast(const Value& x, const Shape& shape, const Shape& dims);
Value slice(const Value& x, const Shape& starts, const Shape& sizes, const Shape& steps);
/// Spreads x over zeros of `shape`, which undoes such a slice. What falls outside is cut off.
Value spread(const Value& x, const Shape& shape, const Shape& starts, const Shape& steps);
Value concatenate(const Values& parts, int dim);
/// Replaces one dimension of x with those of `indices`.
Value take(const Value& x, int dim, const Value& indices);
/// Puts each update into the flat x at its offset: joined by `op` with what is there, or without one in its place.
Value scatter(const Value& x, const Value& offsets, const Value& updates, std::string_view op = "");
/// Folds `dims` away with the op "add", "minimum" or "maximum".
Value reduce(const Value& x, const Shape& dims, std::string_view op);

}  // namespace tapeline::xla
