// Scaled dot-product attention.

#include "framework/engine/engine.h"
#include "ops/define.h"

namespace tapeline {
namespace {

/// softmax(scores) times value. Only the product is divided by the softmax's total, and the gradient takes its row sums
/// from that product too (Dao, 2023), which saves the passes over the scores that would do either.
Tensor weighted_values(const Tensor& scores, const Tensor& value) {
  const DType dtype = scores.dtype();
  const auto along_rows = [dtype](const Tensor& x, Primitive fold) { return reduce(x, {x.dim() - 1}, fold, dtype); };
  const Tensor powers =
      map({scores, along_rows(scores, Primitive::Maximum)}, dtype, [](Arg x, Arg largest) { return exp(x - largest); });
  const Tensor total = along_rows(powers, Primitive::Add), product = matmul(powers, value.detach());
  Tensor result = product / total;
  record_gradient(
      result, {scores, value}, {powers, total, product, value},
      [along_rows](const Tensor& g, const auto& saved, const auto& needed) {
        const Tensor &powers = saved[0], &total = saved[1], &product = saved[2], &value = saved[3];
        const Tensor share = g / total, dot = along_rows(share * product, Primitive::Add) / total;
        const Tensor of_value = needed[1] ? matmul(powers.transpose(-1, -2), share) : Tensor();
        return std::vector{needed[0] ? powers * (matmul(share, value.transpose(-1, -2)) - dot) : Tensor(), of_value};
      });
  return result;
}

Tensor attended(Inputs inputs, const Options& options) {
  const Tensor &query = inputs[0], &key = inputs[1], &value = inputs[2], &mask = inputs[3];
  TAPELINE_CHECK(std::min({query.dim(), key.dim(), value.dim()}) >= 2 && query.size(-1) == key.size(-1) &&
                     key.size(-2) == value.size(-2) && is_floating(query.dtype()),
                 "scaled_dot_product_attention: the {} query {}, the key {} and the value {} do not go together",
                 to_string(query.dtype()), to_string(query.shape()), to_string(key.shape()), to_string(value.shape()));
  TAPELINE_CHECK(!mask.defined() || mask.dtype() == DType::Bool || is_floating(mask.dtype()),
                 "scaled_dot_product_attention: a mask must be bool or floating-point, not {}",
                 to_string(mask.dtype()));
  const DType dtype = promote(query.dtype(), promote(key.dtype(), value.dtype())), wide = accumulator_dtype(dtype);
  const std::vector<double> given = options.numbers("scale");
  const double scale = given.empty() ? 1 / std::sqrt(static_cast<double>(query.size(-1))) : given[0];

  Tensor scores = matmul(query.to(wide) * scale, key.to(wide).transpose(-1, -2));
  if (options.flag("is_causal")) {
    const auto positions = [&](const Tensor& x) { return arange(x.size(-2), wide, x.device()); };
    scores = where(le(positions(key), positions(query).unsqueeze(1)), scores, -HUGE_VAL);
  }
  Tensor blind;
  if (mask.defined() && key.size(-2) > 0) {
    scores = mask.dtype() == DType::Bool ? where(mask, scores, -HUGE_VAL) : scores + mask.to(wide);
    // A query that may see no key gives zeros, where softmax alone would give NaN.
    blind = eq(amax(scores.detach(), {-1}, true), -HUGE_VAL);
    scores = where(blind, 0, scores);
  }
  const double dropped = options.number("dropout");
  const bool by_named_ops = current_capture != nullptr && current_capture->needs_every_call();
  const Tensor seen = dropped == 0 && scores.numel() > 0 && !by_named_ops
                          ? weighted_values(scores, value.to(wide))
                          : matmul(dropout(softmax(scores, -1), dropped), value.to(wide));
  return (blind.defined() ? where(blind, 0, seen) : seen).to(dtype);
}

Options attention_options(const AttentionOptions& given) {
  return {{"dropout", given.dropout},
          {"is_causal", given.is_causal},
          {"scale", given.scale ? std::vector{*given.scale} : std::vector<double>()}};
}

const Op& kAttention = define_op({.name = "scaled_dot_product_attention",
                                  .arity = 4,
                                  .cast_policy = CastPolicy::Lower,
                                  .options = attention_options({}),
                                  .optional_inputs = 1,
                                  .autocast_inputs = 3},
                                 attended);

}  // namespace

Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options) {
  return kAttention({query, key, value, options.mask}, attention_options(options));
}

}  // namespace tapeline
