#pragma once

#include <cfenv>
#include <cstdint>

#pragma GCC visibility push(default)

/// Elementary functions that give the same bits on every machine, which the C library's do not.
namespace tapeline::math {

inline constexpr double kPi = 3.14159265358979323846;

double exp(double x);
double log(double x);
double tanh(double x);
double erf(double x);
double pow(double base, double exponent);
double sin(double x);
double cos(double x);

/// The value of a float16 with these bits.
float from_float16(uint16_t bits);

/// Rounds to nearest and keeps subnormals on this thread, whatever the host program has chosen.
class StandardFloatScope {
 public:
  StandardFloatScope() {
    std::fegetenv(&outer_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~StandardFloatScope() { std::fesetenv(&outer_); }
  StandardFloatScope(const StandardFloatScope&) = delete;
  StandardFloatScope& operator=(const StandardFloatScope&) = delete;

 private:
  std::fenv_t outer_{};
};

}  // namespace tapeline::math

#pragma GCC visibility pop
