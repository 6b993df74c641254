#pragma once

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

}  // namespace tapeline::math

#pragma GCC visibility pop
