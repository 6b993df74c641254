#pragma once

#include <tapeline/monitor.h>

namespace tapeline {

/// The body at `url`, which should have `expected_bytes`. Throws InputError with the cause if the transfer fails or
/// brings more than that.
std::string download(const std::string& url, int64_t expected_bytes, Monitor& monitor);

}  // namespace tapeline
