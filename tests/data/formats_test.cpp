// What files mean beyond their values: grids, axes and missing data.
#include <fmt/core.h>
#include <gif_lib.h>
#include <tapeline/random.h>
#include <tiffio.h>

#include "tests/data/fixtures.h"
#include "train/imaging/images/tiff.h"

namespace tapeline {
namespace {

using namespace std::string_literals;
using testing::DoubleNear;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pointwise;

auto Near(const Grid::Vector& values) { return Pointwise(DoubleNear(1e-4), values); }

Reading frames(int64_t channels = 1) {
  Reading reading;
  reading.stacks = true;
  reading.channels = channels;
  return reading;
}

/// The bytes 0, 1, 2 and so on.
std::string counting(int count) {
  std::string bytes(count, '\0');
  std::iota(bytes.begin(), bytes.end(), 0);
  return bytes;
}

class Formats : public ScratchTest {
 protected:
  using Edit = std::function<void(TIFF*)>;

  /// Pages of 8-bit samples that count up through the file.
  std::filesystem::path tiff(const std::string& description, std::array<int, 4> pages_rows_columns_samples,
                             const Edit& edit = {}) {
    const auto [pages, rows, columns, samples] = pages_rows_columns_samples;
    const int page_bytes = rows * columns * samples;
    std::string bytes = counting(pages * page_bytes);
    const images::TiffFile file = images::open_tiff(at("a.tif"), "w");
    if (!description.empty()) TIFFSetField(file.get(), TIFFTAG_IMAGEDESCRIPTION, description.c_str());
    const std::map<int, int> tags = {{TIFFTAG_IMAGELENGTH, rows},
                                     {TIFFTAG_IMAGEWIDTH, columns},
                                     {TIFFTAG_SAMPLESPERPIXEL, samples},
                                     {TIFFTAG_BITSPERSAMPLE, 8},
                                     {TIFFTAG_PHOTOMETRIC, PHOTOMETRIC_MINISBLACK},
                                     {TIFFTAG_PLANARCONFIG, PLANARCONFIG_CONTIG}};
    for (int page = 0; page < pages; ++page) {
      for (const auto& [tag, value] : tags) TIFFSetField(file.get(), tag, value);
      if (edit) edit(file.get());
      TIFFWriteEncodedStrip(file.get(), 0, &bytes[page * page_bytes], TIFFStripSize(file.get()));
      TIFFWriteDirectory(file.get());
    }
    return at("a.tif");
  }

  Image geotiff(double east, uint16_t system = 32633, uint16_t raster_type = 1) {
    const auto bytes_of = [](const auto& values) {
      return std::string(reinterpret_cast<const char*>(&values), sizeof values);
    };
    images::TiffTags tags;
    tags.geo = {{33550, bytes_of(std::array<double, 3>{10, 20, 0})},
                {33922, bytes_of(std::array<double, 6>{0, 0, 0, east, 4e6, 0})},
                {34735, bytes_of(std::array<uint16_t, 16>{1, 1, 0, 3, 1025, 0, 1, raster_type, 3072, 0, 1, system, 3076,
                                                          0, 1, 9001})}};
    return read_image(tiff("", {1, 2, 3, 1}, [&](TIFF* file) { images::write_geo_tags(file, tags); }));
  }

