#pragma once

#include <tapeline/op.h>

namespace tapeline {

/// Records an op that has an expression, with its gradient. Autocast has been applied.
Tensor call_pointwise(const Op& op, std::vector<Operand> inputs, const Options& options, const Tensor& out);

}  // namespace tapeline
