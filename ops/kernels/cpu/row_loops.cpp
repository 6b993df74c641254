// The loops over rows of pixels [W, C] and over plain runs of values, compiled for each instruction set.
#include "ops/kernels/cpu/row_loops.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "framework/cpu/simd.h"
#include "framework/numeric/digest.h"
#include "framework/numeric/philox.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/kernels/cpu/row_loops.cpp"
#include <hwy/foreach_target.h>

#include "ops/kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeline::cpu::HWY_NAMESPACE {
namespace {

/// Blends whole groups of vectors from value `i` on, and gives where it stopped.
template <int Vectors, bool Continues, class T, class Source>
HWY_INLINE int64_t blend_vectors(T* result, const Source& source, const T* weights, int64_t taps, int64_t i,
                                 int64_t count) {
  for (; i + Vectors * kLanes<T> <= count; i += Vectors * kLanes<T>) {
    Vector<T> sums[Vectors];
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) sums[j] = Continues ? load(result + i + j * kLanes<T>) : splat(T(0));
    for (int64_t tap = 0; tap < taps; ++tap) {
      const T* values = source(tap) + i;
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) sums[j] = fused(splat(weights[tap]), load(values + j * kLanes<T>), sums[j]);
    }
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) store(result + i + j * kLanes<T>, sums[j]);
  }
  return i;
}

/// `source(tap)` is where the tap's values start. With `Continues`, the chains go on from what `result` holds.
template <bool Continues, class T, class Source>
HWY_INLINE void blend(T* result, const Source& source, const T* weights, int64_t taps, int64_t count) {
  int64_t i = blend_vectors<4, Continues>(result, source, weights, taps, 0, count);
  i = blend_vectors<2, Continues>(result, source, weights, taps, i, count);
  i = blend_vectors<1, Continues>(result, source, weights, taps, i, count);
  for (; i < count; ++i) {
    T sum = Continues ? result[i] : 0;
    for (int64_t tap = 0; tap < taps; ++tap) sum = numeric::fused(weights[tap], source(tap)[i], sum);
    result[i] = sum;
  }
}

template <class T>
void blend_rows(T* result, const T* const* rows, const T* weights, int64_t row_count, int64_t count) {
  // No more rows at a time than the hardware's prefetcher follows.
  constexpr int64_t kRows = 4;
  const auto source = [&rows](int64_t tap) { return rows[tap]; };
  blend<false>(result, source, weights, std::min(kRows, row_count), count);
  while ((row_count -= kRows) > 0) {
    rows += kRows;
    weights += kRows;
    blend<true>(result, source, weights, std::min(kRows, row_count), count);
  }
}

template <class T>
void blend_pixels(T* result, const T* row, const int32_t* starts, const int32_t* sources, const T* weights,
                  int64_t pixels, int64_t channels) {
  for (int64_t pixel = 0; pixel < pixels; ++pixel, result += channels) {
    const int32_t first = starts[pixel];
    blend<false>(
        result, [=](int64_t tap) { return row + sources[first + tap] * channels; }, weights + first,
        starts[pixel + 1] - first, channels);
  }
}

template <class T>
void keep_larger(T* best, T* chosen, const T* candidates, T tap, PixelRun run) {
  for (; run.pixels > 0;
       --run.pixels, best += run.channels, chosen += run.channels, candidates += run.step * run.channels) {
    int64_t i = 0;
    for (; i + kLanes<T> <= run.channels; i += kLanes<T>) {
      const Vector<T> candidate = load(candidates + i);
      const auto wins = hn::Or(hn::Gt(candidate, load(best + i)), hn::IsNaN(candidate));
      store(best + i, hn::IfThenElse(wins, candidate, load(best + i)));
      store(chosen + i, hn::IfThenElse(wins, splat(tap), load(chosen + i)));
    }
    for (; i < run.channels; ++i) {
      if (candidates[i] > best[i] || numeric::is_nan(candidates[i])) {
        best[i] = candidates[i];
        chosen[i] = tap;
      }
    }
  }
}