  Image again(const Image& image, const Reading& reading, const std::string& extension = "") {
    const std::filesystem::path file = at("result" + (extension.empty() ? result_extension(image) : extension));
    write_image(file, image);
    return read_image_as(file, reading);
  }
};

TEST_F(Formats, AnyAffineSurvivesEveryVolumeFormat) {
  RandomStream random(0, "affines");
  for (int trial = 0; trial < 12; ++trial) {
    Affine affine{};
    for (int i = 0; i < 12; ++i) affine[i / 4][i % 4] = static_cast<float>(random.below(2000)) / 250 - 4;
    std::vector<int16_t> voxels(48);
    std::iota(voxels.begin(), voxels.end(), -9);
    const Image first = read_image(put("a.nii", nifti_of(nifti_header({2, 3, 4, 2}, affine), voxels)), {3});
    // The grid leads to the voxel that the file stores first.
    const Grid grid = grid_of(first);
    const int64_t pixel = (std::ranges::find(first.values, -9) - first.values.begin()) / 2;
    const std::array index = {pixel / first.size[2] / first.size[1], pixel / first.size[2] % first.size[1],
                              pixel % first.size[2]};
    Grid::Vector place = grid.origin;
    for (int i = 0; i < 9; ++i) place[i % 3] += grid.steps[i / 3][i % 3] * static_cast<double>(index[i / 3]);
    EXPECT_THAT(place, Near({affine[0][3], affine[1][3], affine[2][3]}));

    Image image = first;
    const char* extension = std::array{".nrrd", ".mha", ".mhd"}[trial % 3];
    for (const char* next : {extension, ".nii"}) {
      image = again(image, {{3}}, next);
      EXPECT_EQ(result_extension(image), next);
      EXPECT_EQ(image.values, first.values) << next;
      EXPECT_EQ(grid_mismatch(first, image), "") << next;
    }
  }
}

TEST_F(Formats, LpsAndRasHeadersGiveOneGrid) {
  const std::string nrrd = "NRRD0004\ntype: uchar\ndimension: 3\nsizes: 2 1 2\nencoding: raw\n";
  const Image ras = read_image(
      put("r.nrrd",
          nrrd + "space: RAS\nspace directions: (-2,0,0) (0,-3,0) (0,0,4)\nspace origin: (-5,-6,7)\n\n" + counting(4)),
      {3});
  EXPECT_THAT(ras.values, ElementsAre(1, 0, 3, 2));
  EXPECT_THAT(grid_of(ras).origin, Near({-7, -6, 7}));
  EXPECT_THAT(grid_of(ras).spacing(), Near({4, 3, 2}));
  put("voxels.raw", "skip" + counting(4));
  const auto meta = [&](int z) {
    return read_image(
        put("m.mhd",
            fmt::format(
                "NDims = 3\r\nDimSize = 2 1 2\r\nElementSpacing = 2 3 4\r\nPosition = 5 6 {}\r\nHeaderSize = -1\r\n"
                "ElementType = MET_UCHAR\r\nElementDataFile = voxels.raw",
                z)),
        {3});
  };
  const Image lps = read_image(put("l.nhdr", nrrd + "space: LPS\nspace directions: (2,0,0) (0,3,0) (0,0,4)\nspace "
                                                    "origin: (5,6,7)\nbyte skip: 4\ndata file: voxels.raw\n"),
                               {3});
  for (const Image& other : {lps, meta(7)}) {
    EXPECT_EQ(other.values, ras.values);
    EXPECT_EQ(grid_mismatch(ras, other), "");
  }
  EXPECT_THAT(grid_mismatch(ras, meta(8)), HasSubstr("0.5 voxels"));
}

TEST_F(Formats, NrrdHonoursByteOrderTextAndChannels) {
  const std::string head =
      "NRRD0005\ntype: short\ndimension: 3\nsizes: 2 2 1\nkinds: vector space space\nspacings: nan 2 3\nunits: \"\" "
      "\"microns\" \"microns\"\n";
  for (const std::string& rest :
       {"endian: big\nencoding: raw\n\n\0\1\1\0\xff\xff\0\4"s, "encoding: text\n\n1 256\n-1 4\n"s}) {
    const Image image = read_image(put("a.nrrd", head + rest));
    EXPECT_EQ(image.channels, 2);
    EXPECT_THAT(image.values, ElementsAre(1, 256, -1, 4));
    EXPECT_THAT(grid_of(again(image, {})).in_unit("nm").spacing(), Near({2000, 3000, 2000}));
  }
  EXPECT_THAT([&] { read_image(put("a.nrrd", head + "encoding: raw\n\n01234567")); }, Refuses("endian"));
}

TEST_F(Formats, DamagedVolumesAreRefusedByName) {
  for (const char* name : {"a.nrrd", "a.mha"}) {
    for (const SampleType type : {SampleType::UInt8, SampleType::Float32}) {
      write_image(at(name), ramp({2, 3, 3}, 1, type));
      const std::string whole = read_file(at(name));
      for (size_t cut = 1; cut < whole.size(); cut += 29)
        EXPECT_THAT([&] { read_image(put(name, whole.substr(0, whole.size() - cut)), {3}); }, Refuses(name)) << cut;
    }
  }
  const auto meta = [&](const std::string& fields) {
    return [file = put("a.mha", "NDims = 2\nElementType = MET_UCHAR\n" + fields)] { read_image(file); };
  };
  EXPECT_THAT(meta("DimSize = 99999 99999\nElementDataFile = LOCAL\n"), Refuses("limit"));
  EXPECT_THAT(meta("DimSize = 9 9\nElementDataFile = lost.raw\n"), Refuses("lost.raw", "missing"));
  EXPECT_THAT(meta("DimSize = 9 9\nElementDataFile = LIST\n"), Refuses("several files"));
  EXPECT_THAT(meta("DimSize = 1 1\nElementSpacing = 0 1\nElementDataFile = LOCAL\nx"), Refuses("degenerate"));
}

TEST_F(Formats, SlicerLayersAreMergedAndPaddedToTheImage) {
  const std::string head = "NRRD0004\ntype: uchar\nspace: RAS\nencoding: raw\n", steps = "(1,0,0) (0,1,0) (0,0,1)\n";
  const Image image =
      read_image(put("a.nrrd", head + "dimension: 3\nsizes: 5 1 1\nspace origin: (0,0,0)\nspace directions: " + steps +
                                   "\n" + counting(5)),
                 {3});
  std::vector<std::string> warnings;
  Image mask = read_image(
      put("a.seg.nrrd", head +
                            "dimension: 4\nsizes: 2 3 1 1\nkinds: list domain domain domain\nspace origin: "
                            "(1,0,0)\nspace directions: none " +
                            steps +
                            "Segment0_ID:=a\nSegment0_Layer:=0\nSegment0_LabelValue:=1\nSegment0_Name:=liver\n"
                            "Segment1_ID:=b\nSegment1_Layer:=1\nSegment1_LabelValue:=1\n\n\1\0\1\1\0\1"s),
      {3, true, &warnings});
  uncrop_segmentation(mask, image);
  EXPECT_THAT(mask.values, ElementsAre(0, 1, 2, 2, 0));
  EXPECT_EQ(grid_mismatch(image, mask), "");
  EXPECT_EQ(mask.source.geometry->label_names.at(1), "liver");
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("overlap in 1 voxels")));
}

