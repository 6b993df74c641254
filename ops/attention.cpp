// Attention. A large one goes through its queries in blocks, and makes each block's scores again for the gradient. The
// blocks follow the tree of a matrix product's sums, so their size changes no bit.

#include <bit>

#include "framework/engine/engine.h"
#include "ops/define.h"

namespace tapeline {
namespace {

/// The terms in one chain of a matrix product.
constexpr int64_t kChainOfQueries = 256;
constexpr int64_t kFewBlocks = 4;

/// The places of a block's tensors, which are all [batch..., queries or keys, ...]. The query has been scaled.
/// Those after the mask are found for each query, and kept for the gradient.
enum Part { kQuery, kKey, kValue, kMask, kBlind, kLargest, kTotal, kProduct, kResult, kParts };
using Block = std::array<Tensor, kParts>;

/// softmax(scores) times value. Only the product is divided by the softmax's total, and the gradient takes its row sums
/// from that product too (Dao, 2023), which saves the passes over the scores that would do either.
Tensor weighted_values(const Tensor& scores, const Tensor& value, Block& block) {
  const DType dtype = scores.dtype();
  const Shape along_rows{scores.dim() - 1};
  const auto power = [](Arg score, Arg largest) { return exp(score - largest); };
  Tensor powers = scores.detach();
  if (block[kLargest].defined()) {
    powers = map({scores, block[kLargest]}, dtype, power);
  } else {
    block[kLargest] = reduce(scores, along_rows, Primitive::Maximum, dtype);
    // Writing in place stores the powers, which the planner would otherwise compute for each reader.
    map_into(powers, {powers, block[kLargest]}, positional<2>(power), Write::InPlace);
    block[kTotal] = reduce(powers, along_rows, Primitive::Add, dtype);
    block[kProduct] = matmul(powers, value.detach());
  }
  const Tensor total = block[kTotal].detach(), product = block[kProduct].detach();
  Tensor result = product / total;
  // Only a second derivative reaches the last three results.
  const auto rule = [along_rows](std::vector<Tensor> g, const auto& saved, const auto& needed) {
    const Tensor &powers = saved[0], &total = saved[1], &product = saved[2], &value = saved[3];
    g.resize(4);
    Tensor share = (g[0].defined() ? g[0] : zeros_like(product)) / total;
    Tensor dot = taped_sum(share * product, along_rows, share.dtype()) / total;
    if (g[2].defined()) dot = dot - g[2];
    if (g[3].defined()) share = share + g[3];
    const Tensor of_value = needed[1] ? matmul(powers.transpose(-1, -2), share) : Tensor();
    if (!needed[0]) return std::vector{Tensor(), of_value};
    const Tensor of_powers = matmul(share, value.transpose(-1, -2)) - dot;
    return std::vector{powers * (g[1].defined() ? of_powers + g[1] : of_powers), of_value};
  };
  record_joint_gradient({result, powers, total, product}, {scores, value}, {powers, total, product, value}, rule);
  return result;
}

/// `first` is the number of the block's first query. `by_named_ops` uses only ops that an export knows.
Tensor attend(Block& block, int64_t first, bool is_causal, double dropped = 0, bool by_named_ops = false) {
  const Tensor &query = block[kQuery], &key = block[kKey], &mask = block[kMask];
  Tensor scores = matmul(query, key.transpose(-1, -2));
  if (is_causal) {
    const auto positions = [](const Tensor& x) { return arange(x.size(-2), x.dtype(), x.device()); };
    const Tensor queries = first == 0 ? positions(query) : positions(query) + first;
    scores = where(le(positions(key), queries.unsqueeze(1)), scores, -HUGE_VAL);
  }
  Tensor& blind = block[kBlind];
  if (mask.defined() && key.size(-2) > 0) {
    scores = mask.dtype() == DType::Bool ? where(mask, scores, -HUGE_VAL) : scores + mask.to(scores.dtype());
    // A query that may see no key gives zeros, where softmax alone would give NaN.
    if (!blind.defined()) blind = eq(amax(scores.detach(), {-1}, true), -HUGE_VAL);
    scores = where(blind, 0, scores);
  }
  const Tensor seen = dropped == 0 && scores.numel() > 0 && !by_named_ops
                          ? weighted_values(scores, block[kValue], block)
                          : matmul(dropout(softmax(scores, -1), dropped), block[kValue]);
  return blind.defined() ? where(blind, 0, seen) : seen;
}

/// A CPU is fastest where the scores stay in its cache, and other devices need much work for each launch.
int64_t scores_in_a_block(const Device& device) { return device.type == "cpu" ? 1 << 20 : 1 << 25; }

Shape batch_of(const Tensor& x) { return Shape(std::span(x.shape().begin(), std::max(x.dim() - 2, 0))); }

/// Halves the batch, and then the queries, until a block is small. Joins the tensors that `work` gives for the halves.
Block in_blocks(const Block& whole, int64_t first, const std::function<Block(Block, int64_t first)>& work) {
  const Tensor& query = whole[kQuery];
  int dim = 0;
  while (dim < query.dim() - 2 && query.size(dim) == 1) ++dim;
  const bool cuts_queries = dim == query.dim() - 2;
  if (batch_of(query).product() * query.size(-2) * whole[kKey].size(-2) <= scores_in_a_block(query.device()) ||
      (cuts_queries && query.size(dim) <= kChainOfQueries)) {
    return work(whole, first);
  }
  const auto is_shared = [&](int part) { return cuts_queries && (part == kKey || part == kValue); };
  const auto half = [&](int64_t start, int64_t end) {
    Block block = whole;
    for (int part = 0; part < kParts; ++part) {
      if (block[part].defined() && !is_shared(part)) block[part] = block[part].slice(dim, start, end);
    }
    return in_blocks(block, cuts_queries ? first + start : first, work);
  };
  const auto middle = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(query.size(dim) - 1)));
  Block joined = half(0, middle);
  const Block rest = half(middle, query.size(dim));
  for (int part = 0; part < kParts; ++part) {
    if (!rest[part].defined()) continue;
    // In place, or the planner would keep all the terms for one long formula.
    joined[part] = is_shared(part) ? add(joined[part], rest[part], grad_enabled() ? Tensor() : joined[part])
                                   : cat({joined[part], rest[part]}, dim);
  }
  return joined;
}

