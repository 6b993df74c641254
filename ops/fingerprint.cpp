#include <tapeline/ops.h>
#include <xxhash.h>

#include <atomic>

#include "framework/cpu/stream.h"
#include "framework/numeric/digest.h"
#include "framework/tensor/op_scope.h"
#include "framework/tensor/record.h"
#include "ops/cpu/row_loops.h"

namespace tapeline {
namespace {

const Op& kDigest = register_op({
    .name = "digest",
    .deterministic = true,
    .shape_rule = [](const auto&, const Options&) { return std::vector<TensorSpec>{{{numeric::kDigestPieces}}}; },
});

template <class T>
void digest_on_cpu(const cpu::StreamCall& call) {
  std::atomic<uint64_t> digest = 0;
  cpu::parallel_ranges(call.inputs[0].shape().product(), cpu::kStreamGrain, [&](int64_t begin, int64_t end) {
    cpu::Reader<T> reader(call, 0);
    const cpu::Scratch<T> spare(end - begin);
    digest += cpu::row_loops<T>().digest(reader.view(begin, end - begin, spare.data()), begin, end - begin);
  });
  std::array<T, numeric::kDigestPieces> pieces{};
  for (int i = 0; i < numeric::kDigestPieces; ++i) pieces[i] = static_cast<T>((digest >> (16 * i)) & 0xFFFF);
  cpu::Writer<T>(call, 0).write(0, pieces.size(), pieces.data());
}

[[maybe_unused]] const auto& kDigestOnCpu =
    cpu::stream_kernels().add("digest", {digest_on_cpu<float>, digest_on_cpu<double>});

}  // namespace

Fingerprint::Fingerprint(const std::vector<Tensor>& tensors) {
  const OpScope scope("fingerprint");
  std::vector<Tensor> digests;
  for (const Tensor& tensor : tensors) {
    const Tensor in_memory_order = tensor.detach().permute(layout_of(tensor).memory_order());
    digests.push_back(kDigest({is_wide(tensor.dtype()) ? in_memory_order.to(DType::Float64) : in_memory_order}));
  }
  digests_ = digests.empty() ? zeros({0}) : cat(digests);
}

std::string Fingerprint::read() const {
  const std::vector<float> pieces = digests_.to_vector();
  return fmt::format("{:016x}", XXH3_64bits(pieces.data(), pieces.size() * sizeof(float)));
}

}  // namespace tapeline