TEST_F(Formats, GifGivesColoursWhateverItsIndices) {
  const auto write = [&](int frame_count) {
    const std::array<GifColorType, 4> colors = {{{200, 200, 200}, {0, 0, 0}, {7, 7, 7}, {255, 0, 0}}};
    GifFileType* gif = EGifOpenFileName(at("a.gif").c_str(), false, nullptr);
    ColorMapObject* palette = GifMakeMapObject(4, colors.data());
    EGifPutScreenDesc(gif, 1, 3, 2, 0, palette);
    for (int frame = 0; frame < frame_count; ++frame) {
      EGifPutImageDesc(gif, 0, 0, 1, 3, true, nullptr);
      for (GifPixelType index = 0; index < 3; ++index) EGifPutLine(gif, &index, 1);  // Rows 0, 2 and 1.
    }
    EGifCloseFile(gif, nullptr);
    GifFreeMapObject(palette);
    return at("a.gif");
  };
  EXPECT_THAT(read_image(write(1), {2, true}).values, ElementsAre(200, 7, 0));
  const std::string whole = read_file(at("a.gif"));
  EXPECT_THAT([&] { read_image(put("b.gif", whole.substr(0, whole.size() - 4))); }, Refuses("b.gif", "truncated"));
  EXPECT_THAT([&] { read_image(write(2)); }, Refuses("animated"));
}

TEST_F(Formats, GeoTiffsMustLieInOnePlace) {
  const Image image = geotiff(5e5);
  EXPECT_THAT(grid_of(image).origin, Near({5e5 + 5, 4e6 - 10, 0}));
  EXPECT_THAT(grid_of(geotiff(5e5, 32633, 2)).origin, Near({5e5, 4e6, 0}));
  EXPECT_EQ(grid_of(image).unit, "m");
  EXPECT_EQ(grid_of(again(image, {})).origin, grid_of(image).origin);
  EXPECT_EQ(grid_mismatch(image, geotiff(5e5 + 0.5)), "");
  EXPECT_THAT(grid_mismatch(image, geotiff(5e5 + 100)), HasSubstr("10 voxels"));
  EXPECT_THAT(grid_mismatch(image, geotiff(5e5, 32634)), HasSubstr("EPSG:32634"));
  EXPECT_EQ(grid_mismatch(image, read_image(tiff("", {1, 2, 3, 1}))), "");
}

