#include <tapeline/losses.h>

#include <limits>

#include "ops/define.h"

namespace tapeline {
namespace {

Expr bce_of(Arg logit, Arg target) { return maximum(logit, 0) + log(1 + exp(-abs(logit))) - logit * target; }

/// The loss of each element.
const Op& kBce = define_op({
    .name = "bce",
    .arity = 2,
    .cast_policy = CastPolicy::Float32,
    .expression = [](const Exprs& x, const Options&) { return bce_of(x[0], x[1]); },
    .derivative =
        [](const Exprs& x, Arg g, const Options&) {
          const Expr &logit = x[0], &target = x[1];
          return Exprs{g * (1 / (1 + exp(-logit)) - target), -g * logit};
        },
});

/// Labels in the forms that losses need.
struct Classes {
  Classes(const Tensor& logits, const Tensor& labels, int64_t ignore_index) {
    Shape expected = logits.shape();
    if (logits.dim() >= 2) expected.erase(1);
    TAPELINE_CHECK(logits.dim() >= 2 && labels.shape() == expected,
                   "{}: logits {} do not go with labels {}; they are [N, C, ...] and [N, ...]", OpScope::label().name,
                   to_string(logits.shape()), to_string(labels.shape()));
    const DType dtype = accumulator_dtype(logits.dtype());
    const Tensor label = labels.detach().to(DType::Float32).unsqueeze(1);
    Shape along_classes = Shape::filled(logits.dim(), 1);
    along_classes[1] = logits.size(1);
    // With one plane for each class, the steps across classes run on long vectors.
    planar_logits = logits.contiguous().to(dtype);
    one_hot = eq(label, arange(logits.size(1), DType::Float32, logits.device()).reshape(along_classes));
    const Operand count = checked_class_count(label, {logits.size(1), ignore_index});
    scored = map({label, ignore_index, count}, dtype, [](Arg label, Arg ignored, Arg classes) {
      const Expr is_class = (label >= 0) * (label < classes) * eq(floor(label), label);
      return where(eq(label, ignored), 0, where(is_class, 1, std::numeric_limits<double>::quiet_NaN()));
    });
  }

  /// The value of each pixel's own class.
  Tensor pick(const Tensor& values) const { return sum(where(one_hot, values, 0), {1}, true); }

