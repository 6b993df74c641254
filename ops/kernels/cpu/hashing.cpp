// The kernels that mix bits: random numbers, and the digests of fingerprints.

#include <tapeline/parallel.h>

#include <atomic>

#include "framework/cpu/stream.h"
#include "framework/numeric/digest.h"
#include "ops/kernels/cpu/row_loops.h"

namespace tapeline::cpu {
namespace {

void uniform(const StreamCall& call) {
  const auto key = static_cast<uint64_t>(*call.direct<int64_t>(call.inputs[0]));
  constexpr int64_t kRun = 2048;
  parallel_ranges(call.outputs[0].shape().product(), 8 * kRun, [&](int64_t begin, int64_t end) {
    Writer<float> writer(call, 0);
    const Scratch<float> values(kRun);
    for (; begin < end; begin += kRun) {
      const int64_t count = std::min(kRun, end - begin);
      fill_uniform(values.data(), key, begin / 4, divide_up(count, 4));
      writer.write(begin, count, values.data());
    }
  });
}

template <class T>
void digest_as(const StreamCall& call) {
  const auto& indices = call.attributes.as<Layout>();
  const int64_t row = indices.shape.back();
  const auto sum_row = row_loops<T>().digest;
  std::atomic<uint64_t> digest = 0;
  parallel_ranges(call.inputs[0].shape().product(), kStreamGrain, [&](int64_t begin, int64_t end) {
    Reader<T> reader(call, 0);
    const Scratch<T> spare(end - begin);
    const T* values = reader.view(begin, end - begin, spare.data());
    uint64_t sum = 0;
    for (int64_t at = begin, count = 0; at < end; at += count) {
      count = std::min(row - at % row, end - at);
      sum += sum_row(values + (at - begin), indices.offset_of(at), indices.strides.back(), count);
    }
    digest += sum;
  });
  std::array<T, numeric::kDigestPieces> pieces{};
  for (int i = 0; i < numeric::kDigestPieces; ++i) pieces[i] = static_cast<T>((digest >> (16 * i)) & 0xFFFF);
  Writer<T>(call, 0).write(0, pieces.size(), pieces.data());
}

void digest(const StreamCall& call) { (call.wide() ? digest_as<double> : digest_as<float>)(call); }

[[maybe_unused]] const auto& kUniformEntry = kernels<StreamKernel>().add("uniform", uniform);
[[maybe_unused]] const auto& kDigestEntry = kernels<StreamKernel>().add("digest", digest);

}  // namespace
}  // namespace tapeline::cpu
