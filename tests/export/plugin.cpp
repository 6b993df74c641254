// The model `case`, which applies one of many functions between two convolutions.
#include <tapeline/layers.h>
#include <tapeline/model.h>
#include <tapeline/op.h>
#include <tapeline/plugin.h>

#include <cmath>
#include <cstring>

using namespace tapeline;

namespace {

using X = const Tensor&;
/// From [N, 4, H, W] to the same shape.
using Case = Tensor (*)(X);

double real(int64_t size) { return static_cast<double>(size); }

Tensor resized_like(X x, X model, UpsampleMode mode = UpsampleMode::Linear, bool align_corners = false) {
  return upsample(x, {.size = model.shape().from(2), .mode = mode, .align_corners = align_corners});
}

/// Fixed weights of any shape.
Tensor wave(const Shape& shape) { return sin(arange(shape.product()).reshape(shape) * 1.7) * 0.4; }

Tensor primitives(X x) {
  const Tensor positive = abs(x) + 0.5;
  const Tensor functions = exp(-positive) + log(positive) + sqrt(positive) + erf(x) + sin(x) * cos(x) + tanh(x);
  const Tensor choices = where(logical_or(lt(x, -0.3), logical_not(isfinite(x))), clamp(x, -0.6, 0), minimum(x, 0.2));
  return functions + choices + pow(positive, x) + lerp(x, square(x), 0.7) + find_op("first")({wave({4, 1, 1}), x});
}

Tensor whole_numbers(X x) {
  const Tensor rows = arange(x.size(2), DType::Int64).unsqueeze(1), columns = arange(x.size(3), DType::Int32);
  const Tensor below = ge(rows * 2 + 1, columns);
  return x * below + sum(below, {1}, true) / 50 + amax(rows, {0}) / 50 + floor(rows / 3) / 20 +
         (rows / 2).to(DType::Int64) / 30;
}

Tensor views(X x) {
  const Tensor tokens = x.flatten(2).transpose(1, 2).contiguous();
  const Tensor mixed = linear(layer_norm(tokens, {4}, wave({4}) + 1, wave({4})), wave({4, 4}), wave({4}));
  const Tensor back = mixed.movedim(2, 1).reshape(x.shape()).detach();
  return stack({back.select(1, -1), flip(x, {2, -1}).select(1, 0), x.select(1, 2), ones_like(x).select(1, 0)}, 1) +
         x.slice(1, 1, INT64_MAX, 2).slice(1, 1, 2).expand(x.shape()).clone();
}

Tensor numbers_from_sizes(X x) {
  const int64_t height = x.size(2), width = x.size(3);
  const Tensor ramp = arange(width) / real(width) + full({height, 1}, 3 / real(height + 1));
  return x + ramp + sum(x, {2, 3}, true) / (height * width) + sum(x, {3}, true) * (1 / std::sqrt(real(width)));
}

/// With no declared stride, it crops and pads by what odd sizes leave over.
Tensor odd_sizes(X x) {
  const Tensor coarse = upsample(max_pool(max_pool(x, {2}), {2}), {.scale_factor = {4}});
  const int64_t rows = x.size(2) - coarse.size(2), columns = x.size(3) - coarse.size(3);
  const Tensor left = x.slice(3, 0, (x.size(3) + 2) / 3), right = x.slice(3, left.size(3), x.size(3));
  return pad(coarse, {columns / 2, columns - columns / 2, 0, rows}, 0.5) + cat({right, left}, -1);
}

Tensor resizing(X x) {
  const Tensor small = avg_pool(x, {3}, {3, 2}, {1}), fixed = upsample(x, {.size = {22, 41}});
  return resized_like(small, x) + resized_like(small, x, UpsampleMode::Cubic, true) +
         resized_like(fixed, x, UpsampleMode::Nearest) + resized_like(small, x, UpsampleMode::NearestExact) +
         resized_like(upsample(x, {.scale_factor = {0.5, 1.5}, .mode = UpsampleMode::Linear}), x) +
         resized_like(upsample(x, {.scale_factor = {0.7}}), x);
}

Tensor activations(X x) {
  return elu(x) + softplus(x) + mish(x) + hardswish(x) + gelu_tanh(3 * x) + prelu(x, wave({4})) +
         feature_dropout(x, 0.5, false) +
         resized_like(max_pool(x, {3}, {2}, {1}, {2}, true) +
                          avg_pool(x, {4}, {2}, {1}, true, false).slice(2, 0, 1).slice(3, 0, 1),
                      x);
}

Tensor einsum_and_parts(X x) {
  const std::vector<Tensor> halves = chunk(einsum("nchw,dc->ndhw", {x, wave({4, 4})}), 2, 1);
  const Tensor channels = arange(2, DType::Int64) - 1;
  return roll(index_put(cat({halves[1], halves[0]}, 1), {{}, channels}, index(x, {{}, channels + 1})), {1}, {1});
}

Tensor warping(X x) { return grid_sample(x, tanh(x.slice(1, 0, 2).movedim(1, -1)) * 0.5); }

Tensor windows(X x) {
  const Tensor dilated = conv(x, wave({4, 2, 3, 1}), {}, {.padding = {2, 0}, .dilation = {2, 1}, .groups = 2});
  const Tensor doubled =
      conv_transpose(x, wave({4, 4, 3, 3}), wave({4}), {.stride = {2}, .padding = {1}, .output_padding = {1}});
  return dilated + max_pool(doubled, {3}, {2}, {1}) + pad(x, {2, -2, -1, 1}) + instance_norm(x) + group_norm(x, 2) +
         layer_norm(x, x.shape().from(2));
}

Tensor reductions(X x) {
  const Tensor weights = softmax(matmul(x, x.transpose(2, 3)) / x.size(3), -1);
  return matmul(weights, x) + log_softmax(x, 1) + mean(x, {-1}, true) + var(x, {2, 3}, 1, true) + amax(x, {1}, true) +
         amin(x, {2}).unsqueeze(2) + argmax(x, 1, true) / 4;
}

Tensor indexing(X x) {
  const Tensor best = argmax(x, 1, true), even_rows = (floor(arange(x.size(2)) / 2) * 2).to(DType::Int32);
  return gather(x, 1, best) + index_select(x, -2, even_rows) + scatter_add(x, 1, best, x) + cumsum(x, 3) / x.size(3) +
         one_hot(best.squeeze(1), 4).movedim(-1, 1);
}

Tensor newer_windows(X x) {
  const Tensor padded = pad(x, {2, 0, 1, 1}, PadMode::Reflect) + pad(x, {1, 1, 0, 2}, PadMode::Replicate);
  return avg_pool(padded, {3}, {1}) + max_pool(pixel_shuffle(x, 2), {2}) + adaptive_avg_pool(x, {1}) +
         resized_like(adaptive_avg_pool(x, {3, 10}), x);
}

Tensor attention(X x) {
  const Tensor mask = lt(arange(x.size(2)), x.size(2) - 2);
  return scaled_dot_product_attention(x, flip(x, {1}), x, {.mask = mask, .is_causal = true});
}

Tensor written_in_place(X x) {
  Tensor result = x * 2;
  result.slice(1, 0, 1).copy_(x.slice(1, 1, 2));
  return result;
}

Tensor table_by_hand(X x) {
  std::vector<float> ramp(x.size(3));
  for (size_t i = 0; i < ramp.size(); ++i) ramp[i] = static_cast<float>(i);
  return x + Tensor::from(ramp, {x.size(3)});
}

const std::map<std::string, Case> kCases = {
    {"primitives", primitives},
    {"whole_numbers", whole_numbers},
    {"views", views},
    {"numbers_from_sizes", numbers_from_sizes},
    {"odd_sizes", odd_sizes},
    {"resizing", resizing},
    {"windows", windows},
    {"reductions", reductions},
    {"composition", [](X x) { return find_op("centre")({x}); }},
    {"indexing", indexing},
    {"newer_windows", newer_windows},
    {"attention", attention},
    {"activations", activations},
    {"einsum_and_parts", einsum_and_parts},
    {"warping", warping},
    {"taken_name", [](X x) { return find_op("cumsum")({x}); }},
    // These cannot be exported.
    {"kernel", [](X x) { return find_op("copy_kernel")({x}); }},
    {"random", [](X x) { return dropout(x, 0.5); }},
    {"in_place", written_in_place},
    {"out", [](X x) { return relu(x, x); }},
    {"reads_values", [](X x) { return amax(x).item() > 1 ? x / 2 : x; }},
    {"table_by_hand", table_by_hand},
    {"branch_on_size", [](X x) { return x.size(2) > 3000 ? relu(x) : x; }},
    {"branch_on_batch", [](X x) { return x.size(0) == 1 ? relu(x) : x; }},
    {"capped_size", [](X x) { return x / std::min<int64_t>(x.size(2), 5000); }},
    {"logarithm_of_size", [](X x) { return x * std::log(real(x.size(2))); }},
    {"window_from_size", [](X x) { return x + avg_pool(x, x.shape().from(2)); }},
    {"option_from_size", [](X x) { return leaky_relu(x, 1 / real(x.size(2))); }},
    {"fixed_size",
     [](X x) {
       return x + wave({16, 16});
     }},
    {"mixes_batch", [](X x) { return x - mean(x); }},
    {"batch_statistics", [](X x) { return batch_norm_training(x, {}, {}, nullptr); }},
    {"half_precision", [](X x) { return x.to(DType::Float16).to(DType::Float32); }},
    {"antialias",
     [](X x) { return upsample(x, {.size = x.shape().from(2), .mode = UpsampleMode::Linear, .antialias = true}); }},
};

class CaseModel : public Model {
 public:
  explicit CaseModel(const Options& options)
      : case_(kCases.at(options.text("name"))),
        first_(add_module<Conv>("first", std::lround(options.number("in_channels")), 4, Shape{3, 3},
                                ConvOptions{.padding = {1}})),
        last_(add_module<Conv>("last", 4, std::lround(options.number("out_channels")), Shape{1, 1})) {}

