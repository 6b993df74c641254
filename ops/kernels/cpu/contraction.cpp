#include "ops/kernels/cpu/contraction.h"

#include <tapeline/layout.h>

#include "framework/cpu/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/kernels/cpu/contraction.cpp"
#include <hwy/foreach_target.h>

#include "ops/kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeline::cpu::HWY_NAMESPACE {
namespace {

/// For each number of vectors across, how many rows fit in the registers, with their sums and their pointers.
#if HWY_TARGET == HWY_AVX3
constexpr std::array kMaxRows{8, 8, 8, 6};
#elif HWY_TARGET == HWY_NEON
constexpr std::array kMaxRows{8, 8, 6, 5};
#elif HWY_TARGET == HWY_AVX2
constexpr std::array kMaxRows{8, 6};
#else
constexpr std::array kMaxRows{4, 4};
#endif
constexpr int kMinRows = 4;

/// The prefetcher is served after so many vector products, and a long sum is interrupted for that.
constexpr int64_t kBurstProducts = 480, kBurstTerms = 48;

/// Rows and columns of C, which blocks of `height` rows cover.
struct Area {
  int64_t row, end_row, height;
  uint64_t column, end_column;
};

/// A block with fewer rows than `Rows` computes its last one several times.
template <class T, bool Depthwise, int Rows, int Vectors>
void contract_blocks(const Contraction<T>& product, const Area area) {
  const int64_t b_stride = product.b_stride, panel_stride = product.panel_stride;
  const int64_t* const end = product.depths.data() + product.depths.size();
  // The thinner the product, the more of the next one's operands has to come while it runs.
  const auto share = [](size_t size) { return kBurstProducts * kLanes<T> / 16 / (size + 1); };
  const int64_t lines = std::clamp<int64_t>(
      share(product.rows.size()) + share(product.depths.size()) + share(product.columns) + 4, 12, 40);
  int64_t products = 0;
  for (int64_t row = area.row; row < area.end_row; row += area.height) {
    const auto index = [&](int i) { return row + (Rows == kMinRows ? std::min<int64_t>(i, area.height - 1) : i); };
    for (uint64_t column = area.column; column < area.end_column; column += Vectors * kLanes<T>) {
      const auto place = [&, c = product.c + column, rows = product.c_rows, stride = product.c_stride](int i) {
        return c + (rows != nullptr ? rows[index(i)] : index(i)) * stride;
      };
      const T* a[Rows];
      Vector<T> sums[Rows][Vectors];
#pragma GCC unroll 8
      for (int i = 0; i < Rows; ++i) {
        const T* start = product.a + product.rows[index(i)] + (Depthwise ? column : 0);
        // Or the compiler would add each row's offset again for each term.
        asm("" : "+r"(start));
        a[i] = start;
#pragma GCC unroll 4
        for (int j = 0; j < Vectors; ++j)
          sums[i][j] = product.accumulate ? load(place(i) + j * kLanes<T>) : splat(T(0));
      }

      const T* b = product.b + column / kPanel * panel_stride + column % kPanel;
      for (const int64_t* depth = product.depths.data(); depth != end;) {
        const int64_t terms = end - depth < 2 * kBurstTerms ? end - depth : kBurstTerms;
        products += terms * Rows * Vectors;
        if (products >= kBurstProducts) {
          product.prefetcher->fetch(lines);
          products = 0;
        }
        for (const int64_t* const stop = depth + terms; depth != stop; ++depth, b += b_stride) {
          Vector<T> across[Vectors];
#pragma GCC unroll 4
          for (int j = 0; j < Vectors; ++j)
            across[j] = load(b + j * kLanes<T> / kPanel * panel_stride + j * kLanes<T> % kPanel);
#pragma GCC unroll 8
          for (int i = 0; i < Rows; ++i) {
            const T* factor = a[i] + *depth;
#pragma GCC unroll 4
            for (int j = 0; j < Vectors; ++j)
              sums[i][j] = fused(Depthwise ? load(factor + j * kLanes<T>) : splat(*factor), across[j], sums[i][j]);
          }
        }
      }

#pragma GCC unroll 8
      for (int i = 0; i < Rows; ++i) {
        T* c = place(i);
#pragma GCC unroll 4
        for (int j = 0; j < Vectors; ++j) store(c + j * kLanes<T>, sums[i][j] + splat(T(0)));
      }
    }
  }
}

template <class T, int Vectors, int Rows = kMaxRows[Vectors - 1]>
void contract_area(const Contraction<T>& product, const Area& area) {
  if constexpr (Rows > kMinRows) {
    if (area.height < Rows) return contract_area<T, Vectors, Rows - 1>(product, area);
  }
  (product.depthwise ? contract_blocks<T, true, Rows, Vectors> : contract_blocks<T, false, Rows, Vectors>)(product,
                                                                                                           area);
}

/// Columns that fill whole blocks, or fewer vectors than one block has. The rows are split evenly.
template <class T, int Vectors = kMaxRows.size()>
void contract_columns(const Contraction<T>& product, uint64_t begin, uint64_t end) {
  if constexpr (Vectors > 1) {
    if (end - begin <= (Vectors - 1) * kLanes<T>) return contract_columns<T, Vectors - 1>(product, begin, end);
  }
  const int64_t rows = std::ssize(product.rows), blocks = divide_up(rows, kMaxRows[Vectors - 1]);
  const int64_t height = rows / blocks, in_taller_blocks = rows % blocks * (height + 1);
  if (in_taller_blocks > 0) contract_area<T, Vectors>(product, {0, in_taller_blocks, height + 1, begin, end});
  contract_area<T, Vectors>(product, {in_taller_blocks, rows, height, begin, end});
}

/// The columns from `first` on, which end within a vector. Masked stores are slow on AMD's processors, so they are
/// copied.
template <class T>
void contract_edge(const Contraction<T>& product, int64_t first) {
  constexpr int64_t kRows = 96, kWidth = kMaxRows.size() * kLanes<T>;
  HWY_ALIGN T sums[kRows * kWidth];
  Contraction<T> edge = product;
  edge.a += product.depthwise ? first : 0;
  edge.b += first / kPanel * product.panel_stride + first % kPanel;
  edge.c = sums;
  edge.c_stride = kWidth;
  edge.c_rows = nullptr;
  for (int64_t row = 0, width = product.columns - first; row < std::ssize(product.rows); row += kRows) {
    edge.rows = product.rows.subspan(row, std::min(kRows, std::ssize(product.rows) - row));
    const auto for_each_sum = [&](const auto& copy) {
      T* c[kRows];
      for (size_t i = 0; i < edge.rows.size(); ++i)
        c[i] = product.c + (product.c_rows != nullptr ? product.c_rows[row + i] : row + i) * product.c_stride + first;
      for (int64_t j = 0; j < width; ++j) {
#pragma GCC unroll 4
        for (size_t i = 0; i < edge.rows.size(); ++i) copy(sums[i * kWidth + j], c[i][j]);
      }
    };
    if (product.accumulate) {
      std::fill_n(sums, edge.rows.size() * kWidth, T(0));
      for_each_sum([](T& sum, T c) { sum = c; });
    }
    contract_columns(edge, 0, width);
    for_each_sum([](T sum, T& c) { c = sum; });
  }
}

template <class T>
void contract_any(const Contraction<T>& product) {
  constexpr int64_t kWidth = kMaxRows.size() * kLanes<T>;
  // All rows pass over as much of B as stays in the L2 cache.
  const int64_t band = round_up(32768 / (std::ssize(product.depths) + 1) + 1, kWidth);
  const int64_t whole = product.columns / kWidth * kWidth;
  for (int64_t column = 0; column < whole; column += band)
    contract_columns(product, column, std::min(column + band, whole));
  if (product.columns % kLanes<T> != 0) return contract_edge(product, whole);
  if (whole < product.columns) contract_columns(product, whole, product.columns);
}

void contract_floats(const Contraction<float>& product) { contract_any(product); }

}  // namespace
}  // namespace tapeline::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tapeline::cpu {

HWY_EXPORT(contract_floats);

void contract(const Contraction<float>& product) { HWY_DYNAMIC_DISPATCH(contract_floats)(product); }
void contract(const Contraction<double>& product) { HWY_STATIC_DISPATCH(contract_any)(product); }

}  // namespace tapeline::cpu
#endif
