#include <tapeline/safetensors.h>

#include <numeric>
#include <sstream>

#include "tests/data/scratch.h"
#include "tests/framework/support.h"

namespace tapeline {
namespace {

std::string encode_safetensors(const TensorFile& file) {
  std::ostringstream stream;
  write_safetensors(stream, file);
  return stream.str();
}

using Safetensors = ScratchTest;

std::string file_with(const std::string& header, const std::string& data) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data;
}

std::string entry(const std::string& dtype, const std::string& shape, const std::string& offsets) {
  return R"({"dtype":")" + dtype + R"(","shape":)" + shape + R"(,"data_offsets":)" + offsets + "}";
}

TEST_F(Safetensors, KeepsNamesOrderValuesAndMetadata) {
  TensorFile file{{{"scalar", full({}, NAN)}, {"größe \"", ones({2, 0})}}, {{"note", "a\nb"}}};
  for (int dtype = 8; dtype >= 0; --dtype) {
    file.tensors.emplace_back("t" + std::to_string(dtype),
                              (arange(6) * 1.5).to(static_cast<DType>(dtype)).reshape({2, 3}).transpose(0, 1));
  }
  save_safetensors(at("a.safetensors"), file);
  const TensorFile loaded = load_safetensors(at("a.safetensors"));
  const auto equal = [](const auto& a, const auto& b) {
    return a.first == b.first && a.second.dtype() == b.second.dtype() && a.second.shape() == b.second.shape() &&
           std::ranges::equal(values(a.second), values(b.second), same);
  };
  expect_all({{"tensors", std::ranges::equal(loaded.tensors, file.tensors, equal)},
              {"metadata", loaded.metadata.at("note") == "a\nb" && loaded.metadata.contains(kChecksumKey)},
              {"find", loaded.find("t3").defined() && !loaded.find("t").defined()},
              {"saving again", encode_safetensors(loaded) == encode_safetensors(file)}});
}

TEST_F(Safetensors, ReadsAFileFromElsewhere) {
  const std::string header =
      R"({"b":)" + entry("BOOL", "[2]", "[2,4]") + R"(,"a":)" + entry("F16", "[1]", "[0,2]") + "}  ";
  const TensorFile file = decode_safetensors(file_with(header, std::string("\x00\x3c\x00\x01", 4)), "file");
  EXPECT_TRUE(file.tensors[0].first == "a" && file.find("a").item() == 1 && values(file.find("b")) == (Values{0, 1}));
}

TEST_F(Safetensors, MetadataMayBeNull) {
  const std::string header = R"({"__metadata__":null,"a":)" + entry("U8", "[1]", "[0,1]") + "}";
  EXPECT_EQ(decode_safetensors(file_with(header, "\x07"), "file").find("a").item(), 7);
}

TEST_F(Safetensors, AnotherWriterMayReorderTheTensorsButNotChangeThem) {
  const auto byte = [](double value) { return full({1}, value).to(DType::UInt8); };
  const std::string own = encode_safetensors({{{"b", byte(2)}, {"a", byte(1)}}, {{"note", "x"}}});
  const auto load_resaved = [](const std::string& checksum, const std::string& note, const std::string& data) {
    const std::string metadata = R"({"tapeline.checksum":")" + checksum + R"(","note":")" + note + "\"}";
    const std::string tensors = R"("a":)" + entry("U8", "[1]", "[0,1]") + R"(,"b":)" + entry("U8", "[1]", "[1,2]");
    return decode_safetensors(file_with(R"({"__metadata__":)" + metadata + "," + tensors + "}", data), "file");
  };
  const std::string checksum = decode_safetensors(own, "own").metadata.at(kChecksumKey);
  EXPECT_EQ(load_resaved(checksum, "x", "\x01\x02").find("b").item(), 2);
  EXPECT_THAT([&] { load_resaved(checksum, "x", "\x02\x01"); }, Refuses("damaged"));
  EXPECT_THAT([&] { load_resaved(checksum, "y", "\x01\x02"); }, Refuses("damaged"));
  EXPECT_EQ(load_resaved("0123456789abcdef", "x", "\x01\x02").find("b").item(), 2);  // From version 0.1.0.
}

