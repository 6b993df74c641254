#pragma once

#include <stdexcept>

#pragma GCC visibility push(default)

namespace tapeline {

/// Base of everything that tapeline throws. Thrown itself for a call that cannot work, such as mismatched shapes.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A wrong command line, config or input file.
class InputError : public Error {
 public:
  using Error::Error;
};

/// The machine failed: disk, memory, a device or another process.
class SystemError : public Error {
 public:
  using Error::Error;
};

}  // namespace tapeline

#pragma GCC visibility pop
