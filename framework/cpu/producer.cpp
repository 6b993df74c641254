#include <deque>

#include "framework/cpu/stream.h"

namespace tapeline::cpu {
namespace {

/// The producers store as they were planned to. Their buffer is just given the address at which the wanted pixels fall
/// into the reader's memory.
class RunningProducers {
 public:
  RunningProducers(const StreamOperand& operand, const Bindings& bindings)
      : made_(*operand.operand.plain()),
        channels_(operand.shape().back()),
        most_pixels_(divide_up(kStagedValues, channels_)),
        addresses_(bindings.buffers.begin(), bindings.buffers.end()),
        bindings_{addresses_, bindings.parameters},
        incoming_(most_pixels_ * channels_),
        stored_(most_pixels_ * channels_),
        converted_(most_pixels_ * channels_) {
    for (const Producer& producer : operand.producers)
      parts_.emplace_back(producer, bindings_, operand.shape().product() / channels_);
  }

  void read(int64_t begin, int64_t count, float* values) {
    for (int64_t taken = 0; count > 0; begin += taken, values += taken, count -= taken) {
      const auto [first, skipped] = long_divide(begin, channels_);
      const int64_t pixels = std::min(most_pixels_, long_divide(skipped + count - 1, channels_).quotient + 1);
      taken = std::min(count, pixels * channels_ - skipped);
      float* whole = taken == pixels * channels_ ? values : converted_.data();
      const DType dtype = made_.layout.dtype;
      produce(first, pixels, dtype == DType::Float32 ? whole : stored_.data());
      if (dtype != DType::Float32)
        loops<float>().load[static_cast<int>(dtype)](whole, stored_.data(), {1, pixels * channels_, 0, 1});
      if (whole != values) std::copy_n(whole + skipped, taken, values);
    }
  }

 private:
  static constexpr int64_t kStagedValues = 4096;

  struct Part {
    Part(const Producer& producer, const Bindings& bindings, int64_t pixels)
        : call{producer.inputs, producer.outputs, producer.step.attributes, bindings},
          source(producer.make_source ? producer.make_source(call) : nullptr),
          interpreter(producer.outputs[0].tiled, bindings),
          channels(producer.outputs[0].tiled.program.count / pixels) {}

    StreamCall call;
    PixelSource source;
    Interpreter<float> interpreter;
    int64_t channels;
  };

  void produce(int64_t first, int64_t pixels, float* memory) {
    addresses_[made_.buffer] = reinterpret_cast<std::byte*>(memory) - first * channels_ * size_of(made_.layout.dtype);
    for (Part& part : parts_) {
      if (part.source) part.source(first, pixels, incoming_.data());
      part.interpreter.find_memory();
      part.interpreter.run(first * part.channels, pixels * part.channels, incoming_.data());
    }
  }

  const View& made_;
  int64_t channels_, most_pixels_;
  std::vector<void*> addresses_;
  Bindings bindings_;
  Scratch<float> incoming_, stored_, converted_;
  std::deque<Part> parts_;
};

}  // namespace

Production start_production(const StreamOperand& operand, const Bindings& bindings) {
  return std::bind_front(&RunningProducers::read, std::make_shared<RunningProducers>(operand, bindings));
}

}  // namespace tapeline::cpu
