// A device written as a plugin would write it: in one file, with public headers alone, and with nothing of the CPU's.

#include <tapeline/backend.h>
#include <tapeline/kernels.h>

#include <cstring>

#include "tests/framework/support.h"

namespace tapeline {
namespace {

/// The device "plain" knows float32, a few primitives and one kernel.
struct PlainMemory : DeviceMemory {
  std::vector<float> values;
};

using Floats = std::vector<float>;
using PlainKernel = Floats (*)(const Node& node, const std::vector<Floats>& inputs);

Floats plain_matmul(const Node& node, const std::vector<Floats>& inputs) {
  const Shape& shape = node.outputs[0].layout.shape;
  const int64_t rows = shape[1], columns = shape[2], depth = node.inputs[0].shape[2];
  Floats result(shape.product());
  for (int64_t i = 0; i < shape.product(); ++i) {
    const int64_t row = i / columns, column = i % columns;
    for (int64_t k = 0; k < depth; ++k)
      result[i] += inputs[0][row * depth + k] * inputs[1][(row / rows * depth + k) * columns + column];
  }
  return result;
}

/// Runs a graph's nodes one by one.
class PlainExecutable : public Executable {
 public:
  TraceReport describe() const override { return {}; }

  void run(const Run& run) override {
    std::vector<PlainMemory> temporaries(run.buffers.size());
    buffers_.clear();
    for (size_t i = 0; i < run.buffers.size(); ++i) {
      std::unique_ptr<DeviceMemory>& memory = *run.buffers[i];
      if (!memory && !run.graph.buffers[i].temporary) memory = std::make_unique<PlainMemory>();
      buffers_.push_back(memory ? &static_cast<PlainMemory&>(*memory).values : &temporaries[i].values);
      buffers_.back()->resize(run.graph.buffers[i].bytes / sizeof(float));
    }
    for (const Node& node : run.graph.nodes) {
      std::vector<Floats> inputs(node.inputs.size());
      for (size_t input = 0; input < inputs.size(); ++input) {
        for (int64_t i = 0; i < node.inputs[input].shape.product(); ++i)
          inputs[input].push_back(value_of(node.inputs[input], i, run.parameters));
      }
      const Floats result = result_of(node, inputs);
      for (int64_t i = 0; i < std::ssize(result); ++i) element(node.outputs[0], i) = result[i];
    }
  }

 private:
  float& element(const View& view, int64_t index) { return (*buffers_[view.buffer])[view.layout.offset_of(index)]; }

  float value_of(const Term& term, int64_t index, std::span<const double> parameters) {
    Floats values;
    for (const auto& [primitive, arguments, literal] : term.formula.code()) {
      const int a = arguments[0], b = arguments[1];
      if (primitive == Primitive::Load) values.push_back(element(term.loads[a], index));
      if (primitive == Primitive::Literal) values.push_back(static_cast<float>(literal));
      if (primitive == Primitive::Parameter) values.push_back(static_cast<float>(parameters[a]));
      if (primitive == Primitive::Add) values.push_back(values[a] + values[b]);
      if (primitive == Primitive::Multiply) values.push_back(values[a] * values[b]);
    }
    return values.at(term.result);
  }

  static Floats result_of(const Node& node, const std::vector<Floats>& inputs) {
    if (node.kind == Node::Kind::Map) return inputs[0];
    if (node.kind == Node::Kind::Kernel) return kernels<PlainKernel>().at(node.op->name())(node, inputs);
    const auto [outer, length, inner] = node.reduction;
    Floats sums(outer * inner);
    for (int64_t i = 0; i < outer * length * inner; ++i) sums[i / inner / length * inner + i % inner] += inputs[0][i];
    return sums;
  }

  std::vector<Floats*> buffers_;
};

class PlainBackend : public Backend {
 public:
  std::unique_ptr<DeviceMemory> upload(std::span<const std::byte> bytes) override {
    auto memory = std::make_unique<PlainMemory>();
    memory->values.resize(bytes.size() / sizeof(float));
    std::memcpy(memory->values.data(), bytes.data(), bytes.size());
    return memory;
  }
  void download(std::span<std::byte> bytes, const DeviceMemory& memory, int64_t byte_offset) override {
    const Floats& values = static_cast<const PlainMemory&>(memory).values;
    std::memcpy(bytes.data(), &values[byte_offset / sizeof(float)], bytes.size());
  }
  bool streams(const Op& op) const override { return has_kernel<PlainKernel>(op); }
  std::unique_ptr<Executable> compile(Graph /*graph*/, const FusionOptions& /*options*/) override {
    return std::make_unique<PlainExecutable>();
  }
};

TEST(DeviceFromOutside, RunsForwardAndBackwardWithItsOwnKernels) {
  if (!device_types().has("plain")) {
    const auto status = [] { return DeviceStatus{"plain", 1}; };
    device_types().add("plain", {status, [](int /*index*/) { return std::make_unique<PlainBackend>(); }});
    kernels<PlainKernel>().add("matmul", plain_matmul);
  }
  const auto results_on = [](const Device& device) {
    const Tensor x = arange(6, DType::Float32, device).reshape({2, 3});
    const Tensor weight = arange(12, DType::Float32, device).reshape({4, 3}).set_requires_grad();
    const Tensor bias = ones({4}, DType::Float32, device).set_requires_grad();
    const Tensor loss = sum(square(linear(x, weight, bias)));
    loss.backward();
    return std::vector{loss.to_vector(), weight.grad().to_vector(), bias.grad().to_vector()};
  };
  EXPECT_EQ(results_on({"plain"}), results_on({}));
  expect_errors<InputError>({{"'cumsum' has no kernel for the device type 'plain'",
                              [] { cumsum(ones({2}, DType::Float32, {"plain"}), 0); }}});
}

}  // namespace
}  // namespace tapeline
