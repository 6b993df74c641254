#pragma once

#include <map>
#include <typeindex>

#include "framework/planner/runtime.h"

struct CUctx_st;
struct CUfunc_st;
struct CUstream_st;

namespace tapeline::cuda {

/// One GPU, with one stream. Like its engine it lasts as long as the process, so it hands nothing back to the driver.
class Gpu : public Runtime {
 public:
  explicit Gpu(int index);

  void* allocate(int64_t bytes) override;
  void release(void* memory) override;
  void upload(void* target, std::span<const std::byte> source) override;
  void download(std::span<std::byte> target, const void* source) override;
  void fill(void* target, int64_t bytes, std::byte value) override;
  void synchronize() override;
  bool streams(const Op& op) const override;
  std::unique_ptr<Launcher> prepare(const Step& step) override;
  void begin_plan() override;

  CUstream_st* stream() const { return stream_; }
  /// What cuDNN and cuBLAS get for a dtype. They have no bfloat16 before Ampere.
  DType library_dtype(DType dtype) const {
    return dtype == DType::BFloat16 && architecture_ < 80 ? DType::Float32 : dtype;
  }

  /// Gives the place of the kernel `KERNEL(name, ...) rest`, which is filled in before the next plan runs. Starting
  /// NVRTC costs more than a kernel, so all that were asked for until then are compiled together.
  CUfunc_st* const& request(const std::string& name, const std::string& rest);
  void launch(CUfunc_st* kernel, int64_t blocks, int threads, std::span<uint64_t> words);

  /// This GPU's one T, such as a library's handle. It is made from the Gpu on first use.
  template <class T>
  T& own() {
    std::shared_ptr<void>& slot = owned_[typeid(T)];
    if (!slot) slot = std::make_shared<T>(*this);
    return *static_cast<T*>(slot.get());
  }

 private:
  struct Request {
    std::string name;
    std::string source;
  };

  /// Contexts are per thread, and any thread may read a tensor.
  void make_current() const;
  void compile_requests();

  CUctx_st* context_ = nullptr;
  CUstream_st* stream_ = nullptr;
  int architecture_ = 0;
  /// Page-locked memory that uploads pass through. What is used stays untouched until the next synchronisation.
  std::byte* pinned_ = nullptr;
  size_t pinned_size_ = 0;
  size_t pinned_used_ = 0;
  std::map<std::string, CUfunc_st*> kernels_;
  std::vector<Request> requests_;
  std::map<std::type_index, std::shared_ptr<void>> owned_;
};

}  // namespace tapeline::cuda