TEST_F(Formats, ImageJAndOmeGiveSpacingInAnyUnit) {
  const Image imagej = read_image(tiff("ImageJ=1.5\nslices=2\nunit=\\u00B5m\nspacing=3\n", {2, 1, 1, 1},
                                       [](TIFF* file) {
                                         TIFFSetField(file, TIFFTAG_XRESOLUTION, 4.0);
                                         TIFFSetField(file, TIFFTAG_YRESOLUTION, 2.0);
                                       }),
                                  {3});
  const auto ome = [&](const char* depth) {
    return read_image(
        tiff(
            fmt::format(
                R"(<OME><Image><Pixels SizeZ="2" PhysicalSizeX="250" PhysicalSizeXUnit="nm" PhysicalSizeY="0.5" {}/></Image></OME>)",
                depth),
            {2, 1, 1, 1}),
        {3});
  };
  for (const Image& image : {imagej, ome("PhysicalSizeZ='3'")})
    EXPECT_THAT(grid_of(again(image, {{3}})).in_unit("um").spacing(), Near({3, 0.5, 0.25}));
  EXPECT_EQ(grid_mismatch(imagej, ome("")), "");
  EXPECT_THAT(grid_mismatch(imagej, ome("PhysicalSizeZ='2'")), HasSubstr("3 x 0.5 x 0.25 um"));
}

TEST_F(Formats, OmePlanesFollowTheirTiffDataAndScenesAreRefused) {
  const std::string scene =
      R"(<Image><Pixels SizeZ="2"><TiffData IFD="1"/><TiffData IFD="0" FirstZ="1"/></Pixels></Image>)";
  EXPECT_THAT(read_image(tiff("<OME>" + scene + "</OME>", {2, 1, 1, 1}), {3}).values, ElementsAre(1, 0));
  EXPECT_THAT([&] { read_image(tiff("<OME>" + scene + scene + "</OME>", {4, 1, 1, 1}), {3}); }, Refuses("2 scenes"));
  EXPECT_THAT([&] { read_image(tiff(R"({"shape": [2, 1, 1]})", {4, 1, 1, 1}), {3}); }, Refuses("2 scenes"));
}

TEST_F(Formats, TifffilesShapeAndAxesAreObeyed) {
  const Image czyx = read_image(tiff(R"({"shape": [2, 3, 1, 1], "axes": "CZYX"})", {6, 1, 1, 1}), {3});
  EXPECT_THAT(czyx.values, ElementsAre(0, 3, 1, 4, 2, 5));
  const Image turned = read_image(tiff(R"({"shape": [2, 3], "axes": "XY"})", {1, 2, 3, 1}));
  EXPECT_EQ(turned.size, Shape({3, 2}));
  EXPECT_EQ(again(turned, {}).values, czyx.values);
  EXPECT_THAT(read_file(at("result.tif")), HasSubstr("\"XY\""));
  EXPECT_EQ(read_image(tiff(R"({"shape": [4, 3, 2]})", {4, 3, 2, 1})).values, ramp({4, 3}, 2).values);
  EXPECT_EQ(read_image(tiff(R"({"shape": [5, 2, 2, 2]})", {10, 2, 2, 1}), {3}).channels, 2);
  EXPECT_THAT([&] { read_image(tiff(R"({"shape": [5, 6, 1, 1]})", {30, 1, 1, 1}), {3}); }, Refuses("ZCYX"));
  EXPECT_EQ(read_image(tiff(R"({"shape": [9, 9]})", {1, 2, 3, 1})).size, Shape({2, 3}));  // It was cropped since.
}

TEST_F(Formats, AnImageFromMemoryKeepsItsSpacingInEachFormatThatHasOne) {
  for (const char* name : {"a.tif", "a.nii.gz", "a.nrrd", "a.mha"}) {
    for (const int64_t channels : {1, 2, 3}) {
      Image volume{{2, 3, 4}, channels, std::vector<float>(24 * channels)};
      set_spacing(volume, {3, 0.5, 0.25}, "mm");
      write_image(at(name), volume);
      const Image read = read_image(at(name), {3});
      EXPECT_EQ(read.channels, channels) << name;
      EXPECT_EQ(grid_of(read).spacing(), (Grid::Vector{3, 0.5, 0.25})) << name << " with " << channels;
    }
  }
}