  // Training leaves the case out, so that it needs no gradient.
  Tensor forward(X x) override { return last_(is_training() ? first_(x) : case_(first_(x))); }

 private:
  Case case_;
  Module &first_, &last_;
};

}  // namespace

TAPELINE_PLUGIN() {
  register_op({.name = "bent",
               .options = {{"bend", 4}},
               .expression =
                   [](const Exprs& x, const Options& options) {
                     return where(x[0] > 1, x[0], sqrt(fma(x[0], x[0], options.number("bend"))) * (x[0] <= 1));
                   },
               .derivative = [](const Exprs&, const Expr& gradient, const Options&) { return Exprs{gradient}; }});
  register_op({.name = "first", .arity = 2, .expression = [](const Exprs& x, const Options&) { return x[0]; }});
  register_op({.name = "centre", .composition = [](const std::vector<Tensor>& x, const Options&) {
                 return std::vector{x[0] - sum(x[0], {2, 3}, true) / (x[0].size(2) * x[0].size(3))};
               }});
  // It must not get the form of the built-in op of its name.
  register_op({.name = "cumsum",
               .composition = [](const std::vector<Tensor>& x, const Options&) { return std::vector{-x[0]}; }});
  register_op({.name = "copy_kernel",
               .deterministic = true,
               .shape_rule = [](const std::vector<TensorSpec>& inputs, const Options&) { return inputs; },
               .kernels = {{"cpu", [](const KernelCall& call) {
                              std::memcpy(call.outputs[0].data, call.inputs[0].data,
                                          sizeof(float) * call.inputs[0].shape.product());
                            }}}});
  models().add("case", [](const Options& options) { return std::make_unique<CaseModel>(options); });
}
