// The public functions of one number at a time: random draws and elementary functions.

#include <tapeline/check.h>
#include <tapeline/math.h>
#include <tapeline/random.h>
#include <xxhash.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "framework/numeric/elementary.h"
#include "framework/numeric/half.h"
#include "framework/numeric/philox.h"

namespace tapeline {

RandomStream::RandomStream(uint64_t seed, std::string_view purpose, uint64_t position)
    : key_(XXH64(purpose.data(), purpose.size(), seed)), position_(position) {}

uint32_t RandomStream::bits32() {
  if (drawn_ % 4 == 0) std::ranges::copy(numeric::philox(key_, drawn_ / 4, position_).word, block_.begin());
  return block_[drawn_++ % 4];
}

uint64_t RandomStream::bits64() {
  const uint64_t high = bits32();
  return high << 32 | bits32();
}

double RandomStream::uniform() { return static_cast<double>(bits64() >> 11) * 0x1p-53; }

double RandomStream::uniform(double low, double high) { return low + (high - low) * uniform(); }

double RandomStream::normal() {
  const double radius = std::sqrt(-2 * math::log(1 - uniform()));
  return radius * math::cos(2 * math::kPi * uniform());
}

int64_t RandomStream::below(int64_t count) {
  TAPELINE_CHECK(count > 0, "RandomStream::below: the count must be positive, not {}", count);
  return static_cast<int64_t>(bits64() % static_cast<uint64_t>(count));
}

RandomStream& current_random_stream() {
  thread_local RandomStream stream(0, "default");
  return stream;
}

void manual_seed(uint64_t seed) { current_random_stream() = RandomStream(seed, "default"); }

RandomScope::RandomScope(RandomStream stream) : outer_(std::exchange(current_random_stream(), stream)) {}

RandomScope::~RandomScope() { current_random_stream() = outer_; }

namespace math {

double exp(double x) { return numeric::exp(x); }
double log(double x) { return numeric::log(x); }
double tanh(double x) { return numeric::tanh(x); }
double erf(double x) { return numeric::erf(x); }
double pow(double base, double exponent) { return numeric::pow(base, exponent); }
double sin(double x) { return numeric::sin(x); }
double cos(double x) { return numeric::cos(x); }
float from_float16(uint16_t bits) { return numeric::from_float16(bits); }

}  // namespace math

}  // namespace tapeline
