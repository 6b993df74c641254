#include <tapeline/check.h>
#include <tapeline/files.h>
#include <tapeline/safetensors.h>
#include <xxhash.h>
#include <nlohmann/json.hpp>

#include <bit>
#include <cstring>
#include <memory>
#include <ostream>

namespace tapeline {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

using Json = nlohmann::json;

constexpr std::array<std::string_view, 9> kDTypeNames{"BOOL", "U8", "I16", "I32", "I64", "F16", "BF16", "F32", "F64"};
constexpr const char* kMetadataKey = "__metadata__";
constexpr std::string_view kChecksumStart = "xxh3:";
constexpr uint64_t kMaxHeaderBytes = 100'000'000;
constexpr size_t kLengthBytes = sizeof(uint64_t);

std::string text_of(const Json& header) {
  try {
    return header.dump();
  } catch (const Json::type_error& error) {
    fail<InputError>("safetensors: names and metadata must be UTF-8 ({})", error.what());
  }
}

/// XXH3 of bytes that come in pieces.
class Hash {
 public:
  explicit Hash(uint64_t seed = 0) {
    if (!state_) throw std::bad_alloc();
    XXH3_64bits_reset_withSeed(state_.get(), seed);
  }

  Hash& add(std::string_view data) {
    XXH3_64bits_update(state_.get(), data.data(), data.size());
    return *this;
  }
  uint64_t value() const { return XXH3_64bits_digest(state_.get()); }

 private:
  std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> state_{XXH3_createState(), XXH3_freeState};
};

/// Covers every name, dtype, shape, value and metadata entry, but not the order of the tensors, which other writers
/// change: each tensor's hash takes the place of its offsets in the header.
std::string checksum_of(Json header, const std::map<std::string, uint64_t>& hashes) {
  header[kMetadataKey].erase(kChecksumKey);
  for (const auto& [name, hash] : hashes) header[name]["data_offsets"] = hash;
  return fmt::format("{}{:016x}", kChecksumStart, Hash().add(text_of(header)).value());
}

/// That of version 0.1.0, over the header and the data as they lie in the file.
std::string ordered_checksum_of(Json header, std::string_view data) {
  header[kMetadataKey].erase(kChecksumKey);
  return fmt::format("{:016x}", Hash(Hash().add(text_of(header)).value()).add(data).value());
}

/// Views of about a MiB each, since writing one copies it twice.
std::vector<Tensor> pieces_of(const Tensor& tensor) {
  constexpr int64_t kPieceValues = 1 << 18;
  if (tensor.numel() <= kPieceValues) return {tensor};
  const int64_t rows = tensor.size(0), step = std::max<int64_t>(1, kPieceValues / (tensor.numel() / rows));
  std::vector<Tensor> pieces;
  for (int64_t row = 0; row < rows; row += step) pieces.push_back(tensor.slice(0, row, std::min(row + step, rows)));
  return pieces;
}

struct Entry {
  std::string name;
  DType dtype;
  Shape shape;
  uint64_t begin;
  uint64_t end;
};

uint64_t natural_number(const Json& value) {
  if (!value.is_number_unsigned() || value.get<uint64_t>() >= uint64_t{1} << 56)
    fail("a size or offset is out of range");
  return value.get<uint64_t>();
}

Entry parse_entry(const std::string& name, const Json& description) {
  const auto dtype_name = description.at("dtype").get<std::string>();
  const auto* dtype = std::ranges::find(kDTypeNames, dtype_name);
  if (dtype == kDTypeNames.end()) fail("'{}' has the dtype {}, which tapeline lacks", name, dtype_name);
  const Json& offsets = description.at("data_offsets");
  Entry entry{name,
              static_cast<DType>(dtype - kDTypeNames.begin()),
              {},
              natural_number(offsets.at(0)),
              natural_number(offsets.at(1))};
  if (!description.at("shape").is_array()) fail("the shape of '{}' is no list", name);
  for (const Json& size : description.at("shape")) entry.shape.push_back(static_cast<int64_t>(natural_number(size)));
  const uint64_t bytes = entry.end - entry.begin;
  if (entry.end < entry.begin || bytes % size_of(entry.dtype) != 0 ||
      bytes / size_of(entry.dtype) != entry.shape.product()) {
    fail("the data of '{}' does not fit its shape {}", name, to_string(entry.shape));
  }
  return entry;
}

bool matches(const std::string& checksum, const Json& header, std::string_view header_text,
             const std::vector<Entry>& entries, std::string_view data) {
  if (!checksum.starts_with(kChecksumStart)) {
    // Another writer has lost the order that this checksum needs. Only tapeline starts an entry with its offsets.
    const bool was_saved_again = !entries.empty() && header_text.find(R"({"data_offsets":[)") == std::string_view::npos;
    return was_saved_again || checksum == ordered_checksum_of(header, data);
  }
  std::map<std::string, uint64_t> hashes;
  for (const Entry& entry : entries)
    hashes[entry.name] = Hash().add(data.substr(entry.begin, entry.end - entry.begin)).value();
  return checksum == checksum_of(header, hashes);
}

TensorFile decode(std::string_view bytes) {
  uint64_t length = 0;
  if (bytes.size() >= kLengthBytes) std::memcpy(&length, bytes.data(), kLengthBytes);
  if (bytes.size() < kLengthBytes || length > bytes.size() - kLengthBytes) fail("it ends inside its header");
  if (length > kMaxHeaderBytes) fail("its header is larger than {} bytes", kMaxHeaderBytes);
  const Json header = Json::parse(bytes.substr(kLengthBytes, length), [](int depth, auto, auto&) {
    if (depth > 4) fail("its header is nested too deeply");
    return true;
  });
  if (!header.is_object()) fail("its header is no JSON object");
  const std::string_view data = bytes.substr(kLengthBytes + length);

  TensorFile file;
  std::vector<Entry> entries;
  for (const auto& item : header.items()) {
    if (item.key() == kMetadataKey) {
      if (!item.value().is_null()) item.value().get_to(file.metadata);
    } else {
      entries.push_back(parse_entry(item.key(), item.value()));
    }
  }
  std::ranges::stable_sort(entries, {}, [](const Entry& entry) { return std::pair(entry.begin, entry.end); });
  uint64_t position = 0;
  for (const Entry& entry : entries) {
    if (entry.begin != position) fail("the data of '{}' overlaps another tensor's, or leaves a gap", entry.name);
    position = entry.end;
  }
  if (position != data.size()) fail("it holds {} bytes of data, and its header describes {}", data.size(), position);
  if (const auto stated = file.metadata.find(kChecksumKey);
      stated != file.metadata.end() &&
      !matches(stated->second, header, bytes.substr(kLengthBytes, length), entries, data)) {
    fail("it is damaged: its checksum is wrong. If it was changed on purpose, drop {} from its metadata", kChecksumKey);
  }
  for (const Entry& entry : entries) {
    const auto values = std::as_bytes(std::span(data.substr(entry.begin, entry.end - entry.begin)));
    if (entry.dtype == DType::Bool && std::ranges::any_of(values, [](std::byte value) { return value > std::byte{1}; }))
      fail("a value of '{}' is neither 0 nor 1", entry.name);
    file.tensors.emplace_back(entry.name, Tensor::from_bytes(values, entry.shape, entry.dtype));
  }
  return file;
}

}  // namespace