template <class T>
void add_chosen(T* totals, const T* gradients, const T* chosen, T tap, PixelRun run) {
  for (; run.pixels > 0;
       --run.pixels, totals += run.step * run.channels, gradients += run.channels, chosen += run.channels) {
    int64_t i = 0;
    for (; i + kLanes<T> <= run.channels; i += kLanes<T>) {
      store(totals + i,
            load(totals + i) + hn::IfThenElseZero(hn::Eq(load(chosen + i), splat(tap)), load(gradients + i)));
    }
    for (; i < run.channels; ++i) totals[i] += chosen[i] == tap ? gradients[i] : T(0);
  }
}

#if HWY_TARGET != HWY_SCALAR
/// numeric::digest_share for whole vectors, from value `i` on. Compilers miss that the salt's product only needs an
/// addition, and that the last one has factors of 32 bits.
HWY_INLINE uint64_t digest_vectors(const float* values, uint32_t first, uint32_t step, int64_t& i, int64_t count) {
  constexpr int64_t kAhead = 512;
  const Tag<uint32_t> words;
  const Tag<uint64_t> pairs;
  const auto odd = [&](auto v) HWY_ATTR { return hn::BitCast(words, hn::ShiftRight<32>(hn::BitCast(pairs, v))); };
  auto product = (hn::Iota(words, 0) * splat(step) + splat(first + 1)) * splat(numeric::kDigestSaltFactor);
  const auto advance = splat(static_cast<uint32_t>(kLanes<float>) * step * numeric::kDigestSaltFactor);
  auto sums = hn::Zero(pairs);
  for (; i + kLanes<float> <= count; i += kLanes<float>, product += advance) {
    __builtin_prefetch(values + i + kAhead);
    const Vector<float> value = load(values + i);
    const auto bits = hn::IfThenElse(hn::RebindMask(words, hn::IsNaN(value)),
                                     splat<uint32_t>(numeric::Format<float>::kNan), hn::BitCast(words, value));
    const auto salt = product ^ hn::ShiftRight<15>(product);
    const auto mixing = (bits ^ salt) * splat(numeric::kDigestMixFactor);
    const auto mixed = mixing ^ hn::ShiftRight<16>(mixing), factor = salt | splat(0x80000001U);
    sums += hn::MulEven(mixed, factor) + hn::MulEven(odd(mixed), odd(factor));
  }
  // The sum wraps around, and for AVX-512 GCC's header would make SumOfLanes a signed one.
  std::array<uint64_t, kLanes<uint64_t>> lanes{};
  store(lanes.data(), sums);
  return std::reduce(lanes.begin(), lanes.end());
}
#endif

template <class T>
uint64_t digest(const T* values, int64_t first_index, int64_t index_step, int64_t count) {
  uint64_t sum = 0;
  const auto first = static_cast<uint32_t>(first_index), step = static_cast<uint32_t>(index_step);
  int64_t i = 0;
#if HWY_TARGET != HWY_SCALAR
  if constexpr (std::is_same_v<T, float>) sum = digest_vectors(values, first, step, i, count);
#endif
  for (; i < count; ++i) sum += numeric::digest_share(values[i], first + static_cast<uint32_t>(i) * step);
  return sum;
}

void uniform_blocks(float* values, uint64_t key, int64_t first_block, int64_t blocks) {
#pragma omp simd
  for (int64_t i = 0; i < blocks; ++i) numeric::philox_floats(key, first_block + i, values + 4 * i);
}

template <class T>
constexpr RowLoops<T> kRowLoops{blend_rows<T>, blend_pixels<T>, keep_larger<T>, add_chosen<T>, digest<T>};

const RowLoops<float>* float_row_loops() { return &kRowLoops<float>; }

}  // namespace
}  // namespace tapeline::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tapeline::cpu {

HWY_EXPORT(float_row_loops);
HWY_EXPORT(uniform_blocks);

template <>
const RowLoops<float>& row_loops() {
  return *HWY_DYNAMIC_DISPATCH(float_row_loops)();
}

template <>
const RowLoops<double>& row_loops() {
  return HWY_STATIC_DISPATCH(kRowLoops)<double>;
}

void fill_uniform(float* values, uint64_t key, int64_t first_block, int64_t blocks) {
  HWY_DYNAMIC_DISPATCH(uniform_blocks)(values, key, first_block, blocks);
}

}  // namespace tapeline::cpu
#endif
