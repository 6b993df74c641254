#include <tapeline/autograd.h>
#include <tapeline/backend.h>
#include <tapeline/check.h>
#include <tapeline/execution.h>
#include <tapeline/layout.h>
#include <tapeline/op_check.h>
#include <tapeline/random.h>

#include <cmath>
#include <limits>

#include "ops/check/arrays.h"

namespace tapeline {
namespace {

using Problems = std::vector<std::string>;
using reference::Arrays;

enum class Arrangement { Contiguous, Strided, ChannelsLast };
constexpr std::array kArrangementNames{"contiguous", "strided", "channels-last"};

double tolerance_of(DType dtype) {
  return dtype == DType::Float64 ? 1e-10 : dtype == DType::Float32 ? 3e-5 : dtype == DType::Float16 ? 4e-3 : 3e-2;
}

Array draw(const SampleInput& input, uint64_t seed) {
  RandomStream stream(seed, "op_check");
  const bool whole = input.fixed_dtype && !is_floating(*input.fixed_dtype);
  Array array{input.shape, std::vector<double>(input.shape.product())};
  for (double& value : array.values) {
    value = stream.uniform(input.low, input.high + (whole ? 1 : 0));
    int exponent = 0;
    std::frexp(value, &exponent);
    // Eight significant bits fit bfloat16, and multiples of 2^-14 fit float16.
    const double unit = std::ldexp(1.0, std::max(exponent - 8, -14));
    value = whole ? std::floor(value) : std::round(value / unit) * unit;
  }
  return array;
}

Arrays draw(const Sample& sample) {
  Arrays arrays;
  for (const SampleInput& input : sample) arrays.push_back(draw(input, arrays.size() + 1));
  return arrays;
}

Array upstream_gradient(const Shape& shape) { return draw({shape, -1, 1}, 0); }

Tensor tensor_of(const Array& array, DType dtype, const Device& device, Arrangement arrangement = {}) {
  Tensor values = Tensor::from(array.values, array.shape).to(dtype).to(device);
  if (arrangement == Arrangement::ChannelsLast && values.dim() >= 3)
    return values.contiguous(MemoryFormat::ChannelsLast);
  if (arrangement != Arrangement::Strided || values.dim() == 0) return values;
  // Reversed dimensions, an offset, and gaps that spoil any result that reads them.
  Shape order = natural_order(values.dim());
  std::ranges::reverse(order);
  Shape room = values.permute(order).shape();
  room.back() = 2 * room.back() + 1;
  const Tensor base = full(room, is_floating(dtype) ? std::numeric_limits<double>::quiet_NaN() : 99, dtype, device);
  return base.slice(-1, 1, room.back(), 2).permute(order).copy_(values);
}

Array array_of(const Tensor& tensor) {
  return tensor.defined() ? Array{tensor.shape(), tensor.detach().to(Device{}).to_vector<double>()} : Array();
}

std::vector<Tensor> with_gradients(const TensorFunction& function, const std::vector<Tensor>& inputs,
                                   Arrangement arrangement) {
  const Tensor result = function(inputs);
  if (result.requires_grad())
    result.backward(tensor_of(upstream_gradient(result.shape()), result.dtype(), result.device(), arrangement));
  std::vector<Tensor> all{result};
  for (const Tensor& input : inputs) {
    all.push_back(input.requires_grad() && !input.grad().defined() ? zeros_like(input) : input.grad());
  }
  return all;
}

std::vector<Tensor> record(const OpCase& op, const Sample& sample, const Arrays& values, DType dtype,
                           const Device& device, Arrangement arrangement) {
  const RandomScope random(RandomStream(0, "op_check"));
  std::vector<Tensor> inputs;
  for (size_t i = 0; i < sample.size(); ++i) {
    inputs.push_back(tensor_of(values[i], sample[i].fixed_dtype.value_or(dtype), device, arrangement));
    inputs[i].set_requires_grad(op.differentiable && sample[i].requires_grad && !sample[i].fixed_dtype);
  }
  return with_gradients(op.call, inputs, arrangement);
}

double largest_finite(const std::vector<double>& values) {
  double largest = 0;
  for (const double value : values) largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
  return largest;
}

/// Empty if they agree. A tolerance of 0 asks for the same bits, but for those of NaNs.
std::string difference(const Array& found, const Array& expected, double tolerance) {
  if (found.shape != expected.shape || found.values.size() != expected.values.size())
    return fmt::format("has the shape {}, not {}", to_string(found.shape), to_string(expected.shape));
  // A few values may all be small by cancellation.
  const double allowed = tolerance * std::max(largest_finite(expected.values), expected.values.size() < 16 ? 1 : 1e-3);
  for (size_t i = 0; i < found.values.size(); ++i) {
    const double a = found.values[i], b = expected.values[i];
    const bool same = (a == b && std::signbit(a) == std::signbit(b)) || (std::isnan(a) && std::isnan(b));
    if (!same && !(tolerance > 0 && std::abs(a - b) <= allowed)) return fmt::format("is {} at {}, not {}", a, i, b);
  }
  return "";
}

/// Slopes of sum(upstream gradient * function), along one input.
class Differences {
 public:
  enum class Verdict { Right, Wrong, Unknown };

