#include "framework/cuda/kernel.h"

#include <bit>

#include "framework/base/check.h"

namespace tapeline::cuda {
namespace {

constexpr int kThreads = 256;
/// Below this, indices and the sums of two of them fit an int.
constexpr int64_t kNarrowIndexLimit = int64_t{1} << 30;

const char* stored_type(DType dtype) {
  constexpr std::array kTypes{"unsigned char", "unsigned char", "short", "int",   "long long",
                              "Bits16",        "Bits16",        "float", "double"};
  return kTypes[static_cast<int>(dtype)];
}

uint64_t bits_of(double value, bool wide) {
  return wide ? numeric::to_bits(value) : numeric::to_bits(static_cast<float>(value));
}

/// Exact for numbers below 2^31 (Granlund and Montgomery, 1994).
uint64_t reciprocal_of(uint64_t divisor) {
  if (divisor >= kNarrowIndexLimit) return 0;
  const uint64_t shift = 31 + std::bit_width(divisor - 1);
  return ((uint64_t{1} << shift) + divisor - 1) / divisor | shift << 32;
}

}  // namespace

std::string Kernel::word(uint64_t value) {
  words_.push_back(value);
  return fmt::format("arguments.word[{}]", words_.size() - 1);
}

std::string Kernel::index(int64_t value) {
  largest_index_ = std::max(largest_index_, std::abs(value));
  return fmt::format("Index({})", word(value));
}

std::string Kernel::divisor(int64_t value) {
  const std::string size = index(value);
  return fmt::format("Divisor<Index>{{{}, {}}}", size, word(reciprocal_of(value)));
}

std::string Kernel::pointer(std::string_view type, const View& view, int64_t byte_offset) {
  int64_t extent = 0;
  for (int dim = 0; dim < view.layout.rank(); ++dim)
    extent += (view.layout.shape[dim] - 1) * std::abs(view.layout.strides[dim]);
  largest_index_ = std::max(largest_index_, extent);
  addresses_.push_back({static_cast<int>(words_.size()), view, byte_offset});
  return fmt::format("reinterpret_cast<{}*>({})", type, word(0));
}

void Kernel::declare_index(std::string_view name, int64_t value) {
  declarations_ += fmt::format("const Index {} = {};\n", name, index(value));
}

void Kernel::declare_divisor(std::string_view name, int64_t value) {
  declarations_ += fmt::format("const auto {} = {};\n", name, divisor(value));
}

void Kernel::declare_pointer(std::string_view name, std::string_view type, const View& view, int64_t byte_offset) {
  declarations_ += fmt::format("const auto {} = {};\n", name, pointer(type, view, byte_offset));
}

void Kernel::declare_volume(std::string_view name, Shape shape) {
  while (shape.size() < 5) shape.insert(1, 1);
  std::string sizes;
  for (const int64_t size : shape.from(1)) sizes += divisor(size) + ", ";
  declarations_ += fmt::format("const Volume<Index> {}{{{}}};\n", name, sizes);
}

void Kernel::declare_input(std::string_view name, const KernelOperand& operand) {
  const std::string body = statements(operand.program);
  declarations_ +=
      fmt::format("const auto {} = [&](Index position) {{\n{}return v{};\n}};\n", name, body, operand.program.result);
}

void Kernel::declare_output(std::string_view name, const KernelOperand& operand) {
  const std::string body = statements(operand.program);
  declarations_ += fmt::format("const auto {} = [&](Index position, T incoming) {{\n{}}};\n", name, body);
}

std::string Kernel::offset(const Layout& layout) {
  for (const auto& [known, text] : offsets_) {
    if (known.shape == layout.shape && known.strides == layout.strides) return text;
  }
  std::string text;
  std::string rest = "position";
  for (int dim = layout.rank() - 1; dim >= 0; --dim) {
    std::string term = rest;
    if (dim > 0) {
      const std::string size = fmt::format("size{}", words_.size());
      declare_divisor(size, layout.shape[dim]);
      term += " % " + size;
      rest += " / " + size;
    }
    if (layout.strides[dim] == 0) continue;
    if (layout.strides[dim] != 1) term += " * " + index(layout.strides[dim]);
    text += (text.empty() ? "" : " + ") + term;
  }
  return offsets_.emplace_back(layout, text.empty() ? "0" : text).second;
}

std::string Kernel::element(const View& view) {
  const std::string start = pointer(stored_type(view.layout.dtype), view, 0);
  return fmt::format("{}[{}]", start, offset(view.layout));
}

std::string Kernel::load(const View& view) {
  const DType dtype = view.layout.dtype;
  return fmt::format("{}({})", is_low_precision(dtype) ? "from_" + to_string(dtype) : "T", element(view));
}

std::string Kernel::store(const View& view, std::string_view value) {
  const DType dtype = view.layout.dtype;
  if (is_low_precision(dtype)) return fmt::format("{} = to_{}(float({}));\n", element(view), to_string(dtype), value);
  return fmt::format("{} = ({})({});\n", element(view), stored_type(dtype), value);
}

std::string Kernel::value_of(const Instruction& instruction, const Program& program) {
  const char* bits = wide_ ? "Bits64" : "Bits32";
  switch (instruction.primitive) {
    case Primitive::Load:
      return load(program.loads[instruction.arguments[0]]);
    case Primitive::Literal:
      return fmt::format("from_bits({}({:#x}))", bits, bits_of(instruction.literal, wide_));
    case Primitive::Parameter:
      parameters_.push_back({static_cast<int>(words_.size()), instruction.arguments[0]});
      return fmt::format("from_bits({}({}))", bits, word(0));
    case Primitive::Incoming:
      return "incoming";
    default:
      std::string text =
          fmt::format("apply<Primitive({})>(v{}", static_cast<int>(instruction.primitive), instruction.arguments[0]);
      for (int i = 1; i < arity(instruction.primitive); ++i) text += fmt::format(", v{}", instruction.arguments[i]);
      return text + ")";
  }
}

std::string Kernel::statements(const Program& program) {
  largest_index_ = std::max(largest_index_, program.count);
  std::string text;
  const std::vector<Instruction>& code = program.formula.code();
  for (size_t i = 0; i < code.size(); ++i) text += fmt::format("const T v{} = {};\n", i, value_of(code[i], program));
  for (const Program::Store& each : program.stores) text += store(each.target, fmt::format("v{}", each.value));
  return text;
}

void Kernel::launch_over(int64_t count, std::string_view body) {
  declare_index("count", count);
  launch(divide_up(count, kThreads), kThreads,
         fmt::format(R"(EACH_THREAD(thread) {{
const Index position = Index(blockIdx.x) * {} + thread;
if (position >= count) continue;
{}}}
)",
                     kThreads, body));
}

void Kernel::launch(int64_t blocks, int threads, std::string_view body) {
  if (blocks == 0) return;
  TAPELINE_CHECK(blocks <= INT32_MAX, "a tensor is too large for one CUDA launch");
  const bool narrow = std::max(largest_index_, blocks * threads) < kNarrowIndexLimit;
  Gpu& gpu = recipe_.gpu();
  const auto& function =
      gpu.request(name_, fmt::format("{}) {{\nusing T = {};\nusing Index = {};\n{}{}}}\n", words_.size(),
                                     wide_ ? "double" : "float", narrow ? "int" : "long long", declarations_, body));
  recipe_.add([&gpu, &function, blocks, threads, wide = wide_, words = std::move(words_),
               addresses = std::move(addresses_),
               parameters = std::move(parameters_)](const Bindings& bindings) mutable {
    for (const Address& address : addresses) {
      words[address.word] = reinterpret_cast<uintptr_t>(address_of(address.view, bindings)) + address.byte_offset;
    }
    for (const Parameter& parameter : parameters)
      words[parameter.word] = bits_of(bindings.parameters[parameter.index], wide);
    gpu.launch(function, blocks, threads, words);
  });
}

}  // namespace tapeline::cuda
