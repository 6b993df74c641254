// Collectives between GPUs. They are queued on the stream like any kernel, so the host does not wait for them.
#include <cuda.h>
#include <tapeline/check.h>
#include <tapeline/cuda_library.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "train/distributed/collectives.h"
#include "train/distributed/nccl_abi.h"

#define DRIVER(name) TAPELINE_IMPORT(driver, name)
#define NCCL(name) TAPELINE_IMPORT(nccl, name)

namespace tapeline::cuda {
namespace {

const Library& nccl() {
  static const Library library(
      "NCCL", kNcclFile,
      [](int status) {
        const char* cause = NCCL(ncclGetLastError).unchecked(nullptr);
        return *cause != '\0' ? cause : NCCL(ncclGetErrorString).unchecked(static_cast<ncclResult_t>(status));
      },
      -1);
  return library;
}

/// Zeros follow the text.
using Text = std::array<char, 512>;

std::vector<Text> gather(Transport& processes, const Text& own) {
  std::vector<Text> all(processes.size());
  processes.all_gather(std::as_bytes(std::span(own)), std::as_writable_bytes(std::span(all)));
  return all;
}

/// If `step` fails in any process, it fails in all. One that went on alone would wait for the others for ever.
void together(Transport& processes, const std::function<void()>& step) {
  Text problem{};
  try {
    step();
  } catch (const Error& error) {
    fmt::format_to_n(problem.data(), problem.size() - 1, "rank {}: {}", processes.rank(), error.what());
  }
  for (const Text& each : gather(processes, problem)) {
    if (each[0] != '\0') throw CollectivesUnavailable(each.data());
  }
}

/// For calls that connect to the other processes, which may then wait in them for ever. So there is no way back.
void or_end_the_job(const std::function<void()>& step) try { step(); } catch (const Error& error) {
  fail<SystemError>("{}; with TAPELINE_NCCL=0 the gradients go through host memory", error.what());
}

/// NCCL takes the GPU of the current context. Gives its place on the host's bus.
Text select_gpu(int index) {
  CUdevice device = 0;
  CUcontext context = nullptr;
  Text place{};
  DRIVER(cuDeviceGet)(&device, index);
  DRIVER(cuDevicePrimaryCtxRetain)(&context, device);
  DRIVER(cuCtxSetCurrent)(context);
  DRIVER(cuDeviceGetPCIBusId)(place.data(), place.size() - 1, device);
  return place;
}

std::shared_ptr<ncclComm> join(Transport& processes, int index) {
  Text gpu{};
  together(processes, [&] { gpu = select_gpu(index); });
  // NCCL would refuse only the processes that share, and leave the others waiting.
  const bool is_shared = std::ranges::count(gather(*processes.on_this_host(), gpu), gpu) > 1;
  ncclUniqueId id{};
  together(processes, [&] {
    const char* setting = std::getenv("TAPELINE_NCCL");
    if (setting != nullptr && std::string_view(setting) == "0") fail("TAPELINE_NCCL is 0");
    if (is_shared) fail("it shares its GPU with another process, which NCCL does not allow");
    nccl().symbol("ncclGetLastError");  // The latest of its functions.
    if (processes.rank() == 0) NCCL(ncclGetUniqueId)(&id);
  });
  processes.broadcast(std::as_writable_bytes(std::span(id.internal)));
  ncclComm_t communicator = nullptr;
  or_end_the_job([&] { NCCL(ncclCommInitRank)(&communicator, processes.size(), id, processes.rank()); });
  // Destroying waits for the other processes, which know nothing of an exception in this one.
  return {communicator, [exceptions = std::uncaught_exceptions()](ncclComm_t used) {
            if (std::uncaught_exceptions() == exceptions) std::ignore = NCCL(ncclCommDestroy).unchecked(used);
          }};
}

size_t size_of(const TensorData& tensor) { return tensor.shape.product() * tapeline::size_of(tensor.dtype); }

Collectives connect(Transport& processes, int index) {
  const std::shared_ptr<ncclComm> communicator = join(processes, index);
  const auto all_gather = [communicator](const KernelCall& call) {
    NCCL(ncclAllGather)
    (call.inputs[0].data, call.outputs[0].data, size_of(call.inputs[0]), ncclUint8, communicator.get(),
     static_cast<CUstream>(call.stream));
  };
  const auto all_to_all = [communicator, count = processes.size()](const KernelCall& call) {
    const size_t part = size_of(call.inputs[0]) / count;
    auto* const sent = static_cast<std::byte*>(call.inputs[0].data);
    auto* const received = static_cast<std::byte*>(call.outputs[0].data);
    auto* const stream = static_cast<CUstream>(call.stream);
    NCCL(ncclGroupStart)();
    for (int peer = 0; peer < count; ++peer) {
      NCCL(ncclSend)(sent + peer * part, part, ncclUint8, peer, communicator.get(), stream);
      NCCL(ncclRecv)(received + peer * part, part, ncclUint8, peer, communicator.get(), stream);
    }
    or_end_the_job([] { NCCL(ncclGroupEnd)(); });
  };
  return {"NCCL", all_gather, all_to_all};
}

[[maybe_unused]] const ConnectDevices& kNccl = device_collectives().add("cuda", connect);

}  // namespace
}  // namespace tapeline::cuda
