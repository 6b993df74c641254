#include <tapeline/losses.h>
#include <tapeline/ops.h>

#include <limits>

#include "framework/tensor/op_scope.h"
#include "framework/tensor/record.h"
#include "ops/built_in_losses.h"

namespace tapeline {
namespace {

const Op& kCrossEntropy = register_composite("cross_entropy", CastPolicy::Float32);
const Op& kFocal = register_composite("focal", CastPolicy::Float32);
const Op& kDice = register_composite("dice", CastPolicy::Float32);
const Op& kMse = register_composite("mse", CastPolicy::Float32);
const Op& kL1 = register_composite("l1", CastPolicy::Float32);

Expr softplus(const Expr& x) { return maximum(x, 0) + log(1 + exp(-abs(x))); }

/// The loss of each element.
const Op& kBce = register_op({
    .name = "bce",
    .arity = 2,
    .cast_policy = CastPolicy::Float32,
    .expression = [](const Exprs& x, const Options&) { return softplus(x[0]) - x[0] * x[1]; },
    .derivative =
        [](const Exprs& x, const Expr& g, const Options&) {
          return Exprs{g * (1 / (1 + exp(-x[0])) - x[1]), -g * x[0]};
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
    along_classes = Shape::filled(logits.dim(), 1);
    along_classes[1] = logits.size(1);
    // With one plane for each class, the steps across classes run on long vectors.
    planar_logits = logits.contiguous().to(dtype);
    one_hot = eq(label, arange(logits.size(1), DType::Float32, logits.device()).reshape(along_classes));
    scored = map({label, ignore_index, logits.size(1)}, dtype, [](const Exprs& v) {
      const Expr is_class = (v[0] >= 0) * (v[0] < v[2]) * eq(floor(v[0]), v[0]);
      return where(eq(v[0], v[1]), 0, where(is_class, 1, std::numeric_limits<double>::quiet_NaN()));
    });
  }

  /// The value of each pixel's own class.
  Tensor pick(const Tensor& values) const { return sum(where(one_hot, values, 0), {1}, true); }

  Shape along_classes;
  Tensor planar_logits;
  /// Bool, [N, C, ...].
  Tensor one_hot;
  /// [N, 1, ...]: 1, 0 if ignored, and NaN for a label that is no class.
  Tensor scored;
};

Tensor weighted_mean(const Tensor& values, const Tensor& weights) {
  const Tensor total = sum(weights.expand(values.shape()));
  return sum(where(weights, values * weights, 0)) / where(total, total, 1);
}

Tensor elementwise_loss(const Op& op, Tensor prediction, Tensor target, const Tensor& scored,
                        Tensor (*loss)(const Tensor&, const Tensor&)) {
  const OpScope scope(op, {&prediction, &target});
  TAPELINE_CHECK(prediction.shape() == target.shape(), "{}: the prediction {} and the target {} differ in shape",
                 op.name(), to_string(prediction.shape()), to_string(target.shape()));
  const DType result = promote(prediction.dtype(), target.dtype());
  const DType dtype = accumulator_dtype(result);
  const Tensor values = loss(prediction.to(dtype), target.to(dtype));
  const Tensor mean =
      scored.defined() ? weighted_mean(values, scored.to(dtype)) : sum(values) / std::max<int64_t>(values.numel(), 1);
  return is_floating(result) ? mean.to(result) : mean;
}

using ElementwiseLoss = Tensor (*)(const Tensor&, const Tensor&, const Tensor&);

LossFactory on_values_or_labels(const Op& op, ElementwiseLoss loss) {
  return [&op, loss](const Options& options) -> Loss {
    options.over({}, op.name());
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

struct LossOptions {
  std::optional<std::vector<double>> class_weights;
  double gamma = 2;
};

option::Table cross_entropy_table(LossOptions& o) {
  return {{"class_weights", &o.class_weights, option::list_of(option::number(), 0, 1 << 15),
           "one for each class; 1 unless given"}};
}

option::Table focal_table(LossOptions& o) {
  return {{"gamma", &o.gamma, option::number(), "how much easy pixels are discounted"}};
}

Loss make_cross_entropy(const Options& given) {
  LossOptions options;
  option::assign(cross_entropy_table(options), given, "cross_entropy");
  const std::vector<double> weights = options.class_weights.value_or(std::vector<double>());
  return [weights = std::vector<float>(weights.begin(), weights.end())](const LossInput& input) {
    const Shape shape{static_cast<int64_t>(weights.size())};
    return cross_entropy(input.prediction, labels_of(input, kCrossEntropy),
                         weights.empty() ? Tensor() : Tensor::from(weights, shape, input.prediction.device()));
  };
}

Loss make_dice(const Options& options) {
  options.over({}, "dice");
  return [](const LossInput& input) { return dice_loss(input.prediction, labels_of(input, kDice)); };
}

Loss make_focal(const Options& given) {
  LossOptions options;
  option::assign(focal_table(options), given, "focal");
  return [gamma = options.gamma](const LossInput& input) {
    return focal_loss(input.prediction, labels_of(input, kFocal), gamma);
  };
}

}  // namespace

Tensor cross_entropy(const Tensor& logits, const Tensor& labels, const Tensor& class_weights, int64_t ignore_index) {
  Tensor input = logits;
  const OpScope scope(kCrossEntropy, {&input});
  const Classes classes(input, labels, ignore_index);
  Tensor weights = classes.scored;
  if (class_weights.defined()) {
    if (class_weights.shape() != Shape{logits.size(1)}) {
      fail<InputError>("cross_entropy: there are {} classes, but class_weights has the shape {}", logits.size(1),
                       to_string(class_weights.shape()));
    }
    weights = weights * classes.pick(class_weights.detach().to(weights.dtype()).reshape(classes.along_classes));
  }
  return weighted_mean(-classes.pick(log_softmax(classes.planar_logits, 1)), weights).to(input.dtype());
}

Tensor focal_loss(const Tensor& logits, const Tensor& labels, double gamma, int64_t ignore_index) {
  Tensor input = logits;
  const OpScope scope(kFocal, {&input});
  const Classes classes(input, labels, ignore_index);
  const Tensor log_probability = classes.pick(log_softmax(classes.planar_logits, 1));
  // The floor keeps the gradient finite for a gamma below 1.
  const Tensor doubt = maximum(1 - exp(log_probability), 1e-20);
  return weighted_mean(-log_probability * pow(doubt, gamma), classes.scored).to(input.dtype());
}

Tensor dice_loss(const Tensor& logits, const Tensor& labels, int64_t ignore_index) {
  Tensor input = logits;
  const OpScope scope(kDice, {&input});
  const Classes classes(input, labels, ignore_index);
  if (logits.size(1) < 2)
    fail<InputError>("dice: it needs a class besides the background, but the logits are {}", to_string(logits.shape()));
  Shape pixels = natural_order(logits.dim());
  pixels.erase(1);
  const Tensor predicted = softmax(classes.planar_logits, 1) * classes.scored;
  const Tensor truth = classes.one_hot * classes.scored;
  const Tensor scores = (2 * sum(predicted * truth, pixels) + 1) / (sum(predicted + truth, pixels) + 1);
  return (1 - mean(scores.slice(0, 1, logits.size(1)))).to(input.dtype());
}

Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target, const Tensor& scored) {
  return elementwise_loss(kBce, logits, target, scored, [](const Tensor& x, const Tensor& t) { return kBce({x, t}); });
}

Tensor mse_loss(const Tensor& prediction, const Tensor& target, const Tensor& scored) {
  return elementwise_loss(kMse, prediction, target, scored,
                          [](const Tensor& x, const Tensor& t) { return square(x - t); });
}

Tensor l1_loss(const Tensor& prediction, const Tensor& target, const Tensor& scored) {
  return elementwise_loss(kL1, prediction, target, scored, [](const Tensor& x, const Tensor& t) { return abs(x - t); });
}

std::vector<option::BuiltIn> built_in_losses() {
  static LossOptions defaults;
  return {{{"cross_entropy"}, cross_entropy_table(defaults)},
          {{"focal"}, focal_table(defaults)},
          {{"dice", "bce", "mse", "l1"}}};
}

Registry<LossFactory>& losses() {
  static auto* registry =
      new Registry<LossFactory>("loss", {
                                            {"cross_entropy", make_cross_entropy},
                                            {"dice", make_dice},
                                            {"focal", make_focal},
                                            {"bce", on_values_or_labels(kBce, binary_cross_entropy_with_logits)},
                                            {"mse", on_values_or_labels(kMse, mse_loss)},
                                            {"l1", on_values_or_labels(kL1, l1_loss)},
                                        });
  return *registry;
}

}  // namespace tapeline
