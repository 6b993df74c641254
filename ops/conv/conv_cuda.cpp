#include <optional>

#include "framework/base/check.h"
#include "framework/cuda/recipe.h"
#include "ops/conv/cudnn_cuda.h"

namespace tapeline::cuda {
namespace {

/// An algorithm that wants more is taken only if no other can do. A fixed figure, so that free memory changes no bit.
constexpr size_t kModestWorkspace = size_t{1} << 30;

// cuDNN's three passes. Their functions differ in name and type, and all take (first, second, conv, result).
struct Forward {
  static auto operands(const ConvDescriptors& d) { return std::tuple(d.input.get(), d.weight.get(), d.output.get()); }
  static auto layouts(const ConvDescriptors& d) { return std::array{d.input_layout, d.weight_layout, d.output_layout}; }
  static auto rank() { return CUDNN(cudnnGetConvolutionForwardAlgorithm_v7); }
  static auto time() { return CUDNN(cudnnFindConvolutionForwardAlgorithm); }
  static auto workspace() { return CUDNN(cudnnGetConvolutionForwardWorkspaceSize); }
  static auto run() { return CUDNN(cudnnConvolutionForward); }
  using Candidate = cudnnConvolutionFwdAlgoPerf_t;
  static bool uses_atomics(const Candidate& /*candidate*/) { return false; }
};

struct InputGradient {
  static auto operands(const ConvDescriptors& d) { return std::tuple(d.weight.get(), d.output.get(), d.input.get()); }
  static auto layouts(const ConvDescriptors& d) { return std::array{d.weight_layout, d.output_layout, d.input_layout}; }
  static auto rank() { return CUDNN(cudnnGetConvolutionBackwardDataAlgorithm_v7); }
  static auto time() { return CUDNN(cudnnFindConvolutionBackwardDataAlgorithm); }
  static auto workspace() { return CUDNN(cudnnGetConvolutionBackwardDataWorkspaceSize); }
  static auto run() { return CUDNN(cudnnConvolutionBackwardData); }
  using Candidate = cudnnConvolutionBwdDataAlgoPerf_t;
  static bool uses_atomics(const Candidate& candidate) { return candidate.algo == CUDNN_CONVOLUTION_BWD_DATA_ALGO_0; }
};

struct WeightGradient {
  static auto operands(const ConvDescriptors& d) { return std::tuple(d.input.get(), d.output.get(), d.weight.get()); }
  static auto layouts(const ConvDescriptors& d) { return std::array{d.input_layout, d.output_layout, d.weight_layout}; }
  static auto rank() { return CUDNN(cudnnGetConvolutionBackwardFilterAlgorithm_v7); }
  static auto time() { return CUDNN(cudnnFindConvolutionBackwardFilterAlgorithm); }
  static auto workspace() { return CUDNN(cudnnGetConvolutionBackwardFilterWorkspaceSize); }
  static auto run() { return CUDNN(cudnnConvolutionBackwardFilter); }
  using Candidate = cudnnConvolutionBwdFilterAlgoPerf_t;
  static bool uses_atomics(const Candidate& candidate) {
    return candidate.algo == CUDNN_CONVOLUTION_BWD_FILTER_ALGO_0 ||
           candidate.algo == CUDNN_CONVOLUTION_BWD_FILTER_ALGO_3;
  }
};

struct Cudnn {
  explicit Cudnn(const Gpu& gpu) {
    CUDNN(cudnnCreate)(&handle);
    CUDNN(cudnnSetStream)(handle, gpu.stream());
  }

  cudnnHandle_t handle = nullptr;
};

/// Chooses an algorithm once for each convolution that a GPU meets.
template <class Pass>
class Algorithms {
 public:
  struct Choice {
    ConvDescriptors descriptors;
    decltype(Pass::Candidate::algo) algorithm;
    size_t workspace_bytes;
  };

  explicit Algorithms(Gpu& gpu) : handle_(gpu.own<Cudnn>().handle) {}

  const Choice& choose(const ConvGeometry& geometry, DType dtype) {
    const bool exact = deterministic();
    std::string key =
        fmt::format("{} {} by {}", to_string(dtype), to_string(geometry.input_shape), to_string(geometry.weight_shape));
    const std::string description = key;
    for (const WindowAxis& axis : geometry.window)
      key += to_string(Shape{axis.stride, axis.padding, axis.dilation, exact});
    if (const auto known = choices_.find(key); known != choices_.end()) return known->second;

    refusal_ = CUDNN_STATUS_NOT_SUPPORTED;
    // Channels-last is how the tensors lie, and what tensor cores want, but cuDNN covers less in it.
    for (const bool channels_last : {true, false}) {
      if (channels_last && dtype == DType::Float64) continue;
      const ConvDescriptors descriptors(geometry, dtype, channels_last, exact);
      // A timed search finds nothing when memory is short.
      std::optional<Choice> choice = exact ? std::nullopt : best_of(Pass::time(), descriptors, exact);
      if (!choice) choice = best_of(Pass::rank(), descriptors, exact);
      if (choice) return choices_.emplace(key, *choice).first->second;
    }
    if (CUDNN_STATUS_CATEGORY(refusal_) != CUDNN_STATUS_NOT_SUPPORTED)
      cudnn().check(refusal_, "the search for an algorithm");
    fail<InputError>("cuDNN has no {}algorithm for the convolution of {}{}", exact ? "deterministic " : "", description,
                     exact ? "; `deterministic: false` allows more" : "");
  }