TEST_F(Formats, ATiffFromMemoryKeepsItsUnitOrHasNone) {
  for (const char* unit : {"um", ""}) {
    Image picture = ramp({3, 4});
    set_spacing(picture, {0.5, 0.25}, unit);
    write_image(at("a.tif"), picture);
    const Grid grid = grid_of(read_image(at("a.tif")));
    EXPECT_EQ(grid.spacing(), (Grid::Vector{1, 0.5, 0.25}));
    EXPECT_EQ(grid.unit, unit);
  }
}

TEST_F(Formats, TimeSeriesAreFramesAndStaySo) {
  for (const char* description : {"ImageJ=1.5\nframes=3\nslices=2\n", R"({"shape": [3, 2, 1, 2], "axes": "TZYX"})",
                                  R"(<OME><Image><Pixels SizeT="3" SizeZ="2"/></Image></OME>)"}) {
    const Image series = again(read_image_as(tiff(description, {6, 1, 2, 1}), frames()), frames());
    EXPECT_TRUE(is_time_series(series) && series.values == ramp({6, 1, 2}).values) << description;
    EXPECT_THAT([&] { read_image(at("result.tif"), {3}); }, Refuses("3 time points of 2 slices"));
  }
  EXPECT_EQ(read_image_as(tiff("", {6, 1, 2, 1}), frames(6)).size, Shape({1, 2}));
  EXPECT_EQ(read_image_as(at("a.tif"), frames()).size, Shape({6, 1, 2}));
  Image cine = read_image_as(put("a.nii", nifti_of(nifti_header({2, 1, 2, 3}), std::vector<int16_t>(12))), frames());
  cine.values = ramp(cine.size).values;
  for (const char* extension : {".nii", ".nrrd", ".mha"}) {
    const Image read = again(cine, frames(), extension);
    EXPECT_TRUE(read.size == Shape({3, 2, 2}) && is_time_series(read) && read.values == cine.values) << extension;
  }
}

TEST_F(Formats, AStackMayHaveOneDirectory) {
  // libtiff puts the pixels right after the header, so a taller page lends its rows to the stack.
  tiff("ImageJ=1.5\nimages=3\nslices=3\n", {1, 6, 2, 1});
  images::TiffFile file = images::open_tiff(at("a.tif"), "r+");
  TIFFSetField(file.get(), TIFFTAG_IMAGELENGTH, 2);
  TIFFRewriteDirectory(file.get());
  file.reset();
  EXPECT_EQ(read_image(at("a.tif"), {3}).values, ramp({3, 2, 2}).values);
  EXPECT_THAT([&] { read_image(tiff("ImageJ=1.5\nimages=900\n", {1, 2, 2, 1}), {3}); }, Refuses("truncated"));
}

TEST_F(Formats, DisplaySettingsChangeValuesOnlyOutsideImageJ) {
  const Edit white = [](TIFF* file) { TIFFSetField(file, TIFFTAG_PHOTOMETRIC, PHOTOMETRIC_MINISWHITE); };
  const Edit green = [](TIFF* file) {
    std::array<uint16_t, 256> none{}, rising{0, 9999};
    TIFFSetField(file, TIFFTAG_PHOTOMETRIC, PHOTOMETRIC_PALETTE);
    TIFFSetField(file, TIFFTAG_COLORMAP, none.data(), rising.data(), none.data());
  };
  Reading as_stored;
  as_stored.as_stored = true;
  EXPECT_THAT(read_image(tiff("", {1, 1, 2, 1}, white)).values, ElementsAre(255, 254));
  EXPECT_THAT(read_image_as(at("a.tif"), as_stored).values, ElementsAre(0, 1));
  for (const Edit& edit : {white, green})
    EXPECT_THAT(read_image(tiff("ImageJ=1.5\n", {1, 1, 2, 1}, edit)).values, ElementsAre(0, 1));
  EXPECT_EQ(read_image_as(at("a.tif"), as_stored).channels, 3);
  const Edit truth_values = [&](TIFF* file) {
    white(file);
    TIFFSetField(file, TIFFTAG_BITSPERSAMPLE, 1);
    TIFFSetField(file, TIFFTAG_SOFTWARE, "tifffile.py");
  };
  EXPECT_THAT(read_image(tiff("", {1, 1, 2, 1}, truth_values)).values, ElementsAre(0, 0));
}

