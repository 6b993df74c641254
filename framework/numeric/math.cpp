#include <tapeline/math.h>

#include "framework/numeric/elementary.h"

namespace tapeline::math {

double exp(double x) { return numeric::exp(x); }
double log(double x) { return numeric::log(x); }
double tanh(double x) { return numeric::tanh(x); }
double erf(double x) { return numeric::erf(x); }
double pow(double base, double exponent) { return numeric::pow(base, exponent); }
double sin(double x) { return numeric::sin(x); }
double cos(double x) { return numeric::cos(x); }

}  // namespace tapeline::math