  Differences(std::function<Array(const Arrays&)> function, Arrays inputs, Array centre, GradcheckOptions options)
      : function_(std::move(function)), inputs_(std::move(inputs)), centre_(std::move(centre)), options_(options) {}

  /// One random direction shows any wrong element, unless it crosses a kink.
  Verdict judge_at_once(size_t input, const std::vector<double>& gradient) const {
    RandomStream stream(input, "direction");
    std::vector<double> direction;
    double claimed = 0, squares = 0;
    for (const double value : gradient) {
      claimed += value * direction.emplace_back(stream.uniform(-1, 1));
      squares += value * value;
    }
    const double scale = std::max(std::sqrt(squares), kSmallestScale);
    const Slope found = slope(input, direction);
    const double error = std::abs(found.value - claimed);
    if (!std::isfinite(scale)) return Verdict::Wrong;
    if (error <= options_.tolerance * scale) return Verdict::Right;
    return error < 1e3 * found.bend ? Verdict::Unknown : Verdict::Wrong;
  }

  /// Empty if each element that was tried agrees.
  std::string first_wrong_element(size_t input, const std::vector<double>& gradient) const {
    const auto count = static_cast<int64_t>(gradient.size());
    const int64_t tries = std::min(count, options_.max_elements);
    const double scale = std::max(largest_finite(gradient), kSmallestScale);
    // A sample of the elements could miss one that is huge or not finite, so the largest is always tried.
    const auto size = [](double value) { return std::isnan(value) ? HUGE_VAL : std::abs(value); };
    const int64_t largest = std::ranges::max_element(gradient, {}, size) - gradient.begin();
    int64_t kinks = 0;
    for (int64_t i = 0; i < tries; ++i) {
      const int64_t element = tries == count ? i : i == 0 ? largest : RandomStream(i, "element").below(count);
      std::vector<double> direction(count);
      direction[element] = 1;
      const Slope found = slope(input, direction);
      if (found.bend > 1e3 * options_.step * std::max(scale, std::abs(found.value))) {
        ++kinks;
      } else if (!(std::abs(found.value - gradient[element]) <= options_.tolerance * scale)) {
        return fmt::format("is {} at {}, but differences give {}", gradient[element], element, found.value);
      }
    }
    return kinks == tries && tries > 2 ? "cannot be checked: the function has a kink at each element" : "";
  }

 private:
  static constexpr double kSmallestScale = 1e-2;

  struct Slope {
    double value;
    /// How much the two sides disagree.
    double bend;
  };

  Slope slope(size_t input, const std::vector<double>& direction) const {
    const auto one_side = [&](double step) {
      Arrays moved = inputs_;
      for (size_t i = 0; i < direction.size(); ++i) moved[input].values[i] += step * direction[i];
      const Array result = function_(moved);
      TAPELINE_CHECK(result.shape == centre_.shape, "the result's shape changes with a small step of an input");
      double total = 0;
      for (size_t i = 0; i < result.values.size(); ++i)
        total += upstream_.values[i] * (result.values[i] - centre_.values[i]);
      return total / step;
    };
    const double above = one_side(options_.step), below = one_side(-options_.step);
    return {(above + below) / 2, std::abs(above - below)};
  }