TEST_F(Formats, TiffAlphaIsDroppedUnlessTheModelTakesIt) {
  tiff("", {1, 1, 2, 4}, [](TIFF* file) {
    const uint16_t kind = EXTRASAMPLE_UNASSALPHA;
    TIFFSetField(file, TIFFTAG_PHOTOMETRIC, PHOTOMETRIC_RGB);
    TIFFSetField(file, TIFFTAG_EXTRASAMPLES, 1, &kind);
  });
  std::vector<std::string> warnings;
  EXPECT_THAT(read_image(at("a.tif"), {2, false, &warnings}).values, ElementsAre(0, 1, 2, 4, 5, 6));
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("model.in_channels: 4")));
  EXPECT_EQ(read_image_as(at("a.tif"), frames(4)).channels, 4);
}

TEST_F(Formats, MissingTilesAreZerosOrNoData) {
  for (const float nodata : {0.0F, 9.0F}) {
    images::TiffFile file = images::open_tiff(at("a.tif"), "w");
    for (const int tag : {TIFFTAG_IMAGEWIDTH, TIFFTAG_IMAGELENGTH}) TIFFSetField(file.get(), tag, 128);
    for (const int tag : {TIFFTAG_TILEWIDTH, TIFFTAG_TILELENGTH}) TIFFSetField(file.get(), tag, 16);
    TIFFSetField(file.get(), TIFFTAG_BITSPERSAMPLE, 8);
    if (nodata != 0) images::write_nodata(file.get(), nodata);
    TIFFWriteEncodedTile(file.get(), 1, std::string(256, '\5').data(), 256);
    file.reset();
    const Image image = read_image(at("a.tif"));
    EXPECT_EQ(image.values[16], 5);
    EXPECT_EQ(std::ranges::count(image.values, nodata), 128 * 128 - 256);
  }
}

TEST_F(Formats, NoDataIsDeclaredAndKept) {
  Image image = row_of({1, NAN}, 1, SampleType::Float32);
  EXPECT_THAT([&] { again(image, {}, ".tif"); }, Refuses("data.nodata"));
  Reading reading;
  reading.nodata = NAN;
  EXPECT_TRUE(std::isnan(*again(image, reading, ".nii").nodata));
  for (const float nodata : {NAN, -9999.0F, std::numeric_limits<float>::lowest()}) {
    image.nodata = image.values[1] = nodata;
    const Image read = again(image, {}, ".tif");
    EXPECT_TRUE(is_nodata(read, read.values[1]) && !is_nodata(read, read.values[0])) << nodata;
  }
  Image mask = row_of({1, 3});
  mask.nodata = 3;
  EXPECT_THAT(encode_png(mask), HasSubstr("tRNS\0\3"s));
  mask.palette.resize(4, {1, 2, 3});
  EXPECT_THAT(encode_png(mask), HasSubstr("tRNS\xff\xff\xff\0"s));
}

TEST_F(Formats, AFillValueIsFoundOnlyFarFromAllOthers) {
  Reading reading;
  reading.finds_fill = true;
  const auto nodata_of = [&](std::vector<float> values) {
    return again(row_of(std::move(values), 1, SampleType::Float32), reading, ".tif").nodata;
  };
  EXPECT_EQ(nodata_of({3, -9999, 200, -9999}), -9999);
  EXPECT_EQ(nodata_of({-32768, -1024, 3000}), -32768);
  EXPECT_EQ(nodata_of({-9999, -9999}), -9999);
  EXPECT_EQ(nodata_of({0.1, -5000, 0.9}), -5000);
  EXPECT_EQ(nodata_of({1, 9.96921e36F, 2}), 9.96921e36F);
  EXPECT_EQ(nodata_of({-3024, -1000, 400}), std::nullopt);
  EXPECT_EQ(nodata_of({-32768, -32000, 0, 32767}), std::nullopt);
  EXPECT_EQ(nodata_of({-1000, 0, 0}), std::nullopt);
}

TEST_F(Formats, AnEnlargedImageIsWrittenOverTheSameBox) {
  const auto check = [&](Image image, const char* extension) {
    const double before = grid_of(image).spacing()[2];
    enlarge(image, {1, 3, 3});
    const Image read = again(image, {}, extension);
    EXPECT_EQ(read.values, image.values);
    EXPECT_NEAR(grid_of(read).spacing()[2], before / 3, 1e-6);
    EXPECT_EQ(grid_mismatch(image, read), "");
  };
  nifti_1_header header = nifti_header({3, 1, 2, 1});
  header.srow_x[0] = -2;
  check(read_image(put("a.nii", nifti_of(header, std::vector<int16_t>{1, 2, 3, 4, 5, 6}))), ".nii");
  images::TiffTags tags;
  for (const auto& [tag, numbers] :
       std::map<uint32_t, std::vector<double>>{{33550, {10, 10, 0}}, {33922, {1, 1, 0, 500, 400, 0}}})
    tags.geo[tag].assign(reinterpret_cast<const char*>(numbers.data()), 8 * numbers.size());
  check(read_image(tiff("", {1, 2, 3, 1}, [&](TIFF* file) { images::write_geo_tags(file, tags); })), ".tif");
}

