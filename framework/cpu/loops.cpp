#include "framework/cpu/loops.h"

#include <tapeline/graph.h>

#include <tuple>
#include <utility>

#include "framework/cpu/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "framework/cpu/loops.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace tapeline::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
constexpr int64_t kLanes = hn::MaxLanes(Floats());
/// Rows shorter than this are copied column by column.
constexpr int64_t kNarrow = std::max<int64_t>(kLanes, 4);
/// Only the hardware's conversions are known to round as numeric/half.h does.
constexpr bool kHasFloat16 = HWY_TARGET != HWY_SCALAR;

template <DType D>
using Stored =
    std::tuple_element_t<static_cast<size_t>(D),
                         std::tuple<uint8_t, uint8_t, int16_t, int32_t, int64_t, uint16_t, uint16_t, float, double>>;

template <DType D, class T>
HWY_INLINE T decode(Stored<D> value) {
  if constexpr (D == DType::Float16) return numeric::from_float16(value);
  if constexpr (D == DType::BFloat16) return numeric::from_bfloat16(value);
  return static_cast<T>(value);
}

template <DType D, class T>
HWY_INLINE Stored<D> encode(T value) {
  if constexpr (D == DType::Float16) return numeric::to_float16(static_cast<float>(value));
  if constexpr (D == DType::BFloat16) return numeric::to_bfloat16(static_cast<float>(value));
  return static_cast<Stored<D>>(value);
}

/// Converts a vector of contiguous values.
template <DType D>
HWY_INLINE void load_vector(float* values, const Stored<D>* memory) {
  if constexpr (D == DType::Float16 && kHasFloat16) {
    const hn::Rebind<hwy::float16_t, Floats> halves;
    hn::StoreU(hn::PromoteTo(Floats(), hn::LoadU(halves, reinterpret_cast<const hwy::float16_t*>(memory))), Floats(),
               values);
  } else if constexpr (D == DType::BFloat16) {
    const auto words = hn::PromoteTo(hn::RebindToUnsigned<Floats>(), hn::LoadU(hn::Rebind<uint16_t, Floats>(), memory));
    hn::StoreU(hn::BitCast(Floats(), hn::ShiftLeft<16>(words)), Floats(), values);
  } else if constexpr (D == DType::Float32) {
    hn::StoreU(hn::LoadU(Floats(), memory), Floats(), values);
  } else {
#pragma omp simd
    for (int64_t i = 0; i < kLanes; ++i) values[i] = decode<D, float>(memory[i]);
  }
}

template <DType D>
HWY_INLINE void store_vector(Stored<D>* memory, const float* values) {
  if constexpr (D == DType::Float16 && kHasFloat16) {
    const hn::Rebind<hwy::float16_t, Floats> halves;
    hn::StoreU(hn::DemoteTo(halves, hn::LoadU(Floats(), values)), halves, reinterpret_cast<hwy::float16_t*>(memory));
  } else if constexpr (D == DType::Float32) {
    hn::StoreU(hn::LoadU(Floats(), values), Floats(), memory);
  } else if constexpr (D == DType::BFloat16) {
    HWY_ALIGN float rounded[kLanes];
#pragma omp simd
    for (int64_t i = 0; i < kLanes; ++i) rounded[i] = numeric::round_to_bfloat16(values[i]);
    const auto words = hn::ShiftRight<16>(hn::BitCast(hn::RebindToUnsigned<Floats>(), hn::Load(Floats(), rounded)));
    const hn::Rebind<uint16_t, Floats> halves;
    hn::StoreU(hn::DemoteTo(halves, hn::BitCast(hn::RebindToSigned<Floats>(), words)), halves, memory);
  } else if constexpr (D == DType::Int16) {
    const hn::Rebind<int16_t, Floats> halves;
    hn::StoreU(hn::DemoteTo(halves, hn::ConvertTo(hn::RebindToSigned<Floats>(), hn::LoadU(Floats(), values))), halves,
               memory);
  } else {
#pragma omp simd
    for (int64_t i = 0; i < kLanes; ++i) memory[i] = encode<D>(values[i]);
  }
}

template <DType D, class T>
void load(T* values, const void* memory, const Patch& patch) {
  const auto [rows, columns, row_stride, column_stride] = patch;
  const auto* source = static_cast<const Stored<D>*>(memory);
  if (columns < kNarrow && rows > columns) {
    for (int64_t i = 0; i < columns; ++i) {
      for (int64_t row = 0; row < rows; ++row)
        values[row * columns + i] = decode<D, T>(source[row * row_stride + i * column_stride]);
    }
    return;
  }
  for (int64_t row = 0; row < rows; ++row, source += row_stride, values += columns) {
    int64_t i = 0;
    if constexpr (std::is_same_v<T, float>) {
      if (column_stride == 1) {
        for (; i + kLanes <= columns; i += kLanes) load_vector<D>(values + i, source + i);
      } else if (column_stride == 0) {
        const auto value = hn::Set(Floats(), decode<D, T>(*source));
        for (; i + kLanes <= columns; i += kLanes) hn::StoreU(value, Floats(), values + i);
      }
    }
    for (; i < columns; ++i) values[i] = decode<D, T>(source[i * column_stride]);
  }
}

