#include <tapeline/expression.h>

#include <tapeline/formula.h>

namespace tapeline {

Expr::Expr(double value) : node_(std::make_shared<ExprNode>(ExprNode{{Primitive::Literal, {}, value}})) {}

Expr ExprNode::make(Primitive primitive, std::initializer_list<Expr> arguments) {
  ExprNode node{{primitive}};
  int count = 0;
  for (const Expr& argument : arguments) node.arguments[count++] = argument.node_;
  return Expr(std::make_shared<ExprNode>(std::move(node)));
}

Expr ExprNode::source(Primitive primitive, int index) {
  return Expr(std::make_shared<ExprNode>(ExprNode{{primitive, {index}}}));
}

Expr operator-(const Expr& x) { return ExprNode::make(Primitive::Negate, {x}); }
Expr operator+(const Expr& a, const Expr& b) { return ExprNode::make(Primitive::Add, {a, b}); }
Expr operator-(const Expr& a, const Expr& b) { return ExprNode::make(Primitive::Subtract, {a, b}); }
Expr operator*(const Expr& a, const Expr& b) { return ExprNode::make(Primitive::Multiply, {a, b}); }
Expr operator/(const Expr& a, const Expr& b) { return ExprNode::make(Primitive::Divide, {a, b}); }
Expr operator<(const Expr& a, const Expr& b) { return ExprNode::make(Primitive::Less, {a, b}); }
Expr operator<=(const Expr& a, const Expr& b) { return ExprNode::make(Primitive::LessEqual, {a, b}); }
Expr operator>(const Expr& a, const Expr& b) { return b < a; }
Expr operator>=(const Expr& a, const Expr& b) { return b <= a; }
Expr eq(const Expr& a, const Expr& b) { return ExprNode::make(Primitive::Equal, {a, b}); }
Expr ne(const Expr& a, const Expr& b) { return eq(eq(a, b), 0); }
Expr fma(const Expr& a, const Expr& b, const Expr& c) { return ExprNode::make(Primitive::Fma, {a, b, c}); }
Expr where(const Expr& condition, const Expr& if_true, const Expr& if_false) {
  return ExprNode::make(Primitive::Select, {condition, if_true, if_false});
}
Expr minimum(const Expr& a, const Expr& b) { return ExprNode::make(Primitive::Minimum, {a, b}); }
Expr maximum(const Expr& a, const Expr& b) { return ExprNode::make(Primitive::Maximum, {a, b}); }
Expr abs(const Expr& x) { return ExprNode::make(Primitive::Abs, {x}); }
Expr floor(const Expr& x) { return ExprNode::make(Primitive::Floor, {x}); }
Expr sqrt(const Expr& x) { return ExprNode::make(Primitive::Sqrt, {x}); }
Expr exp(const Expr& x) { return ExprNode::make(Primitive::Exp, {x}); }
Expr log(const Expr& x) { return ExprNode::make(Primitive::Log, {x}); }
Expr tanh(const Expr& x) { return ExprNode::make(Primitive::Tanh, {x}); }
Expr erf(const Expr& x) { return ExprNode::make(Primitive::Erf, {x}); }
Expr sin(const Expr& x) { return ExprNode::make(Primitive::Sin, {x}); }
Expr cos(const Expr& x) { return ExprNode::make(Primitive::Cos, {x}); }
Expr pow(const Expr& base, const Expr& exponent) { return ExprNode::make(Primitive::Pow, {base, exponent}); }

}  // namespace tapeline
