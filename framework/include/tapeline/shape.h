#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <vector>

#pragma GCC visibility push(default)

namespace tapeline {

/// A short list of integers that never allocates: sizes, strides or axes.
class Shape {
 public:
  static constexpr int kMaxRank = 8;
  using value_type = int64_t;
  using const_iterator = const int64_t*;

  Shape() = default;
  Shape(std::initializer_list<int64_t> values) : Shape(std::span(values.begin(), values.size())) {}
  Shape(const std::vector<int64_t>& values) : Shape(std::span(values)) {}
  explicit Shape(std::span<const int64_t> values);
  static Shape filled(int rank, int64_t value);

  int size() const { return rank_; }
  bool empty() const { return rank_ == 0; }
  int64_t& operator[](int64_t index) { return values_[index]; }
  int64_t operator[](int64_t index) const { return values_[index]; }
  int64_t& back() { return values_[rank_ - 1]; }
  int64_t back() const { return values_[rank_ - 1]; }
  int64_t* begin() { return values_.data(); }
  int64_t* end() { return values_.data() + rank_; }
  const int64_t* begin() const { return values_.data(); }
  const int64_t* end() const { return values_.data() + rank_; }

  void push_back(int64_t value) { insert(rank_, value); }
  void insert(int index, int64_t value);
  void erase(int index);
  /// The entries from `first` on.
  Shape from(int first) const { return Shape(std::span(begin() + first, end())); }
  int64_t product() const;

  bool operator==(const Shape& other) const { return std::equal(begin(), end(), other.begin(), other.end()); }

 private:
  std::array<int64_t, kMaxRank> values_{};
  int rank_ = 0;
};

/// As "[2, 3]".
std::string to_string(const Shape& shape);

constexpr int64_t divide_up(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return divide_up(value, multiple) * multiple; }

struct Division {
  int64_t quotient, remainder;
};

/// For inner loops. Indices are mostly small, and many processors divide several times as fast in 32 bits.
constexpr Division long_divide(int64_t value, int64_t divisor) {
  if ((value | divisor) >> 32 != 0) return {value / divisor, value % divisor};
  return {uint32_t(value) / uint32_t(divisor), uint32_t(value) % uint32_t(divisor)};
}

}  // namespace tapeline

#pragma GCC visibility pop