 private:
  /// cuDNN declines with many statuses, and another candidate may still work.
  bool accept(cudnnStatus_t status) {
    if (status != CUDNN_STATUS_SUCCESS) refusal_ = status;
    return status == CUDNN_STATUS_SUCCESS;
  }

  template <class List>
  std::optional<Choice> best_of(const List& list, const ConvDescriptors& descriptors, bool exact) {
    const auto [first, second, result] = Pass::operands(descriptors);
    std::array<typename Pass::Candidate, 32> candidates{};
    int count = 0;
    if (!accept(list.unchecked(handle_, first, second, descriptors.conv.get(), result, candidates.size(), &count,
                               candidates.data())))
      return std::nullopt;

    std::optional<Choice> best;
    for (const auto& candidate : std::span(candidates).first(count)) {
      if (!accept(candidate.status)) continue;
      if (exact && (candidate.determinism != CUDNN_DETERMINISTIC || Pass::uses_atomics(candidate))) continue;
      // The candidate's own figure may be for another math type than the descriptor's, which stays as it is.
      size_t bytes = 0;
      const cudnnStatus_t sized =
          Pass::workspace().unchecked(handle_, first, second, descriptors.conv.get(), result, candidate.algo, &bytes);
      if (!accept(sized)) continue;
      if (!best || bytes < best->workspace_bytes) best = {descriptors, candidate.algo, bytes};
      if (bytes <= kModestWorkspace) break;
    }
    return best;
  }

  cudnnHandle_t handle_;
  cudnnStatus_t refusal_ = CUDNN_STATUS_NOT_SUPPORTED;
  std::map<std::string, Choice> choices_;
};

/// The passes of one step. They share the staged copies of their inputs, and one workspace.
class Passes {
 public:
  Passes(Recipe& recipe, const Step& step)
      : recipe_(recipe), step_(step), geometry_(step.attributes.as<ConvGeometry>()) {}

  template <class Pass>
  void add(int first_input, int second_input, int output) {
    Gpu& gpu = recipe_.gpu();
    const DType dtype = gpu.library_dtype(step_.outputs[output].dtype);
    const auto& choice = gpu.own<Algorithms<Pass>>().choose(geometry_, dtype);
    const auto layouts = Pass::layouts(choice.descriptors);
    const View a = staged(first_input, layouts[0]);
    const View b = staged(second_input, layouts[1]);
    if (!workspace_ || workspace_->layout.shape.product() < choice.workspace_bytes) {
      workspace_ = recipe_.reserve(std::max<int64_t>(choice.workspace_bytes, 1), DType::UInt8);
    }
    recipe_.stage_output(step_.outputs[output], layouts[2], [&](const View& c) {
      recipe_.add([a, b, c, &choice, workspace = *workspace_, handle = gpu.own<Cudnn>().handle,
                   scalars = scalars_for(dtype == DType::Float64)](const Bindings& bindings) {
        const auto [first, second, result] = Pass::operands(choice.descriptors);
        Pass::run()(handle, scalars.one, first, address_of(a, bindings), second, address_of(b, bindings),
                    choice.descriptors.conv.get(), choice.algorithm, address_of(workspace, bindings),
                    choice.workspace_bytes, scalars.zero, result, address_of(c, bindings));
      });
    });
  }

 private:
  struct Staged {
    int input;
    Layout layout;
    View view;
  };

  View staged(int input, const Layout& layout) {
    for (const Staged& known : staged_) {
      if (known.input == input && known.layout == layout) return known.view;
    }
    staged_.push_back({input, layout, recipe_.stage_input(step_.inputs[input], layout)});
    return staged_.back().view;
  }

  Recipe& recipe_;
  const Step& step_;
  ConvGeometry geometry_;
  std::vector<Staged> staged_;
  std::optional<View> workspace_;
};

}  // namespace

void conv(Recipe& recipe, const Step& step) { Passes(recipe, step).add<Forward>(0, 1, 0); }

void conv_backward(Recipe& recipe, const Step& step) {
  const ConvBackwardOperands places(step.attributes.as<ConvGeometry>());
  Passes passes(recipe, step);
  if (places.input_gradient >= 0) passes.add<InputGradient>(places.weight, 0, places.input_gradient);
  if (places.weight_gradient >= 0) passes.add<WeightGradient>(places.input, 0, places.weight_gradient);
}

}  // namespace tapeline::cuda
