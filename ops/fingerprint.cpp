// A hash of tensors' values and shapes, computed on their device.

#include <xxhash.h>

#include "framework/numeric/digest.h"
#include "ops/define.h"

namespace tapeline {
namespace {

extern const Op& kDigest;

Tensor digest_of(Inputs inputs, const Options& /*options*/) {
  const Tensor x = is_wide(inputs[0].dtype()) ? inputs[0].detach().to(DType::Float64) : inputs[0].detach();
  const Shape order = layout_of(x).memory_order();
  const Layout indices = Layout::dense(x.shape(), x.dtype()).permuted(order).collapsed();
  return launch(kDigest, {x.permute(order)}, {{{numeric::kDigestPieces}}}, Attributes(indices))[0];
}

const Op& kDigest = define_op({.name = "digest"}, digest_of);

}  // namespace

Fingerprint::Fingerprint(const std::vector<Tensor>& tensors) {
  const OpScope scope("fingerprint");
  std::vector<Tensor> digests;
  for (const Tensor& tensor : tensors) {
    digests.push_back(kDigest({tensor}));
    shapes_ += to_string(tensor.shape());
  }
  digests_ = digests.empty() ? zeros({0}) : cat(digests);
}

std::string Fingerprint::read() const {
  const std::vector<float> pieces = digests_.to_vector();
  const uint64_t seed = XXH3_64bits(shapes_.data(), shapes_.size());
  return fmt::format("{:016x}", XXH3_64bits_withSeed(pieces.data(), pieces.size() * sizeof(float), seed));
}

}  // namespace tapeline
