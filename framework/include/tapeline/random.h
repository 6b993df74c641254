#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#pragma GCC visibility push(default)

namespace tapeline {

/// Counter-based random numbers (Philox 4x32-10). The three arguments fix the whole stream, on every machine.
class RandomStream {
 public:
  RandomStream(uint64_t seed, std::string_view purpose, uint64_t position = 0);

  uint32_t bits32();
  uint64_t bits64();
  /// In [0, 1).
  double uniform();
  double uniform(double low, double high);
  double normal();
  /// In [0, count).
  int64_t below(int64_t count);

 private:
  uint64_t key_;
  uint64_t position_;
  uint64_t drawn_ = 0;
  std::array<uint32_t, 4> block_{};
};

/// The stream that initialisers and dropout draw from on this thread.
RandomStream& current_random_stream();
void manual_seed(uint64_t seed);

/// Replaces this thread's stream until the end of the scope.
class RandomScope {
 public:
  explicit RandomScope(RandomStream stream);
  ~RandomScope();
  RandomScope(const RandomScope&) = delete;
  RandomScope& operator=(const RandomScope&) = delete;

 private:
  RandomStream outer_;
};

}  // namespace tapeline

#pragma GCC visibility pop