TEST_F(Formats, DecimalCommasAreRead) {
  const std::string meta = "NDims = 2\nDimSize = 2 1\nElementSpacing = 1,5 2,5\nElementType = MET_UCHAR\n";
  const std::string nrrd = "NRRD0004\ntype: uchar\ndimension: 2\nsizes: 2 1\nencoding: raw\nspacings: 1,5 2,5\n\n";
  for (const auto& file : {put("a.mha", meta + "ElementDataFile = LOCAL\nab"), put("a.nrrd", nrrd + "ab")})
    EXPECT_THAT(grid_of(read_image(file)).spacing(), ElementsAre(testing::_, 2.5, 1.5)) << file;
}

TEST_F(Formats, AMaskWithOnlyItsScansQformLiesOnThatScan) {
  const std::vector<int16_t> voxels = {1, 2, 3, 4, 5, 6};
  nifti_1_header of_mask = nifti_header({3, 2, 1, 1}), of_scan = of_mask;
  of_scan.qform_code = NIFTI_XFORM_SCANNER_ANAT;
  std::fill_n(of_scan.pixdim, 4, 1);
  of_scan.srow_x[0] = -1;
  of_scan.srow_x[3] = 7;
  const Image scan = read_image(put("scan.nii", nifti_of(of_scan, voxels)), {3});
  Image mask = read_image(put("mask.nii", nifti_of(of_mask, voxels)), {3});
  ASSERT_NE(mask.values, scan.values);
  uncrop_segmentation(mask, scan);
  EXPECT_EQ(grid_mismatch(scan, mask), "");
  EXPECT_EQ(mask.values, scan.values);

  of_mask.srow_y[3] = 4;
  mask = read_image(put("mask.nii", nifti_of(of_mask, voxels)), {3});
  uncrop_segmentation(mask, scan);
  EXPECT_NE(grid_mismatch(scan, mask), "");
}

TEST_F(Formats, ChannelsThatAreNoColoursGetAPageEach) {
  Image maps{{2, 1, 2}, 3, {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11}, SampleType::Float32};
  EXPECT_EQ(again(maps, {{3}}, ".tif").values, maps.values);
  write_image(at("maps.tif"), maps);
  const images::TiffFile file = images::open_tiff(at("maps.tif"), "r");
  EXPECT_EQ(TIFFNumberOfDirectories(file.get()), 6);
  EXPECT_THAT(read_file(at("maps.tif")), testing::AllOf(HasSubstr("channels=3"), HasSubstr("slices=2")));
  // ImageJ and tifffile would take uncompressed pages for one block.
  uint16_t compression = 0;
  TIFFGetField(file.get(), TIFFTAG_COMPRESSION, &compression);
  EXPECT_EQ(compression, COMPRESSION_ADOBE_DEFLATE);
}

TEST_F(Formats, AFormatOfOnesOwnIsReadTurnedAndWritten) {
  const auto read = [](const std::filesystem::path& file, const Reading&) {
    const std::string bytes = read_file(file);
    Image image{{1, 1, std::ssize(bytes)}, 1, {bytes.begin(), bytes.end()}};
    set_grid(image, {Grid::Space::Patient, {{{0, 0, 1}, {0, 1, 0}, {-2, 0, 0}}}, {}, "mm"});
    return image;
  };
  if (!file_formats().has("line")) file_formats().add("line", {{".line.txt"}, read});
  const Image image = read_image(put("lines/a.Line.txt", "\1\2\3"), {3});
  EXPECT_THAT(image.values, ElementsAre(3, 2, 1));
  EXPECT_THAT(list_images(at("lines")), ElementsAre(at("lines/a.Line.txt")));
  EXPECT_EQ(image_stem("a.line.txt"), "a");
  EXPECT_EQ(result_extension(image), ".tif");
  EXPECT_EQ(grid_mismatch(image, again(image, {{3}}, ".nii")), "");
}

}  // namespace
}  // namespace tapeline
