// The names of devices, and the registry of their types.

#include <tapeline/backend.h>
#include <tapeline/check.h>

#include <charconv>

namespace tapeline {

Device Device::parse(std::string_view text) {
  const size_t colon = text.find(':');
  Device device{std::string(text.substr(0, colon))};
  if (colon == std::string_view::npos) return device;
  const char* end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data() + colon + 1, end, device.index);
  if (parsed.ec != std::errc() || parsed.ptr != end || device.index < 0) {
    fail<InputError>("'{}' is not a device: write cpu, cuda, cuda:N, xla or xla:N", text);
  }
  return device;
}

std::string to_string(const Device& device) {
  return device == Device{} ? device.type : fmt::format("{}:{}", device.type, device.index);
}

Registry<DeviceType>& device_types() {
  static Registry<DeviceType> registry("device type");
  return registry;
}

}  // namespace tapeline
