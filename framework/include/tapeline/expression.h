#pragma once

#include <memory>

#pragma GCC visibility push(default)

namespace tapeline {

struct ExprNode;

/// A formula for one element. It is computed in float32 (float64 beside float64 or wide integer tensors), exactly as
/// written, with the same bits on every device. Comparisons give 1 or 0.
class Expr {
 public:
  /// A constant.
  Expr(double value);

 private:
  friend struct ExprNode;
  explicit Expr(std::shared_ptr<const ExprNode> node) : node_(std::move(node)) {}
  std::shared_ptr<const ExprNode> node_;
};

Expr operator-(const Expr& x);
Expr operator+(const Expr& a, const Expr& b);
Expr operator-(const Expr& a, const Expr& b);
Expr operator*(const Expr& a, const Expr& b);
Expr operator/(const Expr& a, const Expr& b);
Expr operator<(const Expr& a, const Expr& b);
Expr operator<=(const Expr& a, const Expr& b);
Expr operator>(const Expr& a, const Expr& b);
Expr operator>=(const Expr& a, const Expr& b);
Expr eq(const Expr& a, const Expr& b);
Expr ne(const Expr& a, const Expr& b);
/// a * b + c with one rounding.
Expr fma(const Expr& a, const Expr& b, const Expr& c);
Expr where(const Expr& condition, const Expr& if_true, const Expr& if_false);
/// NaN if either is.
Expr minimum(const Expr& a, const Expr& b);
Expr maximum(const Expr& a, const Expr& b);
Expr abs(const Expr& x);
Expr floor(const Expr& x);
Expr sqrt(const Expr& x);
Expr exp(const Expr& x);
Expr log(const Expr& x);
Expr tanh(const Expr& x);
Expr erf(const Expr& x);
Expr sin(const Expr& x);
Expr cos(const Expr& x);
Expr pow(const Expr& base, const Expr& exponent);

}  // namespace tapeline

#pragma GCC visibility pop