  std::function<Array(const Arrays&)> function_;
  Arrays inputs_;
  Array centre_;
  Array upstream_ = upstream_gradient(centre_.shape);
  GradcheckOptions options_;
};

class SettingsScope {
 public:
  SettingsScope() = default;
  SettingsScope(const SettingsScope&) = delete;
  SettingsScope& operator=(const SettingsScope&) = delete;
  ~SettingsScope() {
    try {
      evaluate();
    } catch (const std::exception&) {
      // What a failed call left pending fails too, and that call is reported.
    }
    set_fusion(fusion_);
    set_thread_count(threads_);
    set_instruction_set(instruction_set_);
  }

 private:
  FusionOptions fusion_ = fusion();
  int threads_ = thread_count();
  std::string instruction_set_ = instruction_set();
};

class SampleCheck {
 public:
  SampleCheck(const OpCase& op, const Sample& sample, Problems& failures)
      : op_(op), sample_(sample), values_(draw(sample)), failures_(failures) {}

  void run(const Device& device) {
    std::vector<DType> dtypes = op_.dtypes;
    std::ranges::sort(dtypes, {}, tolerance_of);
    for (const DType dtype : dtypes) {
      dtype_ = dtype;
      for (const auto arrangement : {Arrangement::Contiguous, Arrangement::Strided, Arrangement::ChannelsLast}) {
        arrangement_ = arrangement;
        try {
          const SettingsScope settings;
          set_fusion({});
          device == Device{} ? check_cpu() : check_device(device);
        } catch (const std::exception& error) {
          return report(error.what());
        }
        if (serves_only_as_reference()) break;
      }
    }
  }

 private:
  /// A large sample is there for the tuned kernels, and float64 has none.
  bool serves_only_as_reference() const {
    const auto is_large = [](const Array& input) { return input.values.size() > 20000; };
    return dtype_ == DType::Float64 && op_.dtypes.size() > 1 && std::ranges::any_of(values_, is_large);
  }

  Arrays results(const Device& device = {}) const {
    Arrays arrays;
    for (const Tensor& tensor : record(op_, sample_, values_, dtype_, device, arrangement_))
      arrays.push_back(array_of(tensor));
    return arrays;
  }

  void check_cpu() {
    const Arrays found = results();
    if (expected_.empty()) establish(found);
    compare(found, expected_, tolerance_of(dtype_), "against the reference");
    if (serves_only_as_reference()) return;
    set_fusion({.enabled = false});
    compare(results(), found, 0, "without fusion");
    if (arrangement_ != Arrangement::Contiguous) return;
    set_fusion({});
    const int usual_threads = thread_count();
    const std::string usual_set = instruction_set();
    for (const int threads : {1, 3}) {
      set_thread_count(threads);
      compare(results(), found, 0, fmt::format("on {} threads", threads));
    }
    set_thread_count(usual_threads);
    for (const std::string& name : instruction_sets()) {
      if (name == usual_set) continue;
      set_instruction_set(name);
      compare(results(), found, 0, "with " + name);
    }
  }

  void check_device(const Device& device) {
    const Arrays found = results(device);
    const bool is_exact = (!op_.library_kernels || portable_bits()) && device_types().at(device.type).has_cpu_bits;
    compare(found, results(), is_exact ? 0 : tolerance_of(dtype_), "against the CPU");
    compare(results(device), found, 0, "when repeated");
    set_fusion({.enabled = false});
    compare(results(device), found, 0, "without fusion");
  }

  /// The widest dtype's gradients, once differences confirm them, are what the others must match.
  void establish(const Arrays& widest) {
    expected_ = widest;
    expected_[0] = op_.reference(values_);
    if (expected_[0].shape != widest[0].shape) return;
    const Differences differences(op_.reference, values_, expected_[0],
                                  {.tolerance = std::max(tolerance_of(dtype_), 1e-6)});
    for (size_t input = 0; input < values_.size(); ++input) {
      const std::vector<double>& gradient = widest[input + 1].values;
      if (gradient.empty()) continue;
      const Differences::Verdict verdict = differences.judge_at_once(input, gradient);
      if (verdict == Differences::Verdict::Right) continue;
      std::string problem = differences.first_wrong_element(input, gradient);
      if (problem.empty() && verdict == Differences::Verdict::Wrong) problem = "disagrees with differences";
      if (!problem.empty()) report(fmt::format("the gradient of input {} {}", input, problem));
    }
  }