template <DType D, class T>
void store(void* memory, const T* values, const Patch& patch) {
  const auto [rows, columns, row_stride, column_stride] = patch;
  auto* target = static_cast<Stored<D>*>(memory);
  if (columns < kNarrow && rows > columns) {
    for (int64_t i = 0; i < columns; ++i) {
      for (int64_t row = 0; row < rows; ++row)
        target[row * row_stride + i * column_stride] = encode<D>(values[row * columns + i]);
    }
    return;
  }
  for (int64_t row = 0; row < rows; ++row, target += row_stride, values += columns) {
    int64_t i = 0;
    if constexpr (std::is_same_v<T, float>) {
      for (; column_stride == 1 && i + kLanes <= columns; i += kLanes) store_vector<D>(target + i, values + i);
    }
    for (; i < columns; ++i) target[i * column_stride] = encode<D>(values[i]);
  }
}

template <Primitive P, class T>
HWY_INLINE void compute_element(T* result, const T* a, const T* b, const T* c, int64_t i) {
  result[i] = numeric::apply<P>(a[i], arity(P) > 1 ? b[i] : T(), arity(P) > 2 ? c[i] : T());
}

template <Primitive P, class T>
void compute(T* result, const T* a, const T* b, const T* c, int64_t count) {
  int64_t done = 0;
  if constexpr (P == Primitive::RoundFloat16 && std::is_same_v<T, float> && kHasFloat16) {
    for (; done + kLanes <= count; done += kLanes) {
      const auto halves = hn::DemoteTo(hn::Rebind<hwy::float16_t, Floats>(), hn::LoadU(Floats(), a + done));
      hn::StoreU(hn::PromoteTo(Floats(), halves), Floats(), result + done);
    }
  }
  // Unrolled, since the loop's own overhead costs about as much as a cheap primitive.
  if constexpr (arity(P) > 1 && P != Primitive::Pow) {
    for (constexpr int64_t kRun = 4 * kLanes; done + kRun <= count; done += kRun) {
#pragma omp simd
      for (int64_t i = 0; i < kRun; ++i) compute_element<P>(result + done, a + done, b + done, c + done, i);
    }
  }
#pragma omp simd
  for (int64_t i = done; i < count; ++i) compute_element<P>(result, a, b, c, i);
}

template <Primitive P, int64_t Count, class T>
HWY_INLINE void fold_into(T* totals, const T* values) {
#pragma omp simd
  for (int64_t i = 0; i < Count; ++i) totals[i] = numeric::apply<P>(totals[i], values[i]);
}

template <Primitive P, class T>
void fold_rows(T* totals, const T* values, int64_t rows, int64_t length) {
  constexpr int64_t kRound = ReductionShape::kLanes;
  static_assert(kRound == 16);
  // These change no bit of a total, so they can stand in for missing terms.
  const T neutral = P == Primitive::Add ? -T(0) : numeric::infinity<T>() * (P == Primitive::Minimum ? 1 : -1);
  for (int64_t row = 0; row < rows; ++row, values += length) {
    HWY_ALIGN T lanes[kRound];
    std::fill_n(lanes, kRound, neutral);
    int64_t done = 0;
    for (; done + kRound <= length; done += kRound) fold_into<P, kRound>(lanes, values + done);
    for (int64_t i = 0; done + i < length; ++i) lanes[i] = numeric::apply<P>(lanes[i], values[done + i]);
    fold_into<P, 8>(lanes, lanes + 8);
    fold_into<P, 4>(lanes, lanes + 4);
    totals[row] = numeric::apply<P>(numeric::apply<P>(lanes[0], lanes[2]), numeric::apply<P>(lanes[1], lanes[3]));
  }
}

template <Primitive P, class T>
void fold_tree(T* values, int64_t rows, int64_t columns, int64_t row_stride) {
  for (int64_t distance = 1; distance < rows; distance *= 2) {
    for (int64_t row = 0; row + distance < rows; row += 2 * distance) {
      T* totals = values + row * row_stride;
      const T* later = totals + distance * row_stride;
      int64_t i = 0;
      for (; i + kLanes <= columns; i += kLanes) fold_into<P, kLanes>(totals + i, later + i);
      for (; i < columns; ++i) totals[i] = numeric::apply<P>(totals[i], later[i]);
    }
  }
}

template <Primitive P, class T>
constexpr typename Loops<T>::Fold kFold{compute<P, T>, fold_rows<P, T>, fold_tree<P, T>};

template <class T, size_t... P, size_t... D>
constexpr Loops<T> make_loops(std::index_sequence<P...> /*primitives*/, std::index_sequence<D...> /*dtypes*/) {
  return {{&compute<static_cast<Primitive>(P), T>...},
          {&load<static_cast<DType>(D), T>...},
          {&store<static_cast<DType>(D), T>...},
          kFold<Primitive::Add, T>,
          kFold<Primitive::Minimum, T>,
          kFold<Primitive::Maximum, T>,
          HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3 ? kLanes : 0};
}

template <class T>
constexpr Loops<T> kLoops = make_loops<T>(std::make_index_sequence<kComputingPrimitives>(),
                                          std::make_index_sequence<9>());

const Loops<float>* float_loops() { return &kLoops<float>; }

}  // namespace
}  // namespace tapeline::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tapeline::cpu {

HWY_EXPORT(float_loops);

template <>
const Loops<float>& loops() {
  return *HWY_DYNAMIC_DISPATCH(float_loops)();
}

// float64 is for gradient checks and counters, so one version will do.
template <>
const Loops<double>& loops() {
  return HWY_STATIC_DISPATCH(kLoops)<double>;
}

}  // namespace tapeline::cpu
#endif
