// Graphs, the two streams and the counts of a plan, against the driver's double.
#include <tapeline/capture.h>
#include <tapeline/op.h>

#include "framework/cuda/gpu.h"
#include "tests/cuda/doubles/machine.h"
#include "tests/cuda/support.h"

namespace tapeline {
namespace {

using doubles::machine;
using testing::HasSubstr;
using testing::ThrowsMessage;

/// Starts a plan of a kernel, a library call and a kernel, with an input and a parameter. It gives 4 * size * x * y.
Tensor start(float x, float y, int64_t size) {
  const Tensor result = [&] {
    const Tensor input = Tensor::from(std::vector<float>(size * size, x), {size, size}, kGpu);
    const Tensor twos = Tensor::from(std::vector<float>(size * size, 2), {size, size}, kGpu);
    return matmul(input * y, twos) * 2;
  }();
  evaluate();
  return result;
}

bool is_right(const Tensor& result, float x, float y) {
  return result.to_vector() == std::vector<float>(result.numel(), 4 * static_cast<float>(result.size(0)) * x * y);
}

/// Each run is read after the next has started. Gives how many were replays.
int64_t run_ahead(int runs, int64_t size) {
  const int64_t before = machine().replays;
  Tensor previous = start(0, 1, size);
  for (int i = 1; i < runs; ++i) {
    const Tensor next = start(i, i + 1, size);
    EXPECT_TRUE(is_right(std::exchange(previous, next), i - 1, i)) << i;
  }
  EXPECT_TRUE(is_right(previous, runs - 1, runs));
  return machine().replays - before;
}

TEST(CudaReplay, SeesNewInputsAndParametersWithoutWaiting) {
  EXPECT_EQ(run_ahead(6, 3), 5);
  const int64_t made = machine().graphs_made, waits = machine().waits, late = machine().late_uploads;
  EXPECT_EQ(run_ahead(20, 3), 20);
  // Earlier tests leave the pool in any state, so the two sets of addresses that take turns may be new ones.
  EXPECT_LE(machine().graphs_made, made + 2);
  EXPECT_EQ(machine().waits, waits + 1);
  EXPECT_EQ(machine().late_uploads, late);

  // This grows the arena, which the graphs point into. The op's second result is temporary.
  static const Op& idle = register_op({.name = "cuda_test_idle",
                                       .deterministic = true,
                                       .shape_rule =
                                           [](const auto& inputs, const Options&) {
                                             return std::vector<TensorSpec>{inputs[0], {{20 << 20}, DType::Float32}};
                                           },
                                       .kernels = {{"cuda", [](const KernelCall&) {}}}});
  const Tensor kept = idle.call({Tensor::from<float>({1}, {1}, kGpu)})[0];
  evaluate();
  EXPECT_GE(run_ahead(6, 3), 5);
  EXPECT_GT(machine().graphs_made, made + 1);
}

TEST(CudaReplay, StopsCapturingWhileAddressesNeverRepeat) {
  const int64_t made = machine().graphs_made;
  std::vector<Tensor> kept(20);
  for (int i = 0; i < 20; ++i) kept[i] = start(i, 3, 5);
  for (int i = 0; i < 20; ++i) EXPECT_TRUE(is_right(kept[i], i, 3));
  EXPECT_LT(machine().graphs_made, made + 8);
  EXPECT_GT(run_ahead(10, 5), 5);
}

TEST(CudaReplay, GivesWayToALibraryThatCannotBeCaptured) {
  const auto refusing = with(machine().libraries_allow_capture, false);
  EXPECT_EQ(run_ahead(4, 7), 0);
  setenv("TAPELINE_CUDA_GRAPHS", "1", 1);
  EXPECT_THAT([] { run_ahead(2, 15); }, ThrowsMessage<SystemError>(HasSubstr("cannot be captured")));
  unsetenv("TAPELINE_CUDA_GRAPHS");
}

TEST(CudaReplay, CanBeTurnedOff) {
  setenv("TAPELINE_CUDA_GRAPHS", "0", 1);
  EXPECT_EQ(run_ahead(3, 17), 0);
  unsetenv("TAPELINE_CUDA_GRAPHS");
}

TEST(CudaReplay, GivesWayToTracesAndPoisonAndReportsAFailure) {
  EXPECT_GT(run_ahead(3, 9), 0);
  set_poison_arena(true);
  EXPECT_EQ(run_ahead(3, 9), 0);
  set_poison_arena(false);
  {
    const Trace trace(Trace::Mode::Profile);
    EXPECT_EQ(run_ahead(3, 9), 0);
  }
  EXPECT_GT(run_ahead(3, 9), 0);
  {
    const auto failing = with(machine().launch_status, CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
    EXPECT_THAT([] { start(1, 1, 9); }, ThrowsMessage<SystemError>(HasSubstr("701")));
  }
  EXPECT_TRUE(is_right(start(2, 3, 9), 2, 3));
}

/// Zeroes its result, and as many bytes beyond it as this says.
int overrun = 0;
const Op& clear_op() {
  static const Op& op =
      register_op({.name = "cuda_test_clear",
                   .deterministic = true,
                   .shape_rule = [](const std::vector<TensorSpec>& inputs, const Options&) { return inputs; },
                   .kernels = {{"cuda", [](const KernelCall& call) {
                                  if (cuMemsetD8Async(reinterpret_cast<CUdeviceptr>(call.outputs[0].as<float>()), 0,
                                                      16 + overrun, static_cast<CUstream>(call.stream)) != CUDA_SUCCESS)
                                    throw Error("out of bounds");
                                }}}});
  return op;
}

/// The op's input and result are temporary.
std::vector<float> clear(const Shape& shape) {
  const Tensor result = clear_op()({Tensor::from<float>({1, 2, 3, 4}, shape, kGpu) * 2}) * 2;
  return result.to_vector();
}

TEST(CudaReplay, CallsAnOpaqueKernelInEachRun) {
  for (int run = 0; run < 4; ++run) EXPECT_THAT(clear({4}), testing::Each(0));
  const auto wild = with(overrun, 1 << 30);
  EXPECT_THAT([] { clear({4}); }, ThrowsMessage<Error>(HasSubstr("out of bounds")));
}

// The switch is read when a plan is made, and each shape here is a new plan.
TEST(CudaExactAllocations, ShowAnOverrunThatTheArenaHides) {
  run_ahead(2, 32);
  const auto by_one = with(overrun, 1);
  EXPECT_THAT(clear({1, 4}), testing::Each(0));
  setenv("TAPELINE_EXACT_ALLOCATIONS", "1", 1);
  EXPECT_THAT([] { clear({2, 2}); }, ThrowsMessage<Error>(HasSubstr("out of bounds")));
  EXPECT_EQ(run_ahead(3, 11), 0);
  unsetenv("TAPELINE_EXACT_ALLOCATIONS");
}

// With exact allocations, what a launch is given is what it moves, as long as a workspace holds one tensor.
TEST(CudaCost, CountsAWaitAndTheBytesOfAStagingCopy) {
  const Tensor x = Tensor::from(std::vector<float>(8 * 8, 1), {8, 8}, kGpu),
               y = Tensor::from(x.to_vector(), {8, 8}, kGpu);
  const auto work = [&] {
    const Tensor result = matmul(x + x, y);
    evaluate();
    result.to_vector();
  };
  setenv("TAPELINE_EXACT_ALLOCATIONS", "1", 1);
  const DryRun planned = dry_run(work);
  unsetenv("TAPELINE_EXACT_ALLOCATIONS");
  const int64_t before = machine().bytes_reached, waits = machine().waits;
  work();
  const int64_t tensor = 8 * 8 * 4;
  EXPECT_EQ(planned.cost.bytes, 5 * tensor);
  EXPECT_EQ(planned.least_bytes, 4 * tensor);
  EXPECT_EQ(planned.cost.waits, 1);
  EXPECT_EQ(dry_run([&] { (x + y).to_vector(); }).cost.waits, 1);
  EXPECT_EQ(machine().waits, waits + 1);
  // cuBLAS's own scratch memory is given to each call, and a step's figure leaves it out.
  EXPECT_EQ((machine().bytes_reached - before) % (1 << 20), planned.cost.bytes);
}

TEST(CudaDouble, RefusesRacesAndWhatACaptureForbids) {
  require_device(kGpu);
  cuda::Gpu gpu(3);  // No engine shares its context.
  std::array<std::byte, 4> bytes{};
  void* memory = gpu.allocate(bytes.size());
  const int64_t before = gpu.mark();
  gpu.fill(memory, bytes.size(), std::byte{1});
  const int64_t after = gpu.mark();
  EXPECT_THROW(gpu.download_after(before, bytes, memory), SystemError);
  EXPECT_THROW(gpu.upload_after(before, memory, bytes), SystemError);

  EXPECT_FALSE(gpu.capture([&] { gpu.allocate(1); }));
  EXPECT_FALSE(gpu.capture([&] { gpu.synchronize(); }));
  EXPECT_FALSE(gpu.capture([&] { gpu.download_after(after, bytes, memory); }));
  const auto replay = gpu.capture([&] { gpu.fill(memory, bytes.size(), std::byte{2}); });
  gpu.download(bytes, memory);
  EXPECT_EQ(bytes[3], std::byte{1});
  replay();
  gpu.download(bytes, memory);
  EXPECT_EQ(bytes[3], std::byte{2});
  gpu.release(memory);
  EXPECT_THROW(replay(), SystemError);
}

}  // namespace
}  // namespace tapeline