  void compare(const Arrays& found, const Arrays& expected, double tolerance, const std::string& how) {
    for (size_t i = 0; i < found.size(); ++i) {
      const std::string problem = difference(found[i], expected[i], tolerance);
      if (problem.empty()) continue;
      report(fmt::format("{}, {} {}", how, i == 0 ? "the result" : fmt::format("the gradient of input {}", i - 1),
                         problem));
    }
  }

  void report(const std::string& problem) {
    std::string shapes;
    for (const SampleInput& input : sample_) shapes += " " + to_string(input.shape);
    failures_.push_back(fmt::format("{} of{} ({}, {}): {}", op_.name, shapes, to_string(dtype_),
                                    kArrangementNames[static_cast<int>(arrangement_)], problem));
  }

  const OpCase& op_;
  const Sample& sample_;
  Arrays values_;
  Problems& failures_;
  DType dtype_ = DType::Float64;
  Arrangement arrangement_ = Arrangement::Contiguous;
  Arrays expected_;
};

}  // namespace

Problems gradcheck(const TensorFunction& function, const std::vector<Tensor>& inputs, const GradcheckOptions& options) {
  Arrays values;
  std::vector<Tensor> leaves;
  for (const Tensor& input : inputs) {
    values.push_back(array_of(input));
    const DType dtype = is_floating(input.dtype()) ? DType::Float64 : input.dtype();
    leaves.push_back(tensor_of(values.back(), dtype, input.device()).set_requires_grad(input.requires_grad()));
  }
  if (std::ranges::none_of(leaves, &Tensor::requires_grad)) return {"no input requires a gradient"};
  // Each call draws the same random numbers.
  const TensorFunction repeatable = [&](const std::vector<Tensor>& tensors) {
    const RandomScope random(current_random_stream());
    return function(tensors);
  };
  const auto on_arrays = [&](const Arrays& arrays) {
    const NoGradScope no_grad;
    std::vector<Tensor> tensors = leaves;
    for (size_t i = 0; i < arrays.size(); ++i) tensors[i] = tensor_of(arrays[i], leaves[i].dtype(), leaves[i].device());
    return array_of(repeatable(tensors));
  };
  const std::vector<Tensor> found = with_gradients(repeatable, leaves, Arrangement::Contiguous);
  const Differences differences(on_arrays, values, array_of(found[0]), options);
  Problems failures;
  for (size_t input = 0; input < inputs.size(); ++input) {
    const std::string problem = differences.first_wrong_element(input, array_of(found[input + 1]).values);
    if (!problem.empty()) failures.push_back(fmt::format("the gradient of input {} {}", input, problem));
  }
  return failures;
}

OpCase pointwise_case(std::string name, int arity, TensorFunction call,
                      std::function<double(const std::vector<double>&)> reference, double low, double high) {
  OpCase op{std::move(name), std::move(call)};
  for (const Shape& shape : {Shape{2, 3, 5, 7}, Shape{2099}, Shape{}, Shape{2, 0, 3}}) {
    op.samples.emplace_back(arity, SampleInput{shape, low, high});
  }
  if (arity > 1) {
    Sample& mixed = op.samples.emplace_back();
    const std::array shapes{Shape{3, 1, 5}, Shape{2, 1, 4, 1}, Shape{5}};
    for (int i = 0; i < arity; ++i) mixed.push_back({shapes[i % shapes.size()], low, high});
  }
  op.reference = [scalar = std::move(reference)](const Arrays& inputs) {
    Shape shape;
    for (const Array& input : inputs) shape = reference::broadcast(shape, input.shape);
    std::vector<double> values(inputs.size());
    return reference::generate(shape, [&](const Shape& index) {
      for (size_t i = 0; i < inputs.size(); ++i) values[i] = reference::at(inputs[i], index);
      return scalar(values);
    });
  };
  return op;
}

Problems check_op(const OpCase& op, const Device& device) {
  if (!op.call || !op.reference || op.samples.empty() || op.dtypes.empty())
    return {op.name + ": a case needs a call, a reference, a sample and a dtype"};
  Problems failures;
  for (const Sample& sample : op.samples) SampleCheck(op, sample, failures).run(device);
  return failures;
}

std::vector<Tensor> run_sample(const OpCase& op, const Sample& sample, DType dtype, const Device& device) {
  return record(op, sample, draw(sample), dtype, device, Arrangement::Contiguous);
}

}  // namespace tapeline
