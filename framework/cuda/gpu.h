#pragma once

#include <tapeline/runtime.h>

#include <map>
#include <typeindex>

struct CUctx_st;
struct CUevent_st;
struct CUfunc_st;
struct CUstream_st;

namespace tapeline::cuda {

/// One GPU, with a stream that computes and one that uploads. Like its engine it lasts as long as the process, so it
/// hands nothing back to the driver.
class Gpu : public Runtime {
 public:
  explicit Gpu(int index);

  void* allocate(int64_t bytes) override;
  void release(void* memory) override;
  void upload(void* target, std::span<const std::byte> source) override { upload_after(mark(), target, source); }
  void download(std::span<std::byte> target, const void* source) override { download_after(mark(), target, source); }
  void fill(void* target, int64_t bytes, std::byte value) override;
  void synchronize() override;
  int64_t mark() override;
  void upload_after(int64_t mark, void* target, std::span<const std::byte> source) override;
  void download_after(int64_t mark, std::span<std::byte> target, const void* source) override;
  bool captures() const override;
  std::function<void()> capture(const std::function<void()>& launch) override;
  bool streams(const Op& op) const override;
  bool stages_inputs() const override { return true; }
  std::unique_ptr<Launcher> prepare(const FusedStep& step) override;
  std::unique_ptr<WaveLauncher> prepare_wave(const Wave& wave) override;
  void begin_plan() override;

  CUstream_st* stream() const { return stream_; }
  /// As 90 for sm_90.
  int architecture() const { return architecture_; }
  /// What cuDNN and cuBLAS get for a dtype. They have no bfloat16 before Ampere.
  DType library_dtype(DType dtype) const {
    return dtype == DType::BFloat16 && architecture_ < 80 ? DType::Float32 : dtype;
  }

  /// Gives the place of the kernel `KERNEL(name, ...) rest`, which is filled in before the next plan runs. Starting
  /// NVRTC costs more than a kernel, so all that were asked for until then are compiled together.
  CUfunc_st* const& request(const std::string& name, const std::string& rest, const std::string& includes = {});
  /// Takes one request back. A kernel that nobody wants any more is not compiled.
  void withdraw(CUfunc_st* const& place);
  void launch(CUfunc_st* kernel, int64_t blocks, int threads, std::span<uint64_t> words);

  /// A copy on the device, in memory of its own.
  std::shared_ptr<void> constant(std::span<const std::byte> bytes);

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
    int users = 1;
  };

  /// Page-locked memory that an upload passes through.
  struct Staging {
    void* memory = nullptr;
    CUevent_st* emptied = nullptr;
  };

  /// Contexts are per thread, and any thread may read a tensor.
  void make_current() const;
  void compile_requests();
  /// An event is used again for a later mark, and waiting for that is as safe.
  CUevent_st* event_of(int64_t mark) const { return events_[mark % events_.size()]; }
  /// One that no upload is using.
  Staging free_staging(size_t bytes);

  CUctx_st* context_ = nullptr;
  CUstream_st* stream_ = nullptr;
  CUstream_st* upload_stream_ = nullptr;
  int architecture_ = 0;
  std::array<CUevent_st*, 256> events_{};
  int64_t marks_ = 0;
  /// By size, and of one size, in the order of their last use.
  std::multimap<size_t, Staging> staging_;
  size_t staging_bytes_ = 0;
  std::map<std::string, CUfunc_st*> kernels_;
  std::vector<Request> requests_;
  std::map<std::type_index, std::shared_ptr<void>> owned_;
};

}  // namespace tapeline::cuda
