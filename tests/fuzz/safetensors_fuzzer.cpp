#include <tapeline/error.h>
#include <tapeline/safetensors.h>

#include <cstdlib>
#include <sstream>

namespace {

/// What loads must survive being saved and loaded again.
void check(std::string_view bytes) {
  tapeline::TensorFile file;
  try {
    file = tapeline::decode_safetensors(bytes, "input");
  } catch (const tapeline::InputError&) {
    return;
  }
  std::ostringstream copy;
  tapeline::write_safetensors(copy, file);
  const tapeline::TensorFile again = tapeline::decode_safetensors(copy.str(), "copy");
  if (again.tensors.size() != file.tensors.size()) std::abort();
  for (const auto& [name, tensor] : file.tensors) {
    if (again.find(name).shape() != tensor.shape() || again.find(name).dtype() != tensor.dtype()) std::abort();
  }
}

void check_parts(const std::string& header, std::string_view data) {
  const uint64_t length = header.size();
  check(std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + std::string(data));
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  check(bytes);
  // Mutations seldom keep a length or a whole entry right, so the input is also tried as a header, and as a shape.
  const size_t split = std::min(bytes.find('|'), size);
  const std::string text(bytes.substr(0, split));
  const std::string_view values = bytes.substr(std::min(split + 1, size));
  check_parts(text, values);
  check_parts(
      R"({"a":{"dtype":"I16","data_offsets":[0,)" + std::to_string(values.size()) + R"(],"shape":[)" + text + "]}}",
      values);
  return 0;
}
