// The generated kernels, run on the host, against the CPU back end.
#include <dlfcn.h>
#include <tapeline/op.h>
#include <tapeline/op_check.h>
#include <tapeline/optimizer.h>
#include <tapeline/random.h>
#include <tapeline/unet.h>

#include <cmath>
#include <numeric>

#include "framework/cuda/kernel.h"
#include "tests/cuda/doubles/machine.h"
#include "tests/cuda/support.h"

// The host's code allocates often, and recording where would take most of its time.
extern "C" __attribute__((visibility("default"))) const char* __asan_default_options() {  // NOLINT
  return "malloc_context_size=0:quarantine_size_mb=16";
}

namespace tapeline {
namespace {

using Computation = std::function<std::vector<Tensor>(const Device&)>;

/// With all NaNs alike.
std::vector<std::string> bits_on(const Device& device, const Computation& compute) {
  const RandomScope random(RandomStream(1, "test"));
  std::vector<std::string> all;
  for (const Tensor& result : compute(device)) {
    std::vector<double> values = result.defined() ? result.to(Device{}).to_vector<double>() : std::vector<double>();
    for (double *value = values.data(), *end = value + values.size(); value < end; ++value)
      *value = std::isnan(*value) ? NAN : *value;
    all.emplace_back(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(double));
  }
  return all;
}

void expect_cpu_bits(const Computation& compute) {
  const auto expected = bits_on({}, compute), found = bits_on(kGpu, compute);
  ASSERT_EQ(found.size(), expected.size());
  for (size_t i = 0; i < found.size(); ++i) EXPECT_TRUE(found[i] == expected[i]) << "result " << i;
}

/// With the dtypes in turn. Of generated kernels every other sample will do, since the next test takes them all.
std::vector<OpCase> thinned_op_table() {
  std::vector<OpCase> cases;
  for (const OpCase& op : op_table()) {
    for (size_t i = 0; i < op.samples.size(); i += op.library_kernels ? 1 : 2) {
      OpCase& thinned = cases.emplace_back(op);
      thinned.samples = {op.samples[i]};
      thinned.dtypes = {op.dtypes[cases.size() % op.dtypes.size()]};
    }
  }
  return cases;
}

TEST(CudaKernels, PassTheOpTablesChecks) {
  const std::vector<OpCase> cases = is_exhaustive() ? op_table() : thinned_op_table();
  rehearse([&] {
    for (const OpCase& op : cases) check_op(op, kGpu);
  });
  for (const OpCase& op : cases) EXPECT_THAT(check_op(op, kGpu), testing::IsEmpty());
}

TEST(CudaKernels, GiveTheBitsOfTheCpuForEachSampleAndDtype) {
  const auto for_each_sample = [](const std::function<void(const Computation&)>& use) {
    for (const OpCase& op : op_table()) {
      if (op.library_kernels) continue;
      for (const Sample& sample : op.samples) {
        for (const DType dtype : op.dtypes) {
          SCOPED_TRACE(op.name + " in " + to_string(dtype));
          use([&](const Device& device) { return run_sample(op, sample, dtype, device); });
        }
      }
    }
  };
  rehearse([&] { for_each_sample([](const Computation& compute) { bits_on(kGpu, compute); }); });
  for_each_sample(expect_cpu_bits);
}

TEST(CudaKernels, ReduceInTheOrderOfTheCpu) {
  // [outer, length, inner]: short and ragged lanes and parts, packs of lanes and of columns, teams within a warp and
  // across a block, and trees with a pass of their own.
  const std::vector<Shape> shapes{{1, 40001, 1}, {3, 16388, 1}, {700, 3, 1},  {2, 2500, 7}, {5, 37, 100},
                                  {2, 70, 256},  {2, 33, 257},  {1, 601, 24}, {2, 3, 1100}, {1, 511, 1},
                                  {9, 171, 3},   {210, 20, 1},  {1, 9000, 8}, {40, 110, 1}, {300, 6, 4}};
  expect_cpu_bits([&](const Device& device) {
    std::vector<Tensor> results;
    for (const DType dtype : {DType::Float32, DType::Float64}) {
      for (const Shape& shape : shapes) {
        const Tensor x = rand(shape, dtype, device) * 3.3 - 1.6;
        results.insert(results.end(), {sum(x, {1}), amax(x, {1}), amin(sqrt(x + 1.599), {1})});
      }
    }
    return results;
  });
}

TEST(CudaKernels, ReduceHalvesZerosAndVeryLongRowsAsTheCpuDoes) {
  expect_cpu_bits([&](const Device& device) {
    std::vector<Tensor> results;
    for (const Shape& shape : std::vector<Shape>{{2, 2104, 1}, {520, 8, 1}, {2, 300, 40}}) {
      const Tensor x = randn(shape, DType::Float16, device);
      evaluate();
      const Tensor zeros = x.to(DType::Float32) * 0;
      results.insert(results.end(), {mean(x, {1}), sum(-abs(zeros), {1}), amax(zeros, {1}), amin(zeros, {1})});
    }
    // More totals than one pass of the tree joins.
    const Tensor tall = randn({2050, 1, 1}, DType::Float32, device) * randn({256, 1}, DType::Float32, device);
    evaluate();
    results.push_back(sum(tall.expand({2050, 256, 9}), {0, 1}));
    return results;
  });
}

TEST(CudaKernels, MovePacksOnlyWhereTheyAreAligned) {
  expect_cpu_bits([](const Device& device) {
    std::vector<Tensor> results;
    for (const DType dtype : {DType::Float16, DType::Float64}) {
      const Tensor x = randn({130, 48}, dtype, device), odd = randn({130, 45}, dtype, device);
      const Tensor row = randn({40}, DType::Float32, device), column = randn({130, 1}, dtype, device);
      const Tensor turned = randn({40, 130}, dtype, device), short_rows = randn({1040, 1}, dtype, device);
      evaluate();
      for (const int start : {8, 2, 1}) results.push_back(x.slice(1, start, start + 40) * row + column);
      results.push_back(x.slice(1, 0, 40) + odd.slice(1, 0, 40) * turned.permute({1, 0}));
      results.push_back(lt(x.reshape({1040, 6}), short_rows));
      evaluate();
      x.slice(1, 3, 43).copy_(results[results.size() - 2]);
      results.push_back(x);
    }
    return results;
  });
}

TEST(CudaKernels, PoolAndResamplePacksOfChannels) {
  expect_cpu_bits([](const Device& device) {
    std::vector<Tensor> results;
    for (const auto& [dtype, channels] : {std::pair{DType::BFloat16, 16}, std::pair{DType::Float32, 14}}) {
      const Tensor x = randn({2, 13, 12, channels}, dtype, device).permute({0, 3, 1, 2}).set_requires_grad();
      evaluate();
      const Tensor y = upsample(max_pool(x, {3}, {2}, {1}), {.size = {14, 15}, .mode = UpsampleMode::Linear});
      y.backward(y.detach());
      results.insert(results.end(), {y, x.grad()});
    }
    return results;
  });
}

/// Gives how many launches it takes to scale each of `count` tensors, and then for their norms and digests.
int64_t launches_for_tensors(int count) {
  int64_t launches = 0;
  expect_cpu_bits([&](const Device& device) {
    std::vector<Tensor> results;
    for (int i = 0; i < count; ++i) results.push_back(randn({2049 + (i < 20 ? 301 * i : i)}, DType::Float32, device));
    evaluate();
    const int64_t before = doubles::machine().launches;
    for (int i = 0; i < count; ++i) results[i].copy_(results[i] * (i + 0.5) + (i + 0.25));
    evaluate();
    for (int i = 0; i < count; ++i) results.push_back(sum(square(results[i])));
    evaluate();
    const std::string fingerprint = Fingerprint({results.begin(), results.begin() + count}).read();
    launches = doubles::machine().launches - before;
    results.push_back(Tensor::from(std::vector<float>(fingerprint.begin(), fingerprint.end()), {16}));
    return results;
  });
  return launches;
}

TEST(CudaKernels, MergeTheLaunchesOfAWave) {
  EXPECT_LE(launches_for_tensors(20), 5);
  // These overflow a table.
  EXPECT_THAT(launches_for_tensors(400), testing::AllOf(testing::Gt(5), testing::Lt(12)));
  const Trace trace(Trace::Mode::Profile);
  EXPECT_GE(launches_for_tensors(20), 4 * 20);
}

TEST(CudaKernels, UpdateAllParametersInOneLaunch) {
  UNet model({.channels = {8, 16, 32}});
  model.to(kGpu);
  for (const Tensor& parameter : model.parameters()) parameter.backward(parameter.detach());
  AdamW optimizer(model.parameters());
  optimizer.step();
  evaluate();
  const int64_t before = doubles::machine().launches;
  optimizer.step();
  evaluate();
  // The other two count the step, and work out its bias corrections.
  EXPECT_EQ(doubles::machine().launches - before, 3);
  EXPECT_TRUE(std::isfinite(sum(model.parameters()[0]).item()));
}

TEST(CudaKernels, ReduceManyValuesAtOnce) {
  expect_cpu_bits([](const Device& device) {
    const Tensor x = rand({1500}, DType::Float64, device);
    evaluate();
    std::vector<Tensor> results(20);
    for (int i = 0; i < 20; ++i) results[i] = sum(x * (i + 0.5));
    x.copy_(x + 1);
    results.push_back(x);
    return results;
  });
}

TEST(CudaKernels, ConvertEvery16BitValueAndItsNeighbours) {
  std::vector<uint16_t> patterns(1 << 16);
  std::iota(patterns.begin(), patterns.end(), 0);
  expect_cpu_bits([&](const Device& device) {
    std::vector<Tensor> results;
    for (const DType dtype : {DType::Float16, DType::BFloat16}) {
      const Tensor x =
          Tensor::from_bytes(std::as_bytes(std::span(patterns)), {1 << 16}, dtype, device).to(DType::Float32);
      for (const double factor : {1.0, 1 + 0x1p-11, 1 + 0x1p-8, 0.3}) results.push_back((x * factor).to(dtype));
    }
    return results;
  });
}

TEST(CudaKernels, GiveTheFingerprintsOfTheCpu) {
  const auto fingerprint = [](const Device& device) {
    const RandomScope random(RandomStream(1, "test"));
    const Tensor x = rand({50001}, DType::Float32, device);
    return Fingerprint({x, x.slice(0, 0, 700).to(DType::Float16), x.to(DType::Float64), log(x - 0.5)}).read();
  };
  EXPECT_EQ(fingerprint(kGpu), fingerprint({}));
}

TEST(CudaKernels, RunACustomExpression) {
  const Op& op = register_op({
      .name = "cuda_test_swish",
      .expression = [](const Exprs& x, const Options&) { return x[0] / (1 + exp(-1.7 * x[0])); },
      .derivative = [](const Exprs& x, const Expr& g, const Options&) { return Exprs{g * tanh(x[0])}; },
  });
  expect_cpu_bits([&](const Device& device) {
    const Tensor x = randn({3, 100}, DType::Float32, device).set_requires_grad();
    const Tensor y = op({x});
    sum(y).backward();
    return std::vector{y, x.grad()};
  });
}

/// Copies bytes that lie in any layout, and gives their sum if asked, with a program made by hand.
void copy_bytes(Runtime& gpu, void* source, const Layout& layout, void* target, void* sum = nullptr) {
  FusedStep step;
  step.program = {.count = layout.shape.product(), .loads = {{0, layout}}};
  const int value = step.program.formula.add(Instruction{Primitive::Load});
  step.program.stores = {{value, {1, Layout::dense({step.program.count}, DType::UInt8)}}};
  if (sum != nullptr) step.program.reductions = {{value, Primitive::Add, {2, Layout::dense({1}, DType::UInt8)}}};
  step.program.reduction_shape.length = step.program.count;
  const auto launcher = gpu.prepare(step);
  gpu.begin_plan();
  launcher->run({std::array{source, target, sum}});
  gpu.synchronize();
}

TEST(CudaKernels, ReachBeyond32Bits) {
  constexpr int64_t kStride = (int64_t{1} << 30) + 5;
  require_device(kGpu);
  cuda::Gpu gpu(0);
  // Only the pages that are touched exist.
  auto* vast = static_cast<std::byte*>(gpu.allocate(2 * kStride + 3));
  void* result = gpu.allocate(9);
  std::array<uint8_t, 9> values{1, 2, 3, 4, 5, 6, 7, 8, 9}, found{};
  for (int row = 0; row < 3; ++row)
    gpu.upload(vast + row * kStride, std::as_bytes(std::span(values).subspan(3 * row, 3)));
  copy_bytes(gpu, vast, {{3, 3}, {kStride, 1}, 0, DType::UInt8}, result);
  gpu.download(std::as_writable_bytes(std::span(found)), result);
  EXPECT_EQ(found, values);
  void* sum = gpu.allocate(1);
  copy_bytes(gpu, vast, {{3, 3}, {kStride, 1}, 0, DType::UInt8}, result, sum);
  gpu.download(std::as_writable_bytes(std::span(found).first(1)), sum);
  EXPECT_EQ(found[0], 45);
  gpu.release(sum);
  gpu.release(vast);
  gpu.release(result);
}

TEST(CudaKernels, AreWatchedByTheSanitizer) {
  if (dlsym(RTLD_DEFAULT, "__asan_init") == nullptr) GTEST_SKIP() << "this compiler has no AddressSanitizer";
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  require_device(kGpu);
  cuda::Gpu gpu(0);
  EXPECT_DEATH(copy_bytes(gpu, gpu.allocate(10), Layout::dense({10}, DType::UInt8), gpu.allocate(9)),
               "heap-buffer-overflow");
}

/// Swaps the halves of a block through shared memory and neighbours by a shuffle, with one of several faults.
std::array<int, 64> run_with_fault(cuda::Gpu& gpu, int fault) {
  std::array<int, 64> found{};
  cuda::Recipe recipe(gpu);
  cuda::Kernel kernel(recipe, "faulty", false);
  kernel.declare_index("fault", fault);
  kernel.declare_pointer("found", "int", {0, Layout::dense({64}, DType::Int32)});
  kernel.launch(1, 64, R"(const int thread = threadIdx.x;
__shared__ int passed[64];
if (fault == 1) pack_at<4>(found + 1) = filled<4>(0);
if (fault == 2 && thread == 40) return;
passed[thread] = 100 * fault + thread;
if (fault != 3) __syncthreads();
if (fault == 4 && thread == 7) return;
found[thread] = __shfl_xor_sync(fault == 5 ? 0xFFFFU : ~0U, passed[thread ^ 32], 1) - 100 * fault;
)");
  void* memory = gpu.allocate(sizeof(found));
  gpu.begin_plan();
  recipe.run({std::array{memory}});
  gpu.download(std::as_writable_bytes(std::span(found)), memory);
  gpu.release(memory);
  return found;
}

TEST(CudaKernels, AreEmulatedStrictly) {
  GTEST_FLAG_SET(death_test_style, "fast");
  require_device(kGpu);
  cuda::Gpu gpu(0);
  std::array<int, 64> expected{};
  for (int thread = 0; thread < 64; ++thread) expected[thread] = thread ^ 33;
  EXPECT_EQ(run_with_fault(gpu, 0), expected);
  EXPECT_DEATH(run_with_fault(gpu, 2), "a barrier that not all threads reach");
  EXPECT_NE(run_with_fault(gpu, 3), expected);
  EXPECT_DEATH(run_with_fault(gpu, 4), "names an absent lane");
  EXPECT_DEATH(run_with_fault(gpu, 5), "leaves out a lane");
  if (dlsym(RTLD_DEFAULT, "__asan_init") == nullptr) GTEST_SKIP() << "this compiler has no sanitizers";
  EXPECT_DEATH(run_with_fault(gpu, 1), "");
}

}  // namespace
}  // namespace tapeline
