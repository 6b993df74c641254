#pragma once

#include <string>

#pragma GCC visibility push(default)

// Calls NVIDIA's libraries without linking to them, so that the program starts where they are missing. Only a build
// with CUDA has these.
namespace tapeline::cuda {

/// It is looked for on the loader's path, and then where the toolkit, conda and pip install.
class Library {
 public:
  Library(std::string title, const std::string& file, const char* (*describe)(int status), int out_of_memory_status);

  void* symbol(const char* name) const;
  /// Throws a SystemError unless the status is 0, which means success in all of them.
  void check(int status, const char* function) const;

 private:
  std::string title_;
  void* handle_ = nullptr;
  const char* (*describe_)(int);
  int out_of_memory_status_;
};

const Library& driver();
inline constexpr const char* kNcclFile = "libnccl.so.2";

template <class Signature>
class Function;

/// A library's function. Calling it checks its status.
template <class Result, class... Parameters>
class Function<Result(Parameters...)> {
 public:
  Function(const Library& library, const char* name)
      : library_(library), name_(name), address_(reinterpret_cast<decltype(address_)>(library.symbol(name))) {}

  void operator()(Parameters... arguments) const { library_.check(address_(arguments...), name_); }
  [[nodiscard]] Result unchecked(Parameters... arguments) const { return address_(arguments...); }

 private:
  const Library& library_;
  const char* name_;
  Result (*address_)(Parameters...);
};

}  // namespace tapeline::cuda

#pragma GCC visibility pop

#define TAPELINE_QUOTED(name) #name
/// The Function that NVIDIA's header declares as `name`, which may be a macro for a later version such as name_v2.
#define TAPELINE_IMPORT(library, name)                                                                  \
  [] {                                                                                                  \
    static const ::tapeline::cuda::Function<decltype(name)> function(library(), TAPELINE_QUOTED(name)); \
    return function;                                                                                    \
  }()
