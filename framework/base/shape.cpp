#include <tapeline/check.h>
#include <tapeline/shape.h>

namespace tapeline {

Shape::Shape(std::span<const int64_t> values) {
  for (const int64_t value : values) push_back(value);
}

Shape Shape::filled(int rank, int64_t value) {
  Shape shape;
  while (shape.size() < rank) shape.push_back(value);
  return shape;
}

void Shape::insert(int index, int64_t value) {
  TAPELINE_CHECK(rank_ < kMaxRank, "a tensor has at most {} dimensions", kMaxRank);
  for (int i = rank_++; i > index; --i) values_[i] = values_[i - 1];
  values_[index] = value;
}

void Shape::erase(int index) {
  for (int i = index + 1; i < rank_; ++i) values_[i - 1] = values_[i];
  --rank_;
}

int64_t Shape::product() const {
  int64_t result = 1;
  for (const int64_t value : *this) {
    TAPELINE_CHECK(!__builtin_mul_overflow(result, value, &result), "the shape {} is too large", to_string(*this));
  }
  return result;
}

std::string to_string(const Shape& shape) {
  std::string text;
  for (const int64_t value : shape) text += (text.empty() ? "" : ", ") + std::to_string(value);
  return "[" + text + "]";
}

}  // namespace tapeline
