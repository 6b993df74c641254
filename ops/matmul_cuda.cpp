#include <cublas_v2.h>

#include "framework/base/check.h"
#include "framework/cuda/library.h"
#include "framework/cuda/recipe.h"

#define CUBLAS(name) TAPELINE_IMPORT(cublas, name)

namespace tapeline::cuda {
namespace {

/// With a workspace of its own choosing, cuBLAS would pick kernels by what memory happens to be free.
constexpr int64_t kWorkspaceBytes = 4 << 20;

/// The header overloads cublasGemmStridedBatchedEx, so its type has to be spelled out.
using Gemm = cublasStatus_t(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int, const void*,
                            const void*, cudaDataType, int, long long, const void*, cudaDataType, int, long long,
                            const void*, void*, cudaDataType, int, long long, int, cublasComputeType_t,
                            cublasGemmAlgo_t);
static_assert(std::is_same_v<decltype(static_cast<Gemm*>(cublasGemmStridedBatchedEx)), Gemm*>);

const Library& cublas() {
  static const Library library(
      "cuBLAS", fmt::format("libcublas.so.{}", CUBLAS_VER_MAJOR),
      [](int status) { return CUBLAS(cublasGetStatusString).unchecked(static_cast<cublasStatus_t>(status)); },
      CUBLAS_STATUS_ALLOC_FAILED);
  return library;
}

struct Cublas {
  explicit Cublas(const Gpu& gpu) {
    CUBLAS(cublasCreate)(&handle);
    CUBLAS(cublasSetStream)(handle, gpu.stream());
    // Otherwise partial sums may be added in the result's 16 bits.
    CUBLAS(cublasSetMathMode)(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);
  }

  cublasHandle_t handle = nullptr;
  Function<Gemm> gemm{cublas(), "cublasGemmStridedBatchedEx"};
};

cudaDataType data_type(DType dtype) {
  if (is_low_precision(dtype)) return dtype == DType::Float16 ? CUDA_R_16F : CUDA_R_16BF;
  return dtype == DType::Float32 ? CUDA_R_32F : CUDA_R_64F;
}

cublasComputeType_t compute_type(DType dtype) {
  if (dtype == DType::Float64) return CUBLAS_COMPUTE_64F;
  return dtype == DType::Float32 && !deterministic() ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
}

}  // namespace

void matmul(Recipe& recipe, const Step& step) {
  const KernelOperand &a = step.inputs[0], &b = step.inputs[1], &c = step.outputs[0];
  const int64_t batch = a.shape[0], rows = a.shape[1], depth = a.shape[2], columns = b.shape[2];
  if (std::max({batch, rows, depth, columns}) > INT32_MAX) {
    fail<InputError>("matmul: {} times {} has a size beyond cuBLAS's limit of 2^31 - 1", to_string(a.shape),
                     to_string(b.shape));
  }
  const Cublas& library = recipe.gpu().own<Cublas>();
  const DType dtype = recipe.gpu().library_dtype(c.dtype);
  const View left = recipe.stage_input(a, Layout::dense(a.shape, dtype));
  const View right = recipe.stage_input(b, Layout::dense(b.shape, dtype));
  const View workspace = recipe.reserve(kWorkspaceBytes, DType::UInt8);
  recipe.stage_output(c, Layout::dense(c.shape, dtype), [&](const View& result) {
    recipe.add([=, &library, type = data_type(dtype), compute = compute_type(dtype)](const Bindings& bindings) {
      const Scalars scalars = scalars_for(dtype == DType::Float64);
      CUBLAS(cublasSetWorkspace)(library.handle, address_of(workspace, bindings), kWorkspaceBytes);
      // cuBLAS is column-major, so it sees each matrix transposed, and (a b)' = b' a'.
      library.gemm(library.handle, CUBLAS_OP_N, CUBLAS_OP_N, columns, rows, depth, scalars.one,
                   address_of(right, bindings), type, columns, depth * columns, address_of(left, bindings), type, depth,
                   rows * depth, scalars.zero, address_of(result, bindings), type, columns, rows * columns, batch,
                   compute, CUBLAS_GEMM_DEFAULT);
    });
  });
}

}  // namespace tapeline::cuda
