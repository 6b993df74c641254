// cuDNN loads its parts by name when it first needs them. Without some it aborts the process, and without others it
// just offers no engine. So they are loaded here beforehand, where a missing one can be named.

#include <cudnn.h>
#include <dlfcn.h>
#include <tapeline/check.h>

#include <array>
#include <filesystem>

#include "framework/cuda/library.h"

namespace tapeline::cuda {
namespace {

bool load(const std::filesystem::path& file) { return dlopen(file.c_str(), RTLD_LAZY | RTLD_LOCAL) != nullptr; }

const char* describe(int status) {
  std::array<char, 1024> cause{};
  CUDNN(cudnnGetLastErrorString).unchecked(cause.data(), cause.size() - 1);
  thread_local std::string text;
  text = CUDNN(cudnnGetErrorString).unchecked(static_cast<cudnnStatus_t>(status));
  if (cause[0] != 0) text += fmt::format(", because of: {}", cause.data());
  return text.c_str();
}

Library load_cudnn() {
  Library library(fmt::format("cuDNN {}", CUDNN_MAJOR), fmt::format("libcudnn.so.{}", CUDNN_MAJOR), describe,
                  CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED);
  Dl_info found{};
  dladdr(library.symbol("cudnnCreate"), &found);
  const std::filesystem::path folder = std::filesystem::path(found.dli_fname).parent_path();
  // Those of another installation may have another version.
  for (const char* part : {"graph", "heuristic", "engines_precompiled", "engines_runtime_compiled"}) {
    if (!load(folder / fmt::format("libcudnn_{}.so.{}", part, CUDNN_MAJOR)))
      fail<InputError>("the installation of cuDNN is incomplete ({})", dlerror());
  }
  const size_t cuda = Function<decltype(cudnnGetCudartVersion)>(library, "cudnnGetCudartVersion").unchecked() / 1000;
  const std::string file = fmt::format("libcublasLt.so.{}", cuda);
  // cuDNN itself looks in these folders, the last two of which are pip's.
  if (!load(folder / file) && !load(folder / "../../cublas/lib" / file) &&
      !load(folder / fmt::format("../../cu{}/lib", cuda) / file)) {
    load_library(fmt::format("the cuBLASLt of CUDA {}, which this cuDNN needs,", cuda), file);
  }
  return library;
}

}  // namespace

const Library& cudnn() {
  static const Library library = load_cudnn();
  return library;
}

std::string cudnn_version() {
  const size_t version = CUDNN(cudnnGetVersion).unchecked();
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

}  // namespace tapeline::cuda
