#include <tapeline/random.h>
#include <tiffio.h>
#include <zlib.h>

#include <cmath>
#include <cstring>

#include "tests/data/fixtures.h"

namespace tapeline {
namespace {

using namespace std::string_literals;
using testing::ElementsAre;
using testing::ElementsAreArray;

class Images : public ScratchTest {
 protected:
  Image round_trip(const std::string& name, const Image& image, bool keep_palette = false) {
    write_image(at(name), image);
    return read_image(at(name), {image.size.size(), keep_palette});
  }

  auto reading(const std::string& name, const std::string& bytes, int dims = 2) {
    return [file = put(name, bytes), dims] { read_image(file, {dims}); };
  }

  /// Grey 8-bit pages in which every pixel is the page's number. `edit` sets further tags.
  std::filesystem::path tiff_pages(int pages, const std::function<void(TIFF*, int)>& edit) {
    TIFF* tiff = TIFFOpen(at("a.tif").c_str(), "w");
    for (int page = 0; page < pages; ++page) {
      for (const int tag : {TIFFTAG_IMAGEWIDTH, TIFFTAG_IMAGELENGTH, TIFFTAG_PHOTOMETRIC}) TIFFSetField(tiff, tag, 1);
      TIFFSetField(tiff, TIFFTAG_BITSPERSAMPLE, 8);
      edit(tiff, page);
      std::vector<uint8_t> pixels(TIFFStripSize(tiff), page);
      TIFFWriteEncodedStrip(tiff, 0, pixels.data(), std::ssize(pixels));
      TIFFWriteDirectory(tiff);
    }
    TIFFClose(tiff);
    return at("a.tif");
  }
};

std::string big_endian(uint32_t value) { return {char(value >> 24), char(value >> 16), char(value >> 8), char(value)}; }

std::string chunk(const std::string& body) {
  return big_endian(body.size() - 4) + body +
         big_endian(crc32(0, reinterpret_cast<const Bytef*>(body.data()), body.size()));
}

std::string exif(char orientation) {
  return "MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0"s + orientation + "\0\0\0\0\0\0"s;
}

TEST_F(Images, EveryFormatKeepsItsValuesAndType) {
  const std::vector<std::pair<std::string, Image>> cases = {
      {"a.png", ramp({5, 7})},
      {"a.png", ramp({5, 7}, 3, SampleType::UInt16, 60001)},
      {"a.png", row_of({1, 0, 0, 1, 1, 1, 0, 1, 0, 1, 1}, 1, SampleType::Bit)},
      {"a.tif", ramp({5, 7}, 5, SampleType::Int16, -99)},
      {"a.tif", ramp({2, 5, 7}, 3, SampleType::Float32, 0.25)},
      {"a.tif", ramp({300, 301}, 1, SampleType::UInt32)},
      {"a.nii", ramp({5, 7}, 1, SampleType::Int8, -9)},
      {"a.nii.gz", ramp({3, 4, 5}, 2, SampleType::Float64, 0.5)},
      {"a.nii", ramp({1, 1, 40000}, 1, SampleType::Int32)}};  // Too long for NIfTI-1.
  for (const auto& [name, image] : cases) {
    const Image read = round_trip(name, image);
    EXPECT_TRUE(read.size == image.size && read.type == image.type && read.values == image.values)
        << name << to_string(image.size);
  }
}

TEST_F(Images, APngOfSeveralChunksIsWhole) {
  Image noise = ramp({300, 400}, 1, SampleType::UInt16);
  RandomStream random(0, "noise");
  for (float& value : noise.values) value = static_cast<float>(random.below(65536));
  EXPECT_EQ(round_trip("a.png", noise).values, noise.values);
}

TEST_F(Images, WritingRoundsAndClamps) {
  EXPECT_THAT(round_trip("a.png", row_of({-3, 2.9999F, 300, NAN})).values, ElementsAre(0, 3, 255, 0));
}

TEST_F(Images, PalettesGiveIndicesToMasksAndColoursToImages) {
  Image image = row_of({1, 0});
  image.palette = {{200, 200, 200}, {128, 0, 0}};
  for (const char* name : {"a.png", "a.tif"}) {
    const Image mask = round_trip(name, image, true);
    EXPECT_THAT(mask.values, ElementsAre(1, 0));
    EXPECT_EQ(mask.palette.at(1), image.palette[1]);
    EXPECT_THAT(round_trip(name, image).values, ElementsAre(128, 0, 0, 200, 200, 200));
  }
  const std::string bmp = "BM\0\0\0\0\0\0\0\0\x3e\0\0\0\x28\0\0\0\2\0\0\0\1\0\0\0\1\0\x08\0"s + std::string(24, '\0') +
                          "\x09\x08\x07\0\3\2\1\0\1\0\0\0"s;
  EXPECT_THAT(read_image(put("a.bmp", bmp), {2, true}).values, ElementsAre(1, 0));
  EXPECT_THAT(read_image(at("a.bmp")).values, ElementsAre(1, 2, 3, 7, 8, 9));
}

TEST_F(Images, AlphaIsDropped) {
  const std::array<uint8_t, 4> pixel = {1, 2, 3, 4};
  stbi_write_png(at("a.png").c_str(), 1, 1, 4, pixel.data(), 0);
  stbi_write_png(at("b.png").c_str(), 2, 1, 2, pixel.data(), 0);
  stbi_write_bmp(at("c.bmp").c_str(), 1, 1, 4, pixel.data());
  EXPECT_THAT(read_image(at("a.png")).values, ElementsAre(1, 2, 3));
  EXPECT_THAT(read_image(at("b.png")).values, ElementsAre(1, 3));
  EXPECT_THAT(read_image(at("c.bmp")).values, ElementsAre(1, 2, 3));
}

TEST_F(Images, ExifOrientationIsAppliedWithAWarning) {
  const std::vector<std::vector<float>> upright = {{0, 1, 2, 3, 4, 5}, {2, 1, 0, 5, 4, 3}, {5, 4, 3, 2, 1, 0},
                                                   {3, 4, 5, 0, 1, 2}, {0, 3, 1, 4, 2, 5}, {3, 0, 4, 1, 5, 2},
                                                   {5, 2, 4, 1, 3, 0}, {2, 5, 1, 4, 0, 3}};
  for (char tag = 1; tag <= 8; ++tag) {
    std::vector<std::string> warnings;
    const Image image =
        read_image(put("a.png", encode_png(ramp({2, 3})).insert(33, chunk("eXIf" + exif(tag)))), {2, false, &warnings});
    EXPECT_EQ(image.values, upright[tag - 1]);
    EXPECT_EQ(warnings.size(), tag > 1);
  }
  const Image photo = read_image(put("a.jpg", jpeg_of(ramp({8, 16}))
                                                  .insert(2,
                                                          "\xff\xe1\0\x22"
                                                          "Exif\0\0"s +
                                                              exif(6))));
  EXPECT_EQ(photo.size, Shape({16, 8}));
  EXPECT_NEAR(photo.values[0], 7 * 16, 2);
  EXPECT_EQ(result_extension(photo), ".png");
  EXPECT_EQ(round_trip("a.png", photo).values, photo.values);
}

TEST_F(Images, TiffPagesAreDepthOrChannelsUnlessDescribed) {
  const auto described = [&](const char* text) {
    return tiff_pages(6, [=](TIFF* tiff, int) { TIFFSetField(tiff, TIFFTAG_IMAGEDESCRIPTION, text); });
  };
  EXPECT_EQ(read_image(described("plain"), {3}).size, Shape({6, 1, 1}));
  EXPECT_EQ(read_image(described("plain"), {2}).channels, 6);
  const Image imagej = read_image(described("ImageJ=1.5\nimages=6\nchannels=2\nslices=3\nspacing=2.5\n"), {3});
  EXPECT_EQ(imagej.channels, 2);
  EXPECT_THAT(imagej.values, ElementsAre(0, 1, 2, 3, 4, 5));
  EXPECT_THAT([&] { read_image(at("a.tif")); }, Refuses("a.tif", "volume"));
  write_image(at("b.tif"), imagej);
  EXPECT_THAT(read_file(at("b.tif")), testing::HasSubstr("spacing=2.5"));
  EXPECT_THAT(
      read_image(described(R"(<OME><Image><Pixels DimensionOrder="XYZCT" SizeC="2" SizeZ="3"/></Image></OME>)"), {3})
          .values,
      ElementsAre(0, 3, 1, 4, 2, 5));
}

TEST_F(Images, TiffThumbnailsAreSkippedAndOtherSizesRefused) {
  const auto with_second_page = [&](int kind) {
    return tiff_pages(3, [=](TIFF* tiff, int page) {
      TIFFSetField(tiff, TIFFTAG_IMAGEWIDTH, page == 1 ? 1 : 2);
      TIFFSetField(tiff, TIFFTAG_SUBFILETYPE, page == 1 ? kind : 0);
    });
  };
  EXPECT_THAT(read_image(with_second_page(FILETYPE_REDUCEDIMAGE), {3}).values, ElementsAre(0, 0, 2, 2));
  EXPECT_THAT([&] { read_image(with_second_page(0), {3}); }, Refuses("a.tif", "page 2"));
}

TEST_F(Images, TiffTilesAndPlanesAreAssembled) {
  TIFF* tiff = TIFFOpen(at("a.tif").c_str(), "wb");
  const std::vector<std::array<int, 2>> tags = {{TIFFTAG_IMAGEWIDTH, 20},
                                                {TIFFTAG_IMAGELENGTH, 18},
                                                {TIFFTAG_SAMPLESPERPIXEL, 3},
                                                {TIFFTAG_BITSPERSAMPLE, 16},
                                                {TIFFTAG_TILEWIDTH, 16},
                                                {TIFFTAG_TILELENGTH, 16},
                                                {TIFFTAG_PHOTOMETRIC, PHOTOMETRIC_RGB},
                                                {TIFFTAG_PLANARCONFIG, PLANARCONFIG_SEPARATE},
                                                {TIFFTAG_COMPRESSION, COMPRESSION_LZW}};
  for (const auto& [tag, value] : tags) TIFFSetField(tiff, tag, value);
  for (int tile = 0; tile < 12; ++tile) {
    std::array<uint16_t, 256> pixels{};
    for (int i = 0; i < 256; ++i)
      pixels[i] = ((tile / 2 % 2 * 16 + i / 16) * 20 + tile % 2 * 16 + i % 16) * 3 + tile / 4;
    TIFFWriteEncodedTile(tiff, tile, pixels.data(), sizeof pixels);
  }
  TIFFClose(tiff);
  EXPECT_EQ(read_image(at("a.tif")).values, ramp({18, 20}, 3).values);
}

TEST_F(Images, NiftiIsBroughtToRasAndWrittenBackAsItCame) {
  // The file's x runs to the back, its y up, and its z to the right.
  const nifti_1_header header = nifti_header({2, 3, 2, 1}, {{{0, 0, 2, 5}, {-1, 0, 0, 6}, {0, 3, 0, 7}}});
  const std::string bytes = nifti_of(header, {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11});
  const Image image = read_image(put("a.nii", bytes), {3});
  EXPECT_EQ(image.size, Shape({3, 2, 2}));
  EXPECT_THAT(image.values, ElementsAreArray({1, 7, 0, 6, 3, 9, 2, 8, 5, 11, 4, 10}));
  write_image(at("b" + result_extension(image)), image);
  const size_t sform = offsetof(nifti_1_header, srow_x);
  EXPECT_EQ(read_file(at("b.nii")).substr(sform, 48), bytes.substr(sform, 48));
  EXPECT_EQ(read_file(at("b.nii")).substr(352), bytes.substr(352));
}

TEST_F(Images, NiftiHonoursByteOrderSlopeChannelsAndQform) {
  nifti_1_header header = nifti_header({2, 1, 1, 2});
  header.scl_slope = 0.5;
  header.scl_inter = 10;
  EXPECT_THAT(read_image(put("a.nii", nifti_of(header, {2, 4, -6, 600}, true)), {3}).values,
              ElementsAre(11, 7, 12, 310));
  header.sform_code = 0;
  header.qform_code = 1;
  header.quatern_d = 1;  // Half a turn about z.
  EXPECT_THAT(read_image(put("a.nii", nifti_of(header, {2, 4, -6, 600}))).values, ElementsAre(12, 310, 11, 7));
}

TEST_F(Images, EveryTruncationIsRefusedByName) {
  put("a.jpg", jpeg_of(ramp({9, 9})));
  for (const char* name : {"a.png", "a.tif", "a.nii", "a.nii.gz"}) write_image(at(name), ramp({9, 9}));
  stbi_write_bmp(at("a.bmp").c_str(), 4, 4, 3, std::string(48, 'x').data());
  for (const char* name : {"a.png", "a.jpg", "a.bmp", "a.tif", "a.nii", "a.nii.gz"}) {
    const std::string whole = read_file(at(name));
    // A TIFF's last four bytes say only that no page follows.
    for (int cut = name == "a.tif"s ? 5 : 1; cut <= whole.size(); cut += 13) {
      EXPECT_THAT(reading(name, whole.substr(0, whole.size() - cut)), Refuses(name)) << cut;
    }
  }
}

TEST_F(Images, DamageAbsurdSizesAndNonFinitePixelsAreRefused) {
  std::string png = encode_png(ramp({4, 4}));
  const auto claiming = [&](uint32_t side) {
    return std::string(png).replace(8, 25, chunk("IHDR" + big_endian(side) + big_endian(side) + png.substr(24, 5)));
  };
  EXPECT_THAT(reading("a.png", claiming(1 << 20)), Refuses("a.png", "limit"));
  EXPECT_THAT(reading("a.png", claiming(30000)), Refuses("too short"));
  EXPECT_THAT(reading("a.png", png, 3), Refuses("model.dims"));
  std::string jpeg = jpeg_of(ramp({4, 4}));
  const size_t jpeg_size = jpeg.find("\xff\xc0") + 5;
  EXPECT_THAT(reading("a.jpg", jpeg.replace(jpeg_size, 4, big_endian(30000 * 0x10001))), Refuses("limit"));
  EXPECT_THAT(reading("a.jpg", jpeg.replace(jpeg_size, 4, big_endian(3000 * 0x10001))), Refuses("too short"));
  png[45] ^= 1;
  EXPECT_THAT(reading("a.png", png), Refuses("checksum"));
  EXPECT_THAT(reading("a.png", "<html>not an image</html>"), Refuses("is not a file of any format"));
  EXPECT_THAT(reading("a.nii", nifti_of(nifti_header({32000, 32000, 32000, 32000}), {}), 3), Refuses("limit"));
  EXPECT_THAT(reading("a.nii", nifti_of(nifti_header({1000, 1000, 1000, 1}), {}), 3), Refuses("too short"));
  EXPECT_THAT(reading("a.nii", nifti_of(nifti_header({1, 1, 1, 1}, {}), {0}), 3), Refuses("degenerate"));
  Image image = ramp({3, 4}, 1, SampleType::Float32);
  image.values[6] = INFINITY;
  for (const char* name : {"a.tif", "a.nii"})
    EXPECT_THAT([&] { round_trip(name, image); }, Refuses(name, "[1, 2] is not finite"));
}

TEST_F(Images, ListingSkipsClutterAndSortsByStem) {
  for (const char* name : {"1-a.png", "10.PNG", "1.nii.GZ", "._1.png", "Thumbs.db", "old.png/2.png"}) put(name, "x");
  std::vector<std::string> stems;
  for (const auto& file : list_images(root)) stems.push_back(image_stem(file));
  EXPECT_THAT(stems, ElementsAre("1", "1-a", "10"));
}

}  // namespace
}  // namespace tapeline
