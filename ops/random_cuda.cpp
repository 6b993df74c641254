#include "framework/cuda/kernel.h"

namespace tapeline::cuda {

void uniform(Recipe& recipe, const Step& step) {
  const KernelOperand& output = step.outputs[0];
  Kernel kernel(recipe, "uniform", false);
  kernel.declare_pointer("key", "const Bits64", *step.inputs[0].plain());
  kernel.declare_output("output", output);
  kernel.launch_over(output.shape.product(), R"(float values[4];
philox_floats(*key, position / 4, values);
output(position, values[position % 4]);
)");
}

}  // namespace tapeline::cuda
