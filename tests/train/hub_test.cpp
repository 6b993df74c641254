// Downloads, from a server of the test's own on the loopback interface.
#include "train/imaging/weights/hub.h"

#include <arpa/inet.h>
#include <fmt/core.h>
#include <sys/socket.h>
#include <unistd.h>

#include <atomic>
#include <future>
#include <thread>

#include "tests/train/project.h"

namespace tapeline {
namespace {

using testing::HasSubstr;
using testing::IsEmpty;

// The example of FIPS 180-2.
const HubFile kFile = {"team/net", "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad", 3};

std::string response(const std::string& body, size_t length, const std::string& status = "200 OK") {
  return fmt::format("HTTP/1.1 {}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{}", status, length, body);
}

/// Sends a request for kFile on to /stored, as the hub does, and answers that with `reply`.
class Server {
 public:
  explicit Server(std::string reply) : reply_(std::move(reply)), socket_(::socket(AF_INET, SOCK_STREAM, 0)) {
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    if (::bind(socket_, generic, size) != 0 || ::listen(socket_, 8) != 0 || ::getsockname(socket_, generic, &size) != 0)
      throw SystemError("cannot listen");
    ::setenv("HF_ENDPOINT", fmt::format("http://127.0.0.1:{}/", ntohs(address.sin_port)).c_str(), 1);
    thread_ = std::thread([this] {
      for (int client = 0; (client = ::accept(socket_, nullptr, nullptr)) >= 0; ::close(client)) answer(client);
    });
  }
  ~Server() {
    ::shutdown(socket_, SHUT_RDWR);
    thread_.join();
    ::close(socket_);
  }
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;

  std::atomic<int> downloads = 0;

 private:
  void answer(int client) {
    std::string request;
    for (char byte = 0; !request.ends_with("\r\n\r\n") && ::read(client, &byte, 1) == 1;) request += byte;
    std::string text = response("", 0, "404 Not Found");
    if (request.starts_with("GET /team/net/resolve/main/model.safetensors ")) {
      text = response("", 0, "302 Found\r\nLocation: /stored");
    } else if (request.starts_with("GET /stored ")) {
      ++downloads;
      text = reply_;
    }
    ::send(client, text.data(), text.size(), MSG_NOSIGNAL);
  }

  std::string reply_;
  int socket_;
  std::thread thread_;
};

class Hub : public Project {
 protected:
  Hub() {
    for (const char* name : {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"})
      ::unsetenv(name);
    ::setenv("HF_HOME", root.c_str(), 1);
    ::setenv("HF_ENDPOINT", "file:///nowhere", 1);
    ::setenv("no_proxy", "*", 1);
  }

  std::vector<fs::path> cached_files() const {
    std::vector<fs::path> files;
    for (const auto& entry : fs::recursive_directory_iterator(root / "hub")) {
      if (entry.is_regular_file() && entry.file_size() > 0) files.push_back(entry.path());
    }
    return files;
  }

  const std::string blob = "hub/models--team--net/blobs/" + kFile.sha256;
};

TEST_F(Hub, DownloadsOnceForAllWhoAsk) {
  struct Progress : Monitor {
    void downloaded(int64_t done, int64_t total) override { finished += done == 3 && total == 3 ? 1 : 0; }
    std::atomic<int> finished = 0;
  } progress;
  const Server server(response("abc", 3));
  std::array<std::future<fs::path>, 4> fetches;
  for (auto& one : fetches) one = std::async(std::launch::async, [&] { return fetch(kFile, progress); });
  for (auto& one : fetches) EXPECT_EQ(one.get(), root / blob);
  ::setenv("HF_HUB_OFFLINE", "1", 1);
  EXPECT_EQ(read_file(fetch(kFile, progress)), "abc");
  EXPECT_EQ(server.downloads, 1);
  EXPECT_EQ(progress.finished, 1);
}

TEST_F(Hub, RefusesAWrongDownloadAndKeepsNothingOfIt) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {response("ab", 3), "remaining"},
      {response("ab", 2), "it has 2 bytes, not 3, and its SHA-256 is"},
      {response("abd", 3), ", not " + kFile.sha256},
      {response("abcd", 4), "more than the expected 3 bytes"},
      {response("abc", 3, "503 Busy"), "503"}};
  for (const auto& [reply, cause] : cases) {
    const Server server(reply);
    EXPECT_THAT([&] { fetch(kFile, recorder); },
                Refuses(cause, "Bring https://huggingface.co/team/net/resolve/main/model.safetensors"));
    EXPECT_THAT(cached_files(), IsEmpty());
  }
}

TEST_F(Hub, KeepsAMirrorsPasswordOutOfItsMessages) {
  const Server server(response("abc", 3, "503 Busy"));
  const std::string address = std::string(std::getenv("HF_ENDPOINT")).substr(std::strlen("http://"));
  ::setenv("HF_ENDPOINT", ("http://me:secret@" + address).c_str(), 1);
  EXPECT_THAT([&] { fetch(kFile, recorder); },
              testing::ThrowsMessage<InputError>(
                  testing::AllOf(HasSubstr(address), HasSubstr("503"), testing::Not(HasSubstr("secret")))));
}

TEST_F(Hub, ReplacesADamagedFileInTheCache) {
  put(blob, "abx");
  const Server server(response("abc", 3));
  EXPECT_EQ(read_file(fetch(kFile, recorder)), "abc");
  EXPECT_THAT(recorder.warnings, HasSubstr("was removed"));
}

TEST_F(Hub, OfflineUsesOnlyWhatAnyClientHasCached) {
  const Server server(response("abc", 3));
  ::setenv("HF_HUB_OFFLINE", "True", 1);
  put("hub/models--team--net/snapshots/old/model.safetensors", "old");
  EXPECT_THAT([&] { fetch(kFile, recorder); }, Refuses("HF_HUB_OFFLINE", "model.encoder_weights"));
  const fs::path snapshot = put("hub/models--team--net/snapshots/new/model.safetensors", "abc");
  EXPECT_EQ(fetch(kFile, recorder), snapshot);
  EXPECT_EQ(server.downloads, 0);
}

TEST_F(Hub, FindsTheCacheAsTheHubsClientDoes) {
  ::setenv("XDG_CACHE_HOME", "/xdg", 1);
  EXPECT_EQ(hub_cache(), root / "hub");
  ::unsetenv("HF_HOME");
  EXPECT_EQ(hub_cache(), "/xdg/huggingface/hub");
  ::unsetenv("XDG_CACHE_HOME");
  const fs::path home = std::getenv("HOME") != nullptr ? std::getenv("HOME") : ".";
  EXPECT_EQ(hub_cache(), home / ".cache/huggingface/hub");
  ::setenv("HF_HUB_CACHE", "~/weights", 1);
  EXPECT_EQ(hub_cache(), home / "weights");
}

TEST_F(Hub, ACommandWithoutANetworkSaysWhichFileToBring) {
  put("config.yaml",
      "model: {type: resnet_unet, encoder: resnet34, encoder_weights: imagenet}\ndata: {train: {images: images, "
      "targets: masks}}");
  const Exit exit = command({"check", "config.yaml"});
  EXPECT_EQ(exit.status, 2);
  EXPECT_THAT(exit.err, HasSubstr("Bring https://huggingface.co/timm/resnet34.a1_in1k/resolve/main/model.safetensors"));
}

}  // namespace
}  // namespace tapeline
