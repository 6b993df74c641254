#include "framework/xla/stablehlo.h"

#include <fmt/core.h>

#include <bit>
#include <cmath>

namespace tapeline::xla {
namespace {

constexpr std::array kElementNames{"i1", "ui8", "i16", "i32", "i64", "f16", "bf16", "f32", "f64", "ui32", "ui64"};

void add_to_list(std::string& list, std::string_view entry) { list.append(list.empty() ? "" : ", ").append(entry); }

std::string text_of(const Type& type) {
  std::string sizes;
  for (const int64_t size : type.shape) sizes += fmt::format("{}x", size);
  return fmt::format("tensor<{}{}>", sizes, kElementNames[static_cast<int>(type.element)]);
}

std::string types_of(const Values& values) {
  std::string list;
  for (const Value& value : values) add_to_list(list, text_of(value));
  return list;
}

std::string names_of(const Values& values) {
  std::string list;
  for (const Value& value : values) add_to_list(list, value.name);
  return list;
}

/// Floating-point numbers are written as their bits, which covers infinities and NaN.
std::string literal(double value, Element element) {
  if (element == Element::F64) return fmt::format("0x{:016X}", std::bit_cast<uint64_t>(value));
  if (element == Element::F32) return fmt::format("0x{:08X}", std::bit_cast<uint32_t>(static_cast<float>(value)));
  if (element == Element::I1) return value != 0 ? "true" : "false";
  return std::to_string(static_cast<int64_t>(value));
}

Value scalar_like(const Value& model, double number) { return model.builder->constant({model.element}, {number}); }

}  // namespace

Value Builder::argument(const Type& type) {
  return arguments_.emplace_back(Value{type, this, fmt::format("%{}_in{}", prefix_, arguments_.size())});
}

Values Builder::add(std::string_view op, const Values& operands, const std::vector<Type>& results,
                    std::string_view attributes, std::string_view region) {
  Values values;
  for (const Type& type : results) values.push_back({type, this});
  std::string line = fmt::format("\"{}\"({})", op, names_of(operands));
  if (!region.empty()) line += fmt::format(" ({})", region);
  if (!attributes.empty()) line += fmt::format(" {{{}}}", attributes);
  line += fmt::format(" : ({}) -> ({})", types_of(operands), types_of(values));

  const auto [entry, is_new] = names_.try_emplace(line, fmt::format("%{}{}", prefix_, names_.size()));
  const bool several = values.size() > 1;
  if (is_new)
    text_ += fmt::format("{}{} = {}\n", entry->second, several ? fmt::format(":{}", values.size()) : "", line);
  for (size_t i = 0; i < values.size(); ++i)
    values[i].name = several ? fmt::format("{}#{}", entry->second, i) : entry->second;
  return values;
}

Value Builder::constant(const Type& type, const std::vector<double>& values) {
  if (type.element == Element::F16 || type.element == Element::BF16)
    return convert(constant({Element::F32, type.shape}, values), type.element);
  std::string list;
  for (const double value : values) add_to_list(list, literal(value, type.element));
  const bool is_table = values.size() > 1;
  const Type stored{type.element, is_table ? Shape{std::ssize(values)} : Shape()};
  const std::string value =
      fmt::format("value = dense<{}> : {}", is_table ? fmt::format("[{}]", list) : list, text_of(stored));
  const Value numbers = add("stablehlo.constant", {}, {stored}, value)[0];
  return is_table ? reshape(numbers, type.shape) : broadcast(numbers, type.shape, {});
}

Value Builder::positions(const Type& type, const Shape& strides, int64_t offset) {
  Value total = constant(type, {static_cast<double>(offset)});
  for (int dim = 0; dim < strides.size(); ++dim) {
    if (strides[dim] == 0) continue;
    const Value index = add("stablehlo.iota", {}, {type}, fmt::format("iota_dimension = {} : i64", dim))[0];
    total = total + index * like(index, static_cast<double>(strides[dim]));
  }
  return total;
}

std::string Builder::module(const Values& results, const std::map<int, int>& donated) const {
  std::string arguments;
  for (int i = 0; i < arguments_.size(); ++i) {
    const std::string alias =
        donated.contains(i) ? fmt::format(" {{tf.aliasing_output = {} : i32}}", donated.at(i)) : "";
    add_to_list(arguments, fmt::format("{}: {}{}", arguments_[i].name, text_of(arguments_[i]), alias));
  }
  return fmt::format("module @tapeline {{\nfunc.func @main({0}) -> ({1}) {{\n{2}return {3} : {1}\n}}\n}}\n", arguments,
                     types_of(results), text_, names_of(results));
}

std::string Builder::region(const std::vector<Element>& elements, const Combiner& combine) {
  Builder body("r");
  std::string arguments;
  for (size_t i = 0; i < 2 * elements.size(); ++i) {
    const Value argument = body.argument({elements[i % elements.size()]});
    add_to_list(arguments, fmt::format("{}: {}", argument.name, text_of(argument)));
  }
  const Values results = combine(body.arguments_);
  return fmt::format("{{\n^body({}):\n{}stablehlo.return {} : {}\n}}", arguments, body.text_, names_of(results),
                     types_of(results));
}

std::string listed(const Shape& numbers) {
  std::string list;
  for (const int64_t number : numbers) add_to_list(list, std::to_string(number));
  return list;
}

std::string array_of(const Shape& numbers) {
  return numbers.empty() ? "array<i64>" : fmt::format("array<i64: {}>", listed(numbers));
}

Value emit(std::string_view op, const Values& operands, const Type& result, std::string_view attributes,
           std::string_view region) {
  return operands[0].builder->add(fmt::format("stablehlo.{}", op), operands, {result}, attributes, region)[0];
}

Value emit(std::string_view op, const Values& operands) { return emit(op, operands, operands[0]); }

Value like(const Value& model, double number) { return model.builder->constant(model, {number}); }
Value operator+(const Value& a, const Value& b) { return emit("add", {a, b}); }
Value operator-(const Value& a, const Value& b) { return emit("subtract", {a, b}); }
Value operator*(const Value& a, const Value& b) { return emit("multiply", {a, b}); }
Value operator&(const Value& a, const Value& b) { return emit("and", {a, b}); }
Value operator|(const Value& a, const Value& b) { return emit("or", {a, b}); }
Value operator^(const Value& a, const Value& b) { return emit("xor", {a, b}); }
Value operator>>(const Value& a, int bits) { return emit("shift_right_logical", {a, like(a, bits)}); }

Value compare(const Value& a, std::string_view direction, const Value& b) {
  return emit("compare", {a, b}, {Element::I1, a.shape},
              fmt::format("comparison_direction = #stablehlo<comparison_direction {}>", direction));
}

Value is_nan(const Value& x) { return compare(x, "NE", x); }

Value select(const Value& condition, const Value& a, const Value& b) { return emit("select", {condition, a, b}, a); }

Value convert(const Value& x, Element element) {
  return x.element == element ? x : emit("convert", {x}, {element, x.shape});
}

Value reshape(const Value& x, const Shape& shape) {
  return x.shape == shape ? x : emit("reshape", {x}, {x.element, shape});
}

Value transpose(const Value& x, const Shape& order) {
  Shape shape, moved;
  for (const int64_t dim : order) {
    shape.push_back(x.shape[dim]);
    if (x.shape[dim] > 1) moved.push_back(dim);
  }
  if (std::ranges::is_sorted(moved)) return reshape(x, shape);
  return emit("transpose", {x}, {x.element, shape}, fmt::format("permutation = {}", array_of(order)));
}

Value reverse(const Value& x, const Shape& dims) {
  return dims.empty() ? x : emit("reverse", {x}, x, fmt::format("dimensions = {}", array_of(dims)));
}

Value broadcast(const Value& x, const Shape& shape, const Shape& dims) {
  if (x.shape.product() == shape.product()) return reshape(x, shape);
  return emit("broadcast_in_dim", {x}, {x.element, shape}, fmt::format("broadcast_dimensions = {}", array_of(dims)));
}

Value slice(const Value& x, const Shape& starts, const Shape& sizes, const Shape& steps) {
  if (sizes == x.shape) return x;
  Shape limits = starts;
  for (int dim = 0; dim < x.rank(); ++dim) limits[dim] += (sizes[dim] - 1) * steps[dim] + 1;
  return emit("slice", {x}, {x.element, sizes},
              fmt::format("start_indices = {}, limit_indices = {}, strides = {}", array_of(starts), array_of(limits),
                          array_of(steps)));
}

Value spread(const Value& x, const Shape& shape, const Shape& starts, const Shape& steps) {
  Shape after = shape, between = steps;
  for (int dim = 0; dim < x.rank(); ++dim) {
    after[dim] -= starts[dim] + (x.shape[dim] - 1) * steps[dim] + 1;
    --between[dim];
  }
  return emit("pad", {x, scalar_like(x, 0)}, {x.element, shape},
              fmt::format("edge_padding_low = {}, edge_padding_high = {}, interior_padding = {}", array_of(starts),
                          array_of(after), array_of(between)));
}

Value concatenate(const Values& parts, int dim) {
  Type joined = parts[0];
  for (size_t i = 1; i < parts.size(); ++i) joined.shape[dim] += parts[i].shape[dim];
  return emit("concatenate", parts, joined, fmt::format("dimension = {} : i64", dim));
}

Value take(const Value& x, int dim, const Value& indices) {
  Shape shape, kept, sizes = x.shape;
  sizes[dim] = 1;
  for (int own = 0; own < x.rank(); ++own) {
    if (own != dim) kept.push_back(shape.size());
    for (const int64_t size : own == dim ? indices.shape : Shape{x.shape[own]}) shape.push_back(size);
  }
  return emit("gather", {x, indices}, {x.element, shape},
              fmt::format("dimension_numbers = #stablehlo.gather<offset_dims = [{0}], collapsed_slice_dims = [{1}], "
                          "start_index_map = [{1}], index_vector_dim = {2}>, slice_sizes = {3}",
                          listed(kept), dim, indices.rank(), array_of(sizes)));
}

Value scatter(const Value& x, const Value& offsets, const Value& updates, std::string_view op) {
  const auto combine = [op](const Values& pair) { return Values{op.empty() ? pair[1] : emit(op, pair)}; };
  return emit("scatter", {x, offsets, updates}, x,
              fmt::format("scatter_dimension_numbers = #stablehlo.scatter<inserted_window_dims = [0], "
                          "scatter_dims_to_operand_dims = [0], index_vector_dim = {}>",
                          offsets.rank()),
              Builder::region({x.element}, combine));
}

Value reduce(const Value& x, const Shape& dims, std::string_view op) {
  Shape shape;
  for (int dim = 0; dim < x.rank(); ++dim) {
    if (std::ranges::count(dims, dim) == 0) shape.push_back(x.shape[dim]);
  }
  const Value start = scalar_like(x, op == "add" ? 0 : op == "minimum" ? HUGE_VAL : -HUGE_VAL);
  return emit("reduce", {x, start}, {x.element, shape}, fmt::format("dimensions = {}", array_of(dims)),
              Builder::region({x.element}, [&](const Values& pair) { return Values{emit(op, pair)}; }));
}

}  // namespace tapeline::xla
