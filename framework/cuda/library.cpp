#include "framework/cuda/library.h"

#include <cublas_v2.h>
#include <cuda.h>
#include <dlfcn.h>
#include <tapeline/check.h>
#include <tapeline/execution.h>
#include <tapeline/machine.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <vector>

namespace tapeline::cuda {
namespace {

namespace fs = std::filesystem;

/// In order of name. None if it cannot be read.
std::vector<fs::path> entries_of(const fs::path& folder) {
  std::vector<fs::path> entries;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    entries.push_back(entry->path());
  }
  std::ranges::sort(entries);
  return entries;
}

/// No installer puts these on the loader's path. Each of pip's packages has a folder of its own under `nvidia`.
std::vector<fs::path> library_folders() {
  std::vector<fs::path> folders;
  const auto add_packages = [&](const fs::path& nvidia) {
    for (const fs::path& package : entries_of(nvidia)) folders.push_back(package / "lib");
  };
  for (const std::string_view variable : {"CUDNN_ROOT", "CUDA_HOME", "VIRTUAL_ENV", "CONDA_PREFIX"}) {
    const char* value = std::getenv(variable.data());  // NOLINT(bugprone-suspicious-stringview-data-usage)
    const fs::path root = value != nullptr ? value : variable == "CUDA_HOME" ? "/usr/local/cuda" : "";
    if (root.empty()) continue;
    folders.insert(folders.end(), {root / "lib64", root / "lib"});
    add_packages(root / "../../nvidia");
    for (const fs::path& python : entries_of(root / "lib")) {
      if (python.filename().string().starts_with("python")) add_packages(python / "site-packages/nvidia");
    }
  }
  add_packages(library_folder() / "../../nvidia");  // Beside tapeline's own Python package.
  return folders;
}

}  // namespace

void* load_library(const std::string& title, const std::string& file) {
  if (void* handle = dlopen(file.c_str(), RTLD_LAZY | RTLD_LOCAL)) return handle;
  std::string problem = fmt::format("is not installed, or not on LD_LIBRARY_PATH ({})", dlerror());
  for (const fs::path& folder : library_folders()) {
    if (std::error_code unknown; !fs::exists(folder / file, unknown)) continue;
    if (void* handle = dlopen((folder / file).c_str(), RTLD_LAZY | RTLD_LOCAL)) return handle;
    problem = fmt::format("is in {}, but cannot be loaded ({})", folder.string(), dlerror());
  }
  fail<InputError>("{} {}", title, problem);
}

Library::Library(std::string title, const std::string& file, const char* (*describe)(int), int out_of_memory_status)
    : title_(std::move(title)),
      handle_(load_library(title_, file)),
      describe_(describe),
      out_of_memory_status_(out_of_memory_status) {}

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

std::string describe_optional_libraries() {
  std::string present, missing;
  const auto attempt = [&](const char* consequence, const auto& load) {
    try {
      present += ", " + load();
    } catch (const Error& error) {
      missing += fmt::format("; {}, since {}", consequence, error.what());
    }
  };
  const auto loading = [](const std::string& title, const std::string& file) {
    return [=] { return load_library(title, file), title; };
  };
  if (!portable_bits()) {
    attempt("convolutions need portable_bits: true", [] { return "cuDNN " + cudnn_version(); });
    attempt("matrix products need portable_bits: true",
            loading("cuBLAS", fmt::format("libcublas.so.{}", CUBLAS_VER_MAJOR)));
  }
  attempt("processes exchange gradients through host memory", loading("NCCL", kNcclFile));
  return present + missing;
}

}  // namespace tapeline::cuda