TEST_F(Safetensors, NeverLoadsDamagedContent) {
  const std::string good =
      encode_safetensors({{{"weight", vector_of({1, 2, 3})}, {"steps", ones({})}}, {{"step", "12"}}});
  const auto loads = [](const std::string& bytes) {
    try {
      return std::optional(decode_safetensors(bytes, "file"));
    } catch (const InputError&) {
      return std::optional<TensorFile>();
    }
  };
  for (size_t place = 0; place < good.size(); ++place) {
    bool harmless = !loads(good.substr(0, place));
    for (int bit = 0; bit < 8; ++bit) {
      std::string bytes = good;
      bytes[place] = static_cast<char>(bytes[place] ^ 1 << bit);
      // Damage to the checksum's own name shows as a file without one.
      const std::optional<TensorFile> file = loads(bytes);
      harmless = harmless && (!file || !file->metadata.contains(kChecksumKey) || encode_safetensors(*file) == good);
    }
    EXPECT_TRUE(harmless) << place;
  }
}

TEST_F(Safetensors, ExplainsMalformedFiles) {
  const auto with = [&](const std::string& header, const std::string& data = "1234") {
    return [=, this] { load_safetensors(put("bad.safetensors", file_with(header, data))); };
  };
  const auto one = [&](const char* dtype, const char* shape, const char* offsets) {
    return with(R"({"a":)" + entry(dtype, shape, offsets) + "}");
  };
  const std::string word = entry("F32", "[1]", "[0,4]");
  expect_errors<InputError>({{"missing.safetensors", [&] { load_safetensors(root / "missing.safetensors"); }},
                             {"ends inside its header", [&] { load_safetensors(put("short", "abc")); }},
                             {"bad.safetensors", with("{")},
                             {"no JSON object", with("[]")},
                             {"nested too deeply", with(std::string(100000, '['))},
                             {"malformed", with(R"({"a":{}})")},
                             {"malformed", with(R"({"__metadata__":{"a":1}})", "")},
                             {"the dtype F8_E4M3", one("F8_E4M3", "[4]", "[0,4]")},
                             {"does not fit its shape [2]", one("F32", "[2]", "[0,4]")},
                             {"does not fit", one("F32", "[1]", "[4,0]")},
                             {"out of range", one("F32", "[-1]", "[0,4]")},
                             {"shape", one("F32", "1", "[0,4]")},
                             {"bad.safetensors", one("F32", "[1,1,1,1,1,1,1,1,1]", "[0,4]")},
                             {"bad.safetensors", one("U8", "[4294967296,4294967296]", "[0,0]")},
                             {"neither 0 nor 1", one("BOOL", "[4]", "[0,4]")},
                             {"overlaps", with(R"({"a":)" + word + R"(,"b":)" + word + "}")},
                             {"holds 5 bytes", with(R"({"a":)" + word + "}", "12345")}});
}

TEST_F(Safetensors, ALargeStridedTensorIsSavedWhole) {
  std::vector<float> values(size_t{1201} * 2003);
  std::iota(values.begin(), values.end(), 0.0F);
  const Tensor large = Tensor::from(values, {1201, 2003}).transpose(0, 1);
  save_safetensors(at("a"), {{{"large", large}, {"small", ones({})}}});
  EXPECT_TRUE(load_safetensors(at("a")).find("large").to_vector() == large.to_vector());
}

TEST_F(Safetensors, AFailedSaveLeavesTheOldFile) {
  save_safetensors(at("a"), {{{"x", ones({})}}});
  expect_errors({{"'x' is there twice",
                  [&] {
                    save_safetensors(at("a"), {{{"x", zeros({})}, {"x", zeros({})}}});
                  }},
                 {"UTF-8", [&] {
                    save_safetensors(at("a"), {{}, {{"folder", "gr\xf6\xdf"}}});
                  }}});
  expect_errors<SystemError>({{"no folder", [&] { save_safetensors(root / "no folder" / "a", {}); }}});
  EXPECT_EQ(load_safetensors(at("a")).find("x").item(), 1);
}

}  // namespace
}  // namespace tapeline
