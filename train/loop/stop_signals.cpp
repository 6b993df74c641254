#include "train/loop/stop_signals.h"

#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <ctime>
#include <mutex>

namespace tapeline {
namespace {

std::atomic<int> first_signal = 0;
/// When the first SIGINT or SIGTERM came.
std::atomic<int64_t> first_milliseconds = 0;

std::mutex holders_mutex;
int holders = 0;
std::array<struct sigaction, kStopSignals.size()> outer_actions;

bool can_force(int signal) { return signal == SIGINT || signal == SIGTERM; }

void note_signal(int signal) {
  int none = 0;
  first_signal.compare_exchange_strong(none, signal);
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  const int64_t milliseconds = now.tv_sec * int64_t{1000} + now.tv_nsec / 1'000'000;
  int64_t first = 0;
  // Launchers and `timeout` deliver one request twice.
  if (can_force(signal) && !first_milliseconds.compare_exchange_strong(first, milliseconds) &&
      milliseconds - first >= 1000) {
    end_by_signal(signal);
  }
}

}  // namespace

void end_by_signal(int signal) {
  sigset_t all;
  sigfillset(&all);
  std::signal(signal, SIG_DFL);
  std::raise(signal);
  pthread_sigmask(SIG_UNBLOCK, &all, nullptr);
  _exit(128 + signal);
}

StopSignals::StopSignals() {
  const std::scoped_lock lock(holders_mutex);
  if (holders++ > 0) return;
  first_signal = 0;
  first_milliseconds = 0;
  struct sigaction action {};
  action.sa_handler = note_signal;
  action.sa_flags = SA_RESTART;
  for (size_t index = 0; index < kStopSignals.size(); ++index) {
    const int signal = kStopSignals[index];
    sigaction(signal, nullptr, &outer_actions[index]);
    const auto outer = outer_actions[index].sa_handler;
    if (can_force(signal) || outer == SIG_DFL || outer == end_by_signal) sigaction(signal, &action, nullptr);
  }
}

StopSignals::~StopSignals() {
  const std::scoped_lock lock(holders_mutex);
  if (--holders > 0) return;
  for (size_t index = 0; index < kStopSignals.size(); ++index)
    sigaction(kStopSignals[index], &outer_actions[index], nullptr);
}

int StopSignals::received() const { return first_signal; }

}  // namespace tapeline
