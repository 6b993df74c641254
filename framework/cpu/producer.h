#pragma once

#include <tapeline/runtime.h>

#include <functional>

// A kernel's input that is never stored: its readers run the steps that would have written it, for the pixels that
// they want. A pixel is an index of all dimensions but the last.
namespace tapeline::cpu {

struct StreamCall;
struct StreamOperand;

/// One thread's part of a kernel with one output, whose values for a run of pixels it computes into dense memory.
using PixelSource = std::function<void(int64_t first, int64_t count, float* values)>;
using PixelSourceMaker = std::function<PixelSource(const StreamCall&)>;
/// An op that can be a producer has one of these in `kernels<PixelKernel>()`.
using PixelKernel = PixelSourceMaker (*)(const FusedStep&);

/// One of KernelOperand::producers, made ready.
struct Producer {
  const FusedStep& step;
  std::vector<StreamOperand> inputs;
  /// A kernel's output, or a map as an operand.
  std::shared_ptr<const KernelOperand> map;
  std::vector<StreamOperand> outputs;
  PixelSourceMaker make_source;
};

/// One thread's way to read positions of such an input.
using Production = std::function<void(int64_t begin, int64_t count, float* values)>;
Production start_production(const StreamOperand& operand, const Bindings& bindings);

}  // namespace tapeline::cpu
