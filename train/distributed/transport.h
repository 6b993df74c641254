#pragma once

#include <cstddef>
#include <memory>
#include <span>

namespace tapeline {

/// Moves bytes between processes. Every process makes the same calls, in the same order and with the same sizes.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  /// Among the first `count` processes. The others get null.
  virtual std::unique_ptr<Transport> first(int count) = 0;
  /// Among the processes that share this one's host.
  virtual std::unique_ptr<Transport> on_this_host() = 0;

  /// From rank 0.
  virtual void broadcast(std::span<std::byte> bytes) = 0;
  /// `all` receives each rank's `own`, in order of rank.
  virtual void all_gather(std::span<const std::byte> own, std::span<std::byte> all) = 0;
  /// Both are cut into one part for each rank: part r of `sent` goes to rank r, and part r of `received` comes from it.
  virtual void all_to_all(std::span<const std::byte> sent, std::span<std::byte> received) = 0;
};

/// The entry point of the MPI module, which starts MPI and gives all its processes. MPI ends with this process, unless
/// `*failed` is set by then: an exit without MPI_Finalize makes the launcher end the others, which would hang.
using StartMpi = Transport* (*)(const bool* failed);
inline constexpr const char* kStartMpiSymbol = "tapeline_start_mpi";

}  // namespace tapeline
