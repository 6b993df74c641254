#include "train/imaging/weights/download.h"

#include <curl/curl.h>
#include <dlfcn.h>
#include <tapeline/check.h>

#include <array>
#include <cstdlib>
#include <memory>

namespace tapeline {
namespace {

/// libcurl is loaded on first use. Linked, its thirty libraries would slow down the start of every command.
void* curl_symbol(const char* name) {
  static void* const library = ::dlopen("libcurl.so.4", RTLD_NOW | RTLD_LOCAL);
  void* symbol = library != nullptr ? ::dlsym(library, name) : nullptr;
  if (symbol == nullptr) fail<InputError>("libcurl.so.4 is not installed");
  return symbol;
}

#define TAPELINE_CURL(name) reinterpret_cast<decltype(&(name))>(curl_symbol(#name))

struct Transfer {
  Monitor* monitor;
  int64_t expected_bytes;
  std::string body;
  /// An exception must not pass through libcurl.
  std::exception_ptr error;
};

size_t receive(char* bytes, size_t /*size*/, size_t count, void* context) {
  Transfer& transfer = *static_cast<Transfer*>(context);
  try {
    if (transfer.body.size() + count > static_cast<size_t>(transfer.expected_bytes))
      fail<InputError>("it has more than the expected {} bytes", transfer.expected_bytes);
    transfer.body.append(bytes, count);
    transfer.monitor->downloaded(std::ssize(transfer.body), transfer.expected_bytes);
    return count;
  } catch (...) {
    transfer.error = std::current_exception();
    return 0;
  }
}

/// The seconds for which a server may be silent.
long timeout() {
  const char* given = std::getenv("HF_HUB_DOWNLOAD_TIMEOUT");
  const long seconds = given != nullptr ? std::strtol(given, nullptr, 10) : 0;
  return seconds > 0 ? seconds : 10;
}

}  // namespace

std::string download(const std::string& url, int64_t expected_bytes, Monitor& monitor) {
  const std::unique_ptr<CURL, void (*)(CURL*)> curl(TAPELINE_CURL(curl_easy_init)(), TAPELINE_CURL(curl_easy_cleanup));
  if (!curl) fail<InputError>("libcurl could not start");
  const auto set = [&](CURLoption option, auto value) { TAPELINE_CURL(curl_easy_setopt)(curl.get(), option, value); };
  Transfer transfer{&monitor, expected_bytes};
  transfer.body.reserve(expected_bytes);
  std::array<char, CURL_ERROR_SIZE> cause{};
  set(CURLOPT_URL, url.c_str());
  set(CURLOPT_USERAGENT, "tapeline");
  set(CURLOPT_FOLLOWLOCATION, 1L);
  set(CURLOPT_MAXREDIRS, 10L);
  set(CURLOPT_FAILONERROR, 1L);
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_CONNECTTIMEOUT, timeout());
  set(CURLOPT_LOW_SPEED_TIME, timeout());
  set(CURLOPT_LOW_SPEED_LIMIT, 1L);
  set(CURLOPT_ERRORBUFFER, cause.data());
  set(CURLOPT_WRITEFUNCTION, &receive);
  set(CURLOPT_WRITEDATA, &transfer);
  // Where Python's clients find the certificate of an institution's proxy. A later name overrides an earlier one.
  for (const char* name : {"SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"}) {
    if (const char* file = std::getenv(name); file != nullptr && *file != '\0') set(CURLOPT_CAINFO, file);
  }
  const CURLcode result = TAPELINE_CURL(curl_easy_perform)(curl.get());
  if (transfer.error) std::rethrow_exception(transfer.error);
  if (result != CURLE_OK) throw InputError(cause[0] != '\0' ? cause.data() : TAPELINE_CURL(curl_easy_strerror)(result));
  return std::move(transfer.body);
}

}  // namespace tapeline
