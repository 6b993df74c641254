#include "framework/cuda/gpu.h"

#include <cuda.h>

#include <cstring>
#include <utility>

#include "framework/base/check.h"
#include "framework/cpu/threads.h"
#include "framework/cuda/compiler.h"
#include "framework/cuda/library.h"
#include "framework/cuda/recipe.h"
#include "framework/tensor/kernels.h"

#define DRIVER(name) TAPELINE_IMPORT(driver, name)

namespace tapeline::cuda {
namespace {

constexpr size_t kMinPinnedBytes = size_t{1} << 20;
constexpr size_t kMaxPinnedBytes = size_t{512} << 20;
constexpr int64_t kKernelsPerModule = 96;

const Library& driver() {
  static const Library library(
      "the NVIDIA driver", "libcuda.so.1",
      [](int status) {
        const char* text = nullptr;
        const CUresult found = DRIVER(cuGetErrorString).unchecked(static_cast<CUresult>(status), &text);
        return found == CUDA_SUCCESS ? text : "unknown error";
      },
      CUDA_ERROR_OUT_OF_MEMORY);
  return library;
}

CUdeviceptr on_device(const void* address) { return reinterpret_cast<CUdeviceptr>(address); }

CUdevice device_at(int index) {
  CUdevice device = 0;
  DRIVER(cuDeviceGet)(&device, index);
  return device;
}

int architecture_of(CUdevice device) {
  int major = 0, minor = 0;
  DRIVER(cuDeviceGetAttribute)(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
  DRIVER(cuDeviceGetAttribute)(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
  return 10 * major + minor;
}

DeviceStatus cuda_status() try {
  int version = 0;
  DRIVER(cuDriverGetVersion)(&version);
  const std::string driver_text = fmt::format("a driver for CUDA {}.{}", version / 1000, version % 1000 / 10);
  if (version / 1000 < CUDA_VERSION / 1000) {
    return {"cuda", 0,
            fmt::format("there is {}, and this build needs one for CUDA {}", driver_text, CUDA_VERSION / 1000)};
  }
  DRIVER(cuInit)(0);
  DeviceStatus status{"cuda"};
  DRIVER(cuDeviceGetCount)(&status.count);
  for (int index = 0; index < status.count; ++index) {
    std::array<char, 256> name{};
    DRIVER(cuDeviceGetName)(name.data(), name.size() - 1, device_at(index));
    status.description += fmt::format("{} (sm_{}), ", name.data(), architecture_of(device_at(index)));
  }
  if (status.count == 0) return {"cuda", 0, "there is " + driver_text + ", but no GPU"};
  status.description += "with " + driver_text + ", NVRTC " + nvrtc_version();
  status.description += " and cuDNN " + cudnn_version();
  return status;
} catch (const Error& error) {
  return {"cuda", 0, error.what()};
}

[[maybe_unused]] const DeviceType& kCuda =
    device_types().add("cuda", {cuda_status, [](int index) { return planned_backend(std::make_unique<Gpu>(index)); }});

}  // namespace

Gpu::Gpu(int index) : architecture_(architecture_of(device_at(index))) {
  require_compiler(architecture_);
  // The primary context is the one that cuDNN, cuBLAS and custom kernels on the CUDA runtime use.
  DRIVER(cuDevicePrimaryCtxRetain)(&context_, device_at(index));
  make_current();
  DRIVER(cuStreamCreate)(&stream_, CU_STREAM_NON_BLOCKING);
}

void Gpu::make_current() const { DRIVER(cuCtxSetCurrent)(context_); }

void* Gpu::allocate(int64_t bytes) {
  make_current();
  CUdeviceptr memory = 0;
  const CUresult status = DRIVER(cuMemAlloc).unchecked(&memory, std::max<int64_t>(bytes, 1));
  if (status == CUDA_ERROR_OUT_OF_MEMORY) {
    size_t free = 0, total = 0;
    DRIVER(cuMemGetInfo)(&free, &total);
    fail<SystemError>("the GPU is out of memory: {} MiB more are needed, and {} of {} MiB are free; {}",
                      divide_up(bytes, 1 << 20), free >> 20, total >> 20, kMemoryAdvice);
  }
  driver().check(status, "cuMemAlloc");
  return reinterpret_cast<void*>(memory);  // NOLINT(performance-no-int-to-ptr)
}

void Gpu::release(void* memory) {
  synchronize();
  DRIVER(cuMemFree)(on_device(memory));
}

void Gpu::upload(void* target, std::span<const std::byte> source) {
  make_current();
  for (size_t done = 0; done < source.size(); done += kMaxPinnedBytes) {
    const size_t bytes = std::min(source.size() - done, kMaxPinnedBytes);
    // It grows until it holds all of a step's uploads, which then never wait.
    if (const size_t wanted = pinned_used_ + bytes; wanted > pinned_size_) {
      synchronize();
      if (pinned_size_ < kMaxPinnedBytes) {
        pinned_size_ = 0;
        if (pinned_ != nullptr) DRIVER(cuMemFreeHost)(std::exchange(pinned_, nullptr));
        const size_t size = std::clamp(2 * wanted, kMinPinnedBytes, kMaxPinnedBytes);
        DRIVER(cuMemHostAlloc)(reinterpret_cast<void**>(&pinned_), size, 0);
        pinned_size_ = size;
      }
    }
    std::memcpy(pinned_ + pinned_used_, source.data() + done, bytes);
    DRIVER(cuMemcpyHtoDAsync)(on_device(target) + done, pinned_ + pinned_used_, bytes, stream_);
    pinned_used_ += round_up(bytes, 256);
  }
}

void Gpu::download(std::span<std::byte> target, const void* source) {
  synchronize();
  DRIVER(cuMemcpyDtoH)(target.data(), on_device(source), target.size());
}

void Gpu::fill(void* target, int64_t bytes, std::byte value) {
  make_current();
  if (bytes > 0) DRIVER(cuMemsetD8Async)(on_device(target), static_cast<unsigned char>(value), bytes, stream_);
}

void Gpu::synchronize() {
  make_current();
  DRIVER(cuStreamSynchronize)(stream_);
  pinned_used_ = 0;
}

bool Gpu::streams(const Op& op) const { return StreamKernels::of<RecipeWriter>(op, "cuda") != nullptr; }

std::unique_ptr<Launcher> Gpu::prepare(const Step& step) {
  if (step.op != nullptr && !streams(*step.op)) return prepare_opaque_kernel(step, stream_);
  make_current();
  auto recipe = std::make_unique<Recipe>(*this);
  step.op == nullptr ? add_program(*recipe, step.program)
                     : (*StreamKernels::of<RecipeWriter>(*step.op, "cuda"))(*recipe, step);
  return recipe;
}

void Gpu::begin_plan() {
  make_current();
  if (!requests_.empty()) compile_requests();
}

CUfunction const& Gpu::request(const std::string& name, const std::string& rest) {
  const auto [entry, is_new] = kernels_.try_emplace(name + "_" + text_digest(rest));
  if (is_new) requests_.push_back({entry->first, fmt::format("KERNEL({}, {}", entry->first, rest)});
  return entry->second;
}

void Gpu::compile_requests() {
  std::vector<std::string> images(divide_up(std::ssize(requests_), kKernelsPerModule));
  for (size_t i = 0; i < requests_.size(); ++i) images[i / kKernelsPerModule] += requests_[i].source;
  cpu::parallel_for(std::ssize(images), [&](int64_t i) { images[i] = compile(images[i], architecture_); });
  CUmodule module = nullptr;
  for (size_t i = 0; i < requests_.size(); ++i) {
    if (i % kKernelsPerModule == 0) DRIVER(cuModuleLoadData)(&module, images[i / kKernelsPerModule].c_str());
    DRIVER(cuModuleGetFunction)(&kernels_[requests_[i].name], module, requests_[i].name.c_str());
  }
  requests_.clear();
}

void Gpu::launch(CUfunction kernel, int64_t blocks, int threads, std::span<uint64_t> words) {
  void* arguments = words.data();
  DRIVER(cuLaunchKernel)(kernel, blocks, 1, 1, threads, 1, 1, 0, stream_, &arguments, nullptr);
}

}  // namespace tapeline::cuda
