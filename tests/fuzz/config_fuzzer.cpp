#include <tapeline/error.h>
#include <tapeline/imaging_config.h>

#include <cstdlib>
#include <sstream>

namespace {

/// Whatever is accepted must print as text that reads back the same.
void check(const std::string& yaml, const std::vector<std::string>& overrides) {
  std::string resolved;
  try {
    resolved = tapeline::to_yaml(tapeline::parse_config(yaml, "/fuzz/config.yaml", overrides));
  } catch (const tapeline::InputError&) {
    return;
  }
  if (tapeline::to_yaml(tapeline::parse_config(resolved, "/fuzz/config.yaml")) != resolved) std::abort();
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const std::string least = "data:\n  train: {images: a, targets: b}\n";
  static const auto settings = tapeline::flatten(tapeline::parse_config(least, "config.yaml"));
  const std::string text(reinterpret_cast<const char*>(data), size);
  if (size == 0 || text.find("extends") != std::string::npos) return 0;  // It would read other files.
  check(least + text, {});
  std::vector<std::string> overrides;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) overrides.push_back(line);
  check(least, overrides);
  // The first byte picks a key, or its section, for the rest to be the value of.
  const std::string key = std::next(settings.begin(), data[0] / 2 % std::ssize(settings))->first;
  check(least, {key.substr(0, data[0] % 2 == 0 ? key.size() : key.rfind('.')) + "=" + text.substr(1)});
  return 0;
}