  Tensor planar_logits;
  /// Bool, [N, C, ...].
  Tensor one_hot;
  /// [N, 1, ...]: 1, 0 if ignored, and NaN for a label that is no class, where the device cannot fail.
  Tensor scored;
};

Tensor weighted_mean(const Tensor& values, const Tensor& weights) {
  const Tensor total = sum(weights.expand(values.shape()));
  return sum(where(weights, values * weights, 0)) / where(total, total, 1);
}

/// Of a prediction, a target, and optionally what is scored.
Tensor mean_loss(Inputs inputs, Tensor (*loss)(const Tensor&, const Tensor&)) {
  const Tensor &prediction = inputs[0], &target = inputs[1], &scored = inputs[2];
  TAPELINE_CHECK(prediction.shape() == target.shape(), "{}: the prediction {} and the target {} differ in shape",
                 OpScope::label().name, to_string(prediction.shape()), to_string(target.shape()));
  const DType result = promote(prediction.dtype(), target.dtype());
  const DType dtype = accumulator_dtype(result);
  const Tensor values = loss(prediction.to(dtype), target.to(dtype));
  const Tensor mean =
      scored.defined() ? weighted_mean(values, scored.to(dtype)) : sum(values) / std::max<int64_t>(values.numel(), 1);
  return is_floating(result) ? mean.to(result) : mean;
}

Tensor mse_of(Inputs inputs, const Options& /*options*/) {
  return mean_loss(inputs, [](const Tensor& x, const Tensor& target) { return square(x - target); });
}

Tensor l1_of(Inputs inputs, const Options& /*options*/) {
  return mean_loss(inputs, [](const Tensor& x, const Tensor& target) { return abs(x - target); });
}

Tensor cross_entropy_of(Inputs inputs, const Options& options) {
  const Tensor &logits = inputs[0], &target = inputs[1];
  const double smoothing = options.number("label_smoothing");
  TAPELINE_CHECK(smoothing >= 0 && smoothing <= 1, "cross_entropy: the label_smoothing {} is not from 0 to 1",
                 smoothing);
  const auto by_class = [&](DType dtype) {
    if (inputs[2].shape() != Shape{logits.size(1)}) {
      fail<InputError>("cross_entropy: there are {} classes, but class_weights has the shape {}", logits.size(1),
                       to_string(inputs[2].shape()));
    }
    Shape along = Shape::filled(logits.dim(), 1);
    along[1] = logits.size(1);
    return inputs[2].detach().to(dtype).reshape(along);
  };
  const auto weighted = [&](const Tensor& x) { return inputs[2].defined() ? x * by_class(x.dtype()) : x; };
  if (logits.dim() >= 2 && target.shape() == logits.shape() && is_floating(target.dtype())) {
    const Tensor log_p = log_softmax(logits.contiguous().to(accumulator_dtype(logits.dtype())), 1);
    const Tensor smoothed = target.to(log_p.dtype()) * (1 - smoothing) + smoothing / logits.size(1);
    const Tensor terms = sum(weighted(log_p) * smoothed, {1});
    return (-sum(terms) / std::max<int64_t>(terms.numel(), 1)).to(logits.dtype());
  }
  const Classes classes(logits, target, whole_number(options, "ignore_index"));
  Tensor weights = classes.scored;
  if (inputs[2].defined()) weights = weights * classes.pick(by_class(weights.dtype()));
  const Tensor log_p = log_softmax(classes.planar_logits, 1);
  Tensor loss = weighted_mean(-classes.pick(log_p), weights);
  if (smoothing > 0) {
    const Tensor total = sum(weights), spread = sum(where(classes.scored, weighted(log_p), 0));
    loss = loss * (1 - smoothing) - spread / where(total, total, 1) * (smoothing / logits.size(1));
  }
  return loss.to(logits.dtype());
}

Tensor focal_of(Inputs inputs, const Options& options) {
  const Classes classes(inputs[0], inputs[1], whole_number(options, "ignore_index"));
  const Tensor log_p = classes.pick(log_softmax(classes.planar_logits, 1));
  // The floor keeps the gradient finite for a gamma below 1.
  const Tensor focus = pow(maximum(1 - exp(log_p), 1e-20), options.number("gamma"));
  return weighted_mean(-log_p * focus, classes.scored).to(inputs[0].dtype());
}

Tensor dice_of(Inputs inputs, const Options& options) {
  const Tensor& logits = inputs[0];
  const Classes classes(logits, inputs[1], whole_number(options, "ignore_index"));
  if (logits.size(1) < 2)
    fail<InputError>("dice: it needs a class besides the background, but the logits are {}", to_string(logits.shape()));
  Shape pixels = natural_order(logits.dim());
  pixels.erase(1);
  const Tensor predicted = softmax(classes.planar_logits, 1) * classes.scored;
  const Tensor truth = classes.one_hot * classes.scored;
  const Tensor scores = (2 * sum(predicted * truth, pixels) + 1) / (sum(predicted + truth, pixels) + 1);
  return (1 - mean(scores.slice(0, 1, logits.size(1)))).to(logits.dtype());
}

/// A third input is optional. `values` counts the first inputs that hold no labels, and so are autocast.
OpDefinition loss_op(const char* name, int arity, int values, const Options& options = {}) {
  return {.name = name,
          .arity = arity,
          .cast_policy = CastPolicy::Float32,
          .options = options,
          .optional_inputs = arity - 2,
          .autocast_inputs = values};
}

const Op& kCrossEntropy = define_op(
    loss_op("cross_entropy", 3, 1, {{"ignore_index", kIgnoreIndex}, {"label_smoothing", 0}}), cross_entropy_of);
const Op& kFocal = define_op(loss_op("focal", 2, 1, {{"gamma", 2}, {"ignore_index", kIgnoreIndex}}), focal_of);
const Op& kDice = define_op(loss_op("dice", 2, 1, {{"ignore_index", kIgnoreIndex}}), dice_of);
const Op& kMse = define_op(loss_op("mse", 3, 2), mse_of);
const Op& kL1 = define_op(loss_op("l1", 3, 2), l1_of);

using ElementwiseLoss = Tensor (*)(const Tensor&, const Tensor&, const Tensor&);

struct NoOptions {
  static option::Table table() { return {}; }
};

auto on_values_or_labels(const Op& op, ElementwiseLoss loss) {
  return [&op, loss](NoOptions /*none*/) -> Loss {
    return [&op, loss](LossInput input) {
      if (is_floating(input.target.dtype())) return loss(input.prediction, input.target, input.scored);
      const OpScope scope(op, {&input.prediction});
      const Classes classes(input.prediction, input.target, kIgnoreIndex);
      const Tensor prediction = &op == &kBce ? classes.planar_logits : softmax(classes.planar_logits, 1);
      return loss(prediction, classes.one_hot.to(prediction.dtype()), classes.scored);
    };
  };
}

const Tensor& labels_of(const LossInput& input, const Op& op) {
  if (is_floating(input.target.dtype()))
    fail<InputError>("the loss '{}' is for segmentation; regression takes mse or l1", op.name());
  return input.target;
}

struct CrossEntropyOptions {
  std::optional<std::vector<double>> class_weights;
  double label_smoothing = 0;
  option::Table table() {
    return {{"class_weights", &class_weights, option::list_of(option::number()), "one for each class; 1 unless given"},
            {"label_smoothing", &label_smoothing, option::number({0, 1}),
             "the share of a label that is spread over all classes"}};
  }
};

struct FocalOptions {
  double gamma = 2;
  option::Table table() { return {{"gamma", &gamma, option::number(), "how much easy pixels are discounted"}}; }
};

Loss make_cross_entropy(const CrossEntropyOptions& options) {
  const std::vector<double> weights = options.class_weights.value_or(std::vector<double>());
  return [weights = std::vector<float>(weights.begin(), weights.end()),
          smoothing = options.label_smoothing](const LossInput& input) {
    const Shape shape{static_cast<int64_t>(weights.size())};
    return cross_entropy(input.prediction, labels_of(input, kCrossEntropy),
                         weights.empty() ? Tensor() : Tensor::from(weights, shape, input.prediction.device()),
                         kIgnoreIndex, smoothing);
  };
}

Loss make_dice(NoOptions /*none*/) {
  return [](const LossInput& input) { return dice_loss(input.prediction, labels_of(input, kDice)); };
}

Loss make_focal(const FocalOptions& options) {
  return [gamma = options.gamma](const LossInput& input) {
    return focal_loss(input.prediction, labels_of(input, kFocal), gamma);
  };
}

template <class Settings, class Make>
void add_built_in(Registry<LossFactory>& registry, const char* name, Make make) {
  registry.add<Settings>(name, [make](const Settings& settings) {
    Loss loss = make(settings);
    loss.replayable = loss.under_autocast = true;
    return loss;
  });
}

}  // namespace

Tensor cross_entropy(const Tensor& logits, const Tensor& labels, const Tensor& class_weights, int64_t ignore_index,
                     double label_smoothing) {
  return kCrossEntropy({logits, labels, class_weights},
                       {{"ignore_index", ignore_index}, {"label_smoothing", label_smoothing}});
}

Tensor focal_loss(const Tensor& logits, const Tensor& labels, double gamma, int64_t ignore_index) {
  return kFocal({logits, labels}, {{"gamma", gamma}, {"ignore_index", ignore_index}});
}

Tensor dice_loss(const Tensor& logits, const Tensor& labels, int64_t ignore_index) {
  return kDice({logits, labels}, {{"ignore_index", ignore_index}});
}

Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target, const Tensor& scored) {
  std::vector inputs{logits, target, scored};
  const OpScope scope(kBce, {&inputs[0], &inputs[1]});
  return mean_loss(inputs, [](const Tensor& x, const Tensor& t) { return kBce({x, t}); });
}

Tensor mse_loss(const Tensor& prediction, const Tensor& target, const Tensor& scored) {
  return kMse({prediction, target, scored});
}

Tensor l1_loss(const Tensor& prediction, const Tensor& target, const Tensor& scored) {
  return kL1({prediction, target, scored});
}

Registry<LossFactory>& losses() {
  static auto* registry = [] {
    auto* all = new Registry<LossFactory>("loss");
    add_built_in<CrossEntropyOptions>(*all, "cross_entropy", make_cross_entropy);
    add_built_in<FocalOptions>(*all, "focal", make_focal);
    add_built_in<NoOptions>(*all, "dice", make_dice);
    add_built_in<NoOptions>(*all, "bce", on_values_or_labels(kBce, binary_cross_entropy_with_logits));
    add_built_in<NoOptions>(*all, "mse", on_values_or_labels(kMse, mse_loss));
    add_built_in<NoOptions>(*all, "l1", on_values_or_labels(kL1, l1_loss));
    return all;
  }();
  return *registry;
}

}  // namespace tapeline