/// A causal block leaves out the keys that none of its queries may see.
Tensor attend_visible(Block& block, int64_t first, bool is_causal) {
  const int64_t end = first + block[kQuery].size(-2);
  for (const Part part : {kKey, kValue, kMask}) {
    if (is_causal && block[part].defined()) block[part] = block[part].slice(part == kMask ? -1 : -2, 0, end);
  }
  return attend(block, first, is_causal);
}

/// The gradients of a block's query, key and value. Its kResult holds that of the result.
Block block_gradients(Block block, int64_t first, bool is_causal, const std::vector<bool>& needed) {
  const bool create_graph = grad_enabled();
  const ScopedValue on_tape(taping, true);
  std::vector<Tensor> inputs;
  for (const Part part : {kQuery, kKey, kValue}) {
    // A handle of its own, where the walk below ends.
    block[part] = create_graph ? in_place_of(block[part], block[part]) : block[part].detach();
    if (needed[part]) inputs.push_back(create_graph ? block[part] : block[part].set_requires_grad());
  }
  const Tensor upstream = block[kResult], result = attend_visible(block, first, is_causal);
  const std::vector<Tensor> found = grad({result}, inputs, {.grad_outputs = {upstream}, .create_graph = create_graph});
  Block gradients;
  for (int part = 0, next = 0; next < std::ssize(found); ++part) {
    if (needed[part]) gradients[part] = found[next++];
  }
  return gradients;
}

Tensor attend_in_blocks(Block whole, bool is_causal) {
  std::optional<NoGradScope> off_tape(std::in_place);
  const Block rows = in_blocks(whole, 0, [is_causal](Block block, int64_t first) {
    block[kResult] = attend_visible(block, first, is_causal);
    std::fill_n(block.begin(), kBlind, Tensor());
    return block;
  });
  off_tape.reset();
  std::copy(rows.begin() + kBlind, rows.begin() + kResult, whole.begin() + kBlind);
  record_gradient(rows[kResult], {whole.begin(), whole.begin() + kBlind}, {whole.begin(), whole.end()},
                  [is_causal](const Tensor& g, const auto& saved, const auto& needed) {
                    Block all;
                    std::ranges::copy(saved, all.begin());
                    all[kResult] = g;
                    const Block found = in_blocks(all, 0, [&](const Block& block, int64_t first) {
                      return block_gradients(block, first, is_causal, needed);
                    });
                    return std::vector(found.begin(), found.begin() + kMask);
                  });
  return rows[kResult];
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

  Block block{query.to(wide) * scale, key.to(wide), value.to(wide), mask};
  const bool by_named_ops = current_capture != nullptr && current_capture->needs_every_call();
  const double dropped = options.number("dropout");
  const int64_t queries = query.size(-2), keys = key.size(-2);
  Shape batch;
  for (const Tensor& input : inputs) {
    if (input.defined()) batch = broadcast_shapes("scaled_dot_product_attention", batch, batch_of(input));
  }
  // Making the scores twice does not pay for a few blocks, or where they are no larger than a few of the inputs.
  const bool is_small = batch.product() * queries * keys <= kFewBlocks * scores_in_a_block(query.device()) ||
                        std::min(queries, keys) <= kChainOfQueries;
  if (is_small || by_named_ops || dropped != 0 || needs_tape({mask})) {
    return attend(block, 0, options.flag("is_causal"), dropped, by_named_ops).to(dtype);
  }
  for (const Part part : {kQuery, kKey, kValue, kMask}) {
    if (!block[part].defined()) continue;
    Shape shape = batch;
    shape.push_back(part == kMask ? queries : block[part].size(-2));
    shape.push_back(part == kMask ? keys : block[part].size(-1));
    block[part] = block[part].expand(shape);
  }
  return attend_in_blocks(block, options.flag("is_causal")).to(dtype);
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
