#include "framework/cuda/library.h"

#include <cudnn.h>
#include <dlfcn.h>

#include <cstdlib>

#include "framework/base/check.h"

namespace tapeline::cuda {

Library::Library(std::string title, const std::string& file, const char* (*describe)(int), int out_of_memory_status)
    : title_(std::move(title)), describe_(describe), out_of_memory_status_(out_of_memory_status) {
  handle_ = dlopen(file.c_str(), RTLD_LAZY | RTLD_LOCAL);
  if (handle_ != nullptr) return;
  const std::string cause = dlerror();
  // The toolkit's installer leaves its folder off the loader's path.
  const char* home = std::getenv("CUDA_HOME");
  handle_ = dlopen(fmt::format("{}/lib64/{}", home ? home : "/usr/local/cuda", file).c_str(), RTLD_LAZY | RTLD_LOCAL);
  if (handle_ == nullptr) fail<InputError>("{} is not installed, or not on LD_LIBRARY_PATH ({})", title_, cause);
}

void* Library::symbol(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) fail<InputError>("{} is too old: it has no {}", title_, name);
  return address;
}

void Library::check(int status, const char* function) const {
  if (status == 0) return;
  if (status == out_of_memory_status_) fail<SystemError>("out of memory in {}: {}", function, kMemoryAdvice);
  fail<SystemError>("{} failed in {}: {} (status {})", title_, function, describe_(status), status);
}

const Library& cudnn() {
  static const Library library(
      fmt::format("cuDNN {}", CUDNN_MAJOR), fmt::format("libcudnn.so.{}", CUDNN_MAJOR),
      [](int status) { return CUDNN(cudnnGetErrorString).unchecked(static_cast<cudnnStatus_t>(status)); },
      CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED);
  return library;
}

std::string cudnn_version() {
  const size_t version = CUDNN(cudnnGetVersion).unchecked();
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

}  // namespace tapeline::cuda
