// Included once for each instruction set, after Highway.
#if defined(TAPELINE_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TAPELINE_VECTORS_INL_H
#undef TAPELINE_VECTORS_INL_H
#else
#define TAPELINE_VECTORS_INL_H
#endif

#include <hwy/highway.h>

#include "framework/numeric/portable.h"

HWY_BEFORE_NAMESPACE();
namespace tapeline::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <class T>
using Tag = hn::ScalableTag<T>;
template <class T>
using Vector = hn::Vec<Tag<T>>;
template <class T>
inline constexpr int64_t kLanes = hn::MaxLanes(Tag<T>());

template <class T>
HWY_INLINE Vector<T> load(const T* memory) {
  return hn::LoadU(Tag<T>(), memory);
}

template <class T>
HWY_INLINE void store(T* memory, Vector<T> values) {
  hn::StoreU(values, Tag<T>(), memory);
}

template <class T>
HWY_INLINE Vector<T> splat(T value) {
  return hn::Set(Tag<T>(), value);
}

/// Keeps the compiler from working out each row's address ahead of the loops, for which it has no registers.
template <class T>
HWY_INLINE T opaque(T value) {
  asm("" : "+r"(value));
  return value;
}

#if HWY_TARGET == HWY_SCALAR
// Highway's MulAdd rounds twice here. A float product is exact in double, and rounding its sum again is harmless
// unless that sum lies on a tie between two floats, or is subnormal.
HWY_INLINE Vector<float> fused(Vector<float> a, Vector<float> b, Vector<float> c) {
  const double sum = static_cast<double>(a.raw) * b.raw + c.raw;
  const bool is_safe =
      (numeric::to_bits(sum) & 0x1FFFFFFF) != 0x10000000 && (numeric::magnitude(sum) >= 0x1p-126 || sum == 0);
  return splat(is_safe ? static_cast<float>(sum) : numeric::fused(a.raw, b.raw, c.raw));
}

HWY_INLINE Vector<double> fused(Vector<double> a, Vector<double> b, Vector<double> c) {
  return splat(numeric::fused(a.raw, b.raw, c.raw));
}
#else
template <class V>
HWY_INLINE V fused(V a, V b, V c) {
  return hn::MulAdd(a, b, c);
}
#endif

}  // namespace tapeline::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