Tensor TensorFile::find(std::string_view name) const {
  const auto found = std::ranges::find(tensors, name, &NamedTensors::value_type::first);
  return found == tensors.end() ? Tensor() : found->second;
}

void write_safetensors(std::ostream& stream, const TensorFile& file) {
  Json header{{kMetadataKey, file.metadata}};
  size_t data_bytes = 0;
  for (const auto& [name, tensor] : file.tensors) {
    TAPELINE_CHECK(!header.contains(name), "save_safetensors: the name '{}' is there twice", name);
    const size_t begin = std::exchange(data_bytes, data_bytes + tensor.numel() * size_of(tensor.dtype()));
    header[name] = {{"dtype", kDTypeNames[static_cast<int>(tensor.dtype())]},
                    {"shape", std::vector<int64_t>(tensor.shape().begin(), tensor.shape().end())},
                    {"data_offsets", {begin, data_bytes}}};
  }
  std::map<std::string, uint64_t> hashes;
  const auto write_header = [&] {
    header[kMetadataKey][kChecksumKey] = checksum_of(header, hashes);
    std::string text = header.dump();
    const uint64_t length = (text.size() + 7) / 8 * 8;
    text.resize(length, ' ');
    stream.seekp(0).write(reinterpret_cast<const char*>(&length), kLengthBytes) << text;
  };
  // Checksums all have one length, so the final header fits where this one goes.
  write_header();
  for (const auto& entry : file.tensors) {
    Hash hash;
    for (const Tensor& piece : pieces_of(entry.second.detach())) {
      std::string bytes(piece.numel() * size_of(piece.dtype()), 0);
      piece.read_bytes(std::as_writable_bytes(std::span(bytes)));
      hash.add(bytes);
      stream << bytes;
    }
    hashes[entry.first] = hash.value();
  }
  write_header();
}

TensorFile decode_safetensors(std::string_view bytes, const std::string& origin) {
  try {
    return decode(bytes);
  } catch (const SystemError&) {
    throw;
  } catch (const Error& error) {
    fail<InputError>("{}: cannot be read as safetensors, the format of models and weights: {}", origin, error.what());
  } catch (const Json::exception& error) {
    fail<InputError>("{}: cannot be read as safetensors: its header is malformed ({})", origin, error.what());
  }
}

void save_safetensors(const std::filesystem::path& path, const TensorFile& file) {
  replace_file_by_stream(path, [&](std::ostream& stream) { write_safetensors(stream, file); });
}

TensorFile load_safetensors(const std::filesystem::path& path) {
  return decode_safetensors(read_file(path), path.string());
}

}  // namespace tapeline
