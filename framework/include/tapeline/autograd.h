#pragma once

#pragma GCC visibility push(default)

namespace tapeline {

/// Whether ops on this thread are recorded on the tape.
bool grad_enabled();

/// Keeps this thread's ops off the tape until the end of the scope.
class NoGradScope {
 public:
  NoGradScope();
  ~NoGradScope();
  NoGradScope(const NoGradScope&) = delete;
  NoGradScope& operator=(const NoGradScope&) = delete;

 private:
  bool outer_;
};

}  // namespace tapeline

#pragma GCC visibility pop
