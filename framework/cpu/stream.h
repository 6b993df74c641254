#pragma once

#include <tapeline/parallel.h>

#include "framework/cpu/interpreter.h"
#include "framework/cpu/prefetcher.h"
#include "framework/cpu/producer.h"

// Built-in kernels never see their tensors' memory. They read and write ranges of row-major positions as floats, and so
// work with every layout and dtype, and with whatever was fused into their loads and stores.
namespace tapeline::cpu {

/// Some pixels of an operand [..., C], in `rows` runs of `count` that start `stride` apart.
struct Pixels {
  int64_t first, count, rows, stride;
};

struct StreamOperand {
  explicit StreamOperand(const KernelOperand& source);

  const KernelOperand& operand;
  TiledProgram tiled;
  /// Null unless the operand is plain, and in memory.
  const View* plain;
  std::vector<Producer> producers;

  const Shape& shape() const { return operand.shape; }
};

struct StreamCall {
  const std::vector<StreamOperand>& inputs;
  const std::vector<StreamOperand>& outputs;
  const Attributes& attributes;
  const Bindings& bindings;
  /// For what the kernel wants to keep from one run of its step to the next.
  std::any* kept = nullptr;

  /// Whether the kernel computes in double, as it does for a float64 input.
  bool wide() const { return inputs[0].operand.program.wide; }

  /// An operand's memory, if that is contiguous values of T and nothing is fused in. Otherwise null.
  template <class T>
  T* direct(const StreamOperand& operand) const {
    const bool is_direct = operand.plain != nullptr && operand.operand.dtype == dtype_of<T>();
    return is_direct ? static_cast<T*>(bindings.address(*operand.plain)) : nullptr;
  }

  void store_parts(const StreamOperand& output, int64_t begin, int64_t count, const float* values) const;

  /// Asks the prefetcher for the memory that these pixels read or write.
  void announce(const StreamOperand& operand, const Pixels& pixels, Prefetcher& prefetcher) const;
};

/// Reads an input through its fused formula. Each thread has its own.
template <class T>
class Reader {
 public:
  Reader(const StreamCall& call, int input)
      : direct_(call.direct<T>(call.inputs[input])), interpreter_(call.inputs[input].tiled, call.bindings) {
    if (!call.inputs[input].producers.empty()) production_ = start_production(call.inputs[input], call.bindings);
  }

  void read(int64_t begin, int64_t count, T* values) {
    if (direct_ != nullptr) {
      std::copy_n(direct_ + begin, count, values);
    } else if (production_) {
      if constexpr (std::is_same_v<T, float>) production_(begin, count, values);
    } else {
      interpreter_.run(begin, count, nullptr, values);
    }
  }

  /// A pointer into the input's memory if it is plain, or else to the values computed into `spare`.
  const T* view(int64_t begin, int64_t count, T* spare) {
    if (direct_ != nullptr) return direct_ + begin;
    read(begin, count, spare);
    return spare;
  }

 private:
  const T* direct_;
  Interpreter<T> interpreter_;
  Production production_;
};

/// Writes an output through its fused formula. Each thread has its own, and each position must be written exactly once.
template <class T>
class Writer {
 public:
  Writer(const StreamCall& call, int output)
      : call_(call),
        output_(call.outputs[output]),
        direct_(call.direct<T>(output_)),
        interpreter_(output_.tiled, call.bindings) {}

  /// Where to compute the values from `begin` on before calling `write`: their own place, or else `spare`.
  T* place(int64_t begin, T* spare) const { return direct_ != nullptr ? direct_ + begin : spare; }

  void write(int64_t begin, int64_t count, const T* values) {
    if (!output_.operand.parts.empty()) {
      if constexpr (std::is_same_v<T, float>) call_.store_parts(output_, begin, count, values);
    } else if (direct_ == nullptr) {
      interpreter_.run(begin, count, values);
    } else if (values != direct_ + begin) {
      std::copy_n(values, count, direct_ + begin);
    }
  }

 private:
  const StreamCall& call_;
  const StreamOperand& output_;
  T* direct_;
  Interpreter<T> interpreter_;
};

inline constexpr int64_t kStreamGrain = 32768;

/// All of an input at once, for kernels that jump around in it.
template <class T>
class WholeInput {
 public:
  WholeInput(const StreamCall& call, int input)
      : data_(call.direct<T>(call.inputs[input])), copy_(data_ != nullptr ? 0 : call.inputs[input].shape().product()) {
    if (data_ != nullptr) return;
    data_ = copy_.data();
    parallel_ranges(call.inputs[input].shape().product(), kStreamGrain, [&](int64_t begin, int64_t end) {
      Reader<T>(call, input).read(begin, end - begin, &copy_[begin]);
    });
  }

  const T* data() const { return data_; }

 private:
  const T* data_;
  Scratch<T> copy_;
};

/// Room for all of an output. `commit` writes it.
template <class T>
class WholeOutput {
 public:
  WholeOutput(const StreamCall& call, int output)
      : call_(call),
        output_(output),
        direct_(call.direct<T>(call.outputs[output])),
        copy_(direct_ != nullptr ? 0 : call.outputs[output].shape().product()) {}

  T* data() const { return direct_ != nullptr ? direct_ : copy_.data(); }

  void commit() const {
    if (direct_ != nullptr) return;
    parallel_ranges(call_.outputs[output_].shape().product(), kStreamGrain, [&](int64_t begin, int64_t end) {
      Writer<T>(call_, output_).write(begin, end - begin, &copy_[begin]);
    });
  }

 private:
  const StreamCall& call_;
  int output_;
  T* direct_;
  Scratch<T> copy_;
};

using StreamKernel = void (*)(const StreamCall&);

/// Runs a step that is a program on all threads.
std::unique_ptr<Launcher> prepare_program(const Program& program);

}  // namespace tapeline::cpu
