// A plugin with Tversky's loss, which weighs false positives and false negatives apart (Salehi et al., 2017).

#include <tapeline/tapeline.h>

using namespace tapeline;

namespace {

using Tensors = std::vector<Tensor>;

// From probabilities and masks of [pixels, classes]: each class's true positives, false positives and false negatives.
Tensors count_overlap(const Tensors& inputs, const Options& /*options*/) {
  const Tensor &probabilities = inputs[0], &masks = inputs[1];
  const Tensor hits = sum(probabilities * masks, {0});
  return {hits, sum(probabilities, {0}) - hits, sum(masks, {0}) - hits};
}

// The tape could find this by itself. An op brings its own gradient where that is cheaper or more stable.
Tensors overlap_gradient(const GradientCall& call) {
  const Tensor &of_hits = call.gradients[0], &of_extra = call.gradients[1], &of_missed = call.gradients[2];
  return {lerp(of_extra, of_hits - of_missed, call.inputs[1]), Tensor()};
}

struct TverskyOptions {
  double alpha = 0.3;
  double beta = 0.7;

  option::Table table() {
    return {{"alpha", &alpha, option::number(), "the weight of false positives"},
            {"beta", &beta, option::number(), "the weight of false negatives"}};
  }
};

Loss tversky(const TverskyOptions& options) {
  return [alpha = options.alpha, beta = options.beta](const LossInput& input) {
    const int64_t classes = input.prediction.size(1);
    const Tensor labels = input.target.flatten();
    const Tensor probabilities = softmax(input.prediction, 1).movedim(1, -1).reshape({-1, classes});
    const Tensor scored = ne(labels, kIgnoreIndex).unsqueeze(1);
    const Tensors counts = find_op("overlap").call({probabilities * scored, one_hot(labels, classes)});
    // With both weights at 0.5 this is the Dice loss. The background is left out, as it is there.
    const Tensor index = (counts[0] + 0.5) / (counts[0] + alpha * counts[1] + beta * counts[2] + 0.5);
    return 1 - mean(index.slice(0, 1, classes));
  };
}

}  // namespace

TAPELINE_PLUGIN() {
  register_op({
      .name = "overlap",
      .arity = 2,
      .cast_policy = CastPolicy::Float32,
      .gradient = overlap_gradient,
      .composition = count_overlap,
      .differentiable_outputs = 3,
  });
  losses().add<TverskyOptions>("tversky", tversky);
}
