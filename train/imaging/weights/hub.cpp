// Pretrained weights from the Hugging Face hub, through the cache that its own client uses.
#include "train/imaging/weights/hub.h"

#include <curl/curl.h>
#include <dlfcn.h>
#include <sha2.h>
#include <sys/file.h>
#include <tapeline/check.h>
#include <tapeline/files.h>
#include <tapeline/pretrained.h>
#include <tapeline/text.h>

#include <cstdlib>

namespace tapeline {
namespace {

namespace fs = std::filesystem;

constexpr const char* kHub = "https://huggingface.co";
constexpr const char* kFileName = "model.safetensors";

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

/// The body at `url`. Throws InputError with the cause if the transfer fails or brings more than `expected_bytes`.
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
  // libcurl's own text can quote an address, of the server or of a proxy, or a part of one that it has misread.
  const bool may_hold_password =
      result != CURLE_HTTP_RETURNED_ERROR &&
      (url.find('@') != std::string::npos || std::string_view(cause.data()).find('@') != std::string::npos);
  if (result != CURLE_OK)
    throw InputError(cause[0] != '\0' && !may_hold_password ? cause.data() : TAPELINE_CURL(curl_easy_strerror)(result));
  return std::move(transfer.body);
}

/// The value of the first variable that has one.
std::string setting(std::initializer_list<const char*> names, const std::string& otherwise = "") {
  for (const char* name : names) {
    if (const char* value = std::getenv(name); value != nullptr && *value != '\0') return value;
  }
  return otherwise;
}

bool is_offline() {
  const std::string value = lower_case(setting({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

/// An address without the name and password that it may hold, for messages.
std::string without_login(std::string url) {
  const size_t scheme = url.find("://"), first = scheme == std::string::npos ? 0 : scheme + 3, sign = url.rfind('@');
  return sign == std::string::npos || sign < first ? url : url.erase(first, sign + 1 - first);
}

std::string url_of(const HubFile& file, std::string endpoint) {
  endpoint.erase(endpoint.find_last_not_of('/') + 1);
  return fmt::format("{}/{}/resolve/main/{}", endpoint, file.repository, kFileName);
}

/// As "models--timm--resnet18.a1_in1k".
std::string folder_name(const HubFile& file) {
  std::string name = file.repository;
  return fmt::format("models--{}", name.replace(name.find('/'), 1, "--"));
}

/// Each way in which the bytes are not the file's.
std::vector<std::string> mismatches(const std::string& bytes, const HubFile& file) {
  std::array<char, SHA256_DIGEST_STRING_LENGTH> hash{};
  SHA256Data(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size(), hash.data());
  std::vector<std::string> found;
  if (std::ssize(bytes) != file.bytes)
    found.push_back(fmt::format("it has {} bytes, not {}", bytes.size(), file.bytes));
  if (hash.data() != file.sha256) found.push_back(fmt::format("its SHA-256 is {}, not {}", hash.data(), file.sha256));
  return found;
}

/// The hub's client names a blob by its hash. Where it cannot make links, it keeps the file in a snapshot instead.
std::optional<fs::path> find_cached(const HubFile& file, const fs::path& blob) {
  std::error_code absent;
  std::vector<fs::path> places = {blob};
  for (const auto& snapshot : fs::directory_iterator(blob.parent_path().parent_path() / "snapshots", absent))
    places.push_back(snapshot.path() / kFileName);
  for (const fs::path& place : places) {
    if (fs::is_regular_file(place, absent) && mismatches(read_file(place), file).empty()) return place;
  }
  return std::nullopt;
}

/// Makes processes that want one file take turns, so that only the first downloads it.
struct DownloadLock {
  explicit DownloadLock(const fs::path& path) : file(std::fopen(path.c_str(), "ae"), std::fclose) {
    if (!file) fail_to_write(path, errno);
    ::flock(::fileno(file.get()), LOCK_EX);
  }

  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file;
};

}  // namespace

HubFile imagenet_file(const std::string& encoder) {
  const std::string repository = fmt::format("timm/{}.a1_in1k", encoder);
  if (encoder == "resnet18")
    return {repository, "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612", 46'807'446};
  if (encoder == "resnet34")
    return {repository, "829a220f9529d2b1ffdc8719d3273463001e0daf411eaf1916865d9db62c0ed2", 87'278'522};
  if (encoder == "resnet50")
    return {repository, "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb", 102'469'840};
  fail<InputError>("there are no ImageNet weights for '{}' (known: resnet18, resnet34, resnet50)", encoder);
}

fs::path hub_cache() {
  const std::string home = setting({"HF_HOME"}, setting({"XDG_CACHE_HOME"}, "~/.cache") + "/huggingface");
  const std::string cache = setting({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home + "/hub");
  return cache.starts_with("~/") ? setting({"HOME"}, ".") + cache.substr(1) : cache;
}

fs::path fetch(const HubFile& file, Monitor& monitor) {
  const fs::path cache = hub_cache();
  fs::path blob = cache / folder_name(file) / "blobs" / file.sha256;
  if (const auto cached = find_cached(file, blob)) return *cached;

  const std::string url = url_of(file, setting({"HF_ENDPOINT"}, kHub));
  try {
    const fs::path locks = cache / ".locks" / folder_name(file);
    create_folder(locks);
    const DownloadLock lock(locks / (file.sha256 + ".lock"));
    if (const auto cached = find_cached(file, blob)) return *cached;
    if (std::error_code ignored; fs::remove(blob, ignored))
      monitor.warning(fmt::format("{} did not have the hash that it is named by, and was removed", blob.string()));
    if (is_offline()) fail<InputError>("HF_HUB_OFFLINE is set");

    monitor.note(fmt::format("Downloading {} to {}", file.repository, cache.string()));
    // The file reaches the disk only once it is known to be whole and right.
    const std::string bytes = download(url, file.bytes, monitor);
    if (const auto wrong = mismatches(bytes, file); !wrong.empty()) throw InputError(join(wrong, ", and "));
    create_folder(blob.parent_path());
    replace_file(blob, bytes);
    return blob;
  } catch (const Error& error) {
    fail<InputError>(
        "{} is not in the cache {}, and could not be fetched from {}: {}. Bring {} from a machine with a network, and "
        "give its path as model.encoder_weights",
        file.repository, cache.string(), without_login(setting({"HF_ENDPOINT"}, kHub)), error.what(),
        url_of(file, kHub));
  }
}

fs::path imagenet_weights(const std::string& encoder, Monitor& monitor) {
  return fetch(imagenet_file(encoder), monitor);
}

}  // namespace tapeline
