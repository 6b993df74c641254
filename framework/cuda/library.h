#pragma once

#include <tapeline/cuda_library.h>

#include <string>

// NVIDIA's libraries load when they are first called, so that the program starts without them.
namespace tapeline::cuda {

/// Looks on the loader's path, and then where the toolkit, conda and pip install. Throws an InputError that names what
/// is missing. Other libraries that open `file` later get the one that was found.
void* load_library(const std::string& title, const std::string& file);

const Library& cudnn();
std::string cudnn_version();

/// Of the libraries that only some work needs: which are there, and what the lack of each of the others means.
std::string describe_optional_libraries();

inline constexpr const char* kMemoryAdvice =
    "lower train.micro_batch_size or data.patch, or predict with a smaller --tile";

/// The alpha and beta that make a library overwrite its result.
struct Scalars {
  const void* one;
  const void* zero;
};

/// They are doubles for float64 data, and floats for all other.
inline Scalars scalars_for(bool wide) {
  static constexpr float kFloats[] = {1, 0};
  static constexpr double kDoubles[] = {1, 0};
  return wide ? Scalars{kDoubles, kDoubles + 1} : Scalars{kFloats, kFloats + 1};
}

}  // namespace tapeline::cuda

#define DRIVER(name) TAPELINE_IMPORT(::tapeline::cuda::driver, name)
#define CUDNN(name) TAPELINE_IMPORT(::tapeline::cuda::cudnn, name)
