// TIFF itself knows only pages of pixels. ImageJ, OME and tifffile each say in the first page's description which axes
// the pages run through, and the first two how large a voxel is. Pages that nothing names are depth for a 3-D model and
// channels for a 2-D one. Of two such axes, one of up to 4 entries is channels, and so is a last one of up to 16 that
// is the shortest. Anything less clear is refused.
#include <tapeline/json.h>
#include <tapeline/text.h>

#include <pugixml.hpp>
#include <sstream>

#include "train/imaging/images/tiff.h"

namespace tapeline::images {
namespace {

/// Far above any real stack's, and small enough that three multiply without overflow.
constexpr double kMaxExtent = 1 << 20;
/// The most channels that a short axis without a name is taken for.
constexpr int64_t kFewChannels = 4, kFewLastChannels = 16;

int64_t count_in(std::string_view text, double otherwise = 1) {
  const double count = number_in(text).value_or(otherwise);
  return static_cast<int64_t>(count >= otherwise ? std::min(count, kMaxExtent) : otherwise);
}

/// A length in `unit`, from one in `own` if that is given.
double converted(double length, std::string_view own, std::string_view unit) {
  const Grid grid = Grid::scaled({length, length, length}, own.empty() ? unit : own);
  return grid.has_spacing() ? grid.in_unit(unit_name(unit)).spacing()[0] : length;
}

[[noreturn]] void fail_on_scenes(size_t count) {
  fail<InputError>("holds {} scenes, and a file may hold only one image; save each scene as a file", count);
}

TiffAxes imagej_axes(const std::string& description, const TiffPages& pages, TiffTags& tags) {
  std::map<std::string, std::string> fields;
  std::istringstream lines(description);
  for (std::string line; std::getline(lines, line);) {
    if (const size_t sign = line.find('='); sign != std::string::npos)
      fields[line.substr(0, sign)] = line.substr(sign + 1);
  }
  for (const char* key : {"unit", "yunit", "zunit", "spacing", "xorigin", "yorigin", "zorigin", "finterval", "tunit"}) {
    if (!fields[key].empty()) tags.calibration[key] = fields[key];
  }
  const int64_t frames = count_in(fields["frames"]), slices = count_in(fields["slices"]);
  int64_t channels = count_in(fields["channels"]);
  // Bio-Formats counts the samples of a pixel as channels.
  if (channels == pages.samples && pages.count == frames * slices) channels = 1;
  TiffAxes axes{Dialect::ImageJ, {{'T', frames}, {'Z', slices}, {'C', channels}}};
  if (axes.page_count() == 1) axes.pages = {{'Q', std::max(pages.count, count_in(fields["images"]))}};

  // Inches are a printer's resolution, which ImageJ takes over from plain files.
  const std::string& unit = fields["unit"];
  if (unit.starts_with("inch") || (unit.empty() && tags.resolution_unit != RESUNIT_NONE)) return axes;
  const auto length = [](float resolution) { return resolution > 0 ? 1 / double{resolution} : 1; };
  axes.knows_slice_spacing = !fields["spacing"].empty();
  axes.grid = Grid::scaled({converted(std::abs(number_in(fields["spacing"]).value_or(1)), fields["zunit"], unit),
                            converted(length(tags.y_resolution), fields["yunit"], unit), length(tags.x_resolution)},
                           unit);
  // The origin is the pixel at which the coordinates are 0.
  for (int x = 0; x < 3 && axes.grid.has_spacing(); ++x) {
    const std::optional<double> pixel = number_in(fields["xyz"[x] + std::string("origin")]);
    if (!pixel || !std::isfinite(*pixel)) continue;
    axes.grid.space = Grid::Space::Local;
    axes.grid.origin[x] = -*pixel * axes.grid.spacing()[2 - x];
  }
  return axes;
}

/// The children of this name, in any namespace.
std::vector<pugi::xml_node> children(pugi::xml_node parent, std::string_view name) {
  std::vector<pugi::xml_node> found;
  for (const pugi::xml_node child : parent) {
    const std::string_view full = child.name();
    if (full.substr(full.find(':') + 1) == name) found.push_back(child);
  }
  return found;
}

/// Each file of a set has the description of all. Their TiffData elements say which file holds which planes.
bool is_elsewhere(pugi::xml_node planes) {
  const std::vector<pugi::xml_node> file = children(planes, "UUID");
  const std::string_view own = planes.root().last_child().attribute("UUID").value();
  return !file.empty() && !own.empty() && file[0].child_value() != own;
}

/// Empty unless the elements give every plane a page.
std::vector<int64_t> ome_page_order(const std::vector<pugi::xml_node>& planes, const TiffAxes& axes, int64_t pages) {
  std::vector<int64_t> order(pages, -1);
  for (const pugi::xml_node run : planes) {
    int64_t plane = 0;
    for (const TiffAxis& axis : axes.pages)
      plane = plane * axis.size + count_in(run.attribute((std::string("First") + axis.name).c_str()).value(), 0);
    const int64_t first = count_in(run.attribute("IFD").value(), 0),
                  count = count_in(run.attribute("PlaneCount").value());
    for (int64_t i = 0; i < count && plane + i < pages && first + i < pages && order[plane + i] < 0; ++i)
      order[plane + i] = first + i;
  }
  return std::ranges::count(order, -1) == 0 ? order : std::vector<int64_t>();
}

TiffAxes ome_axes(const std::string& description, const TiffPages& pages, const Reading& reading, TiffTags& tags) {
  pugi::xml_document document;
  document.load_string(description.c_str());
  std::vector<pugi::xml_node> scenes;
  for (const pugi::xml_node image : children(document.last_child(), "Image")) {
    for (const pugi::xml_node pixels : children(image, "Pixels")) {
      const std::vector<pugi::xml_node> planes = children(pixels, "TiffData");
      if (planes.empty() || !std::ranges::all_of(planes, is_elsewhere)) scenes.push_back(pixels);
    }
  }
  if (scenes.empty()) return {};
  if (scenes.size() > 1 && pages.count > 1 && !reading.as_stored) fail_on_scenes(scenes.size());
  const auto value = [&](const std::string& name) -> std::string { return scenes[0].attribute(name.c_str()).value(); };
  for (const char* key : {"PhysicalSizeX", "PhysicalSizeY", "PhysicalSizeZ", "TimeIncrement"}) {
    for (const std::string& name : {std::string(key), key + std::string("Unit")}) {
      if (!value(name).empty()) tags.calibration[name] = value(name);
    }
  }

  TiffAxes axes{Dialect::Ome};
  std::string order = value("DimensionOrder");
  if (!order.starts_with("XY") || !std::ranges::is_permutation(order, std::string_view("XYCZT"))) order = "XYCZT";
  for (const char name : {order[4], order[3], order[2]}) {
    const int64_t size = count_in(value(std::string("Size") + name));
    axes.pages.push_back({name, name == 'C' ? std::max<int64_t>(1, size / pages.samples) : size});
  }
  const std::vector<pugi::xml_node> planes = children(scenes[0], "TiffData");
  if (std::ranges::any_of(planes, is_elsewhere)) {
    if (pages.count > 1) fail<InputError>("is one of several files that make up an OME image; save that as one file");
    axes.pages.clear();
  }
  if (axes.page_count() == pages.count && !reading.as_stored)
    axes.page_order = ome_page_order(planes, axes, pages.count);

  const auto unit = [&](const std::string& axis) {
    const std::string given = value("PhysicalSize" + axis + "Unit");
    return given.empty() ? "um" : given;
  };
  const auto length = [&](const std::string& axis) {
    return converted(number_in(value("PhysicalSize" + axis)).value_or(0), unit(axis), unit("X"));
  };
  axes.knows_slice_spacing = length("Z") > 0;
  axes.grid = Grid::scaled({length(axes.knows_slice_spacing ? "Z" : "X"), length("Y"), length("X")}, unit("X"));
  return axes;
}

/// The array that tifffile was given, without its axes of one entry. Empty for another description.
std::vector<TiffAxis> tifffile_shape(const std::string& description) {
  std::vector<TiffAxis> shape;
  try {
    const Json json = parse_json(description);
    const std::vector<double> sizes = json.at("shape");
    const std::string names = lower_case(json.value("axes", ""));
    const bool named =
        names.size() == sizes.size() && std::ranges::count(names, 'y') == 1 && std::ranges::count(names, 'x') == 1;
    double product = 1;
    for (size_t i = 0; i < sizes.size(); ++i) {
      product *= sizes[i];
      if (!(sizes[i] >= 1) || product > 0x1p40) return {};
      if (sizes[i] >= 2)
        shape.push_back({named ? static_cast<char>(names[i] - 'a' + 'A') : '?', static_cast<int64_t>(sizes[i])});
    }
  } catch (const Json::exception&) {
    return {};
  }
  return shape;
}

/// tifffile fills pages with an array's last axes, whatever they mean: [H, W, 2] makes H pages of W rows.
TiffAxes tifffile_axes(const std::string& description, const TiffPages& pages, const Reading& reading) {
  TiffAxes axes{Dialect::Tifffile, tifffile_shape(description)};
  const bool named = !axes.pages.empty() && axes.pages[0].name != '?';
  for (TiffAxis& axis : axes.pages) {
    if (axis.name == 'E' || axis.name == 'H') axis.name = 'C';  // Wavelengths and lifetimes.
    if (axis.name == '?' || axis.name == 'I') axis.name = 'Q';
    if (std::string_view("TZCYXSQ").find(axis.name) == std::string_view::npos) fail_on_scenes(axis.size);
  }
  using Part = std::pair<char*, int64_t>;
  std::array<Part, 3> fastest_first = {
      Part(&axes.sample, pages.samples), {&axes.column, pages.width}, {&axes.row, pages.height}};
  if (pages.planar) std::rotate(fastest_first.begin(), fastest_first.begin() + 1, fastest_first.end());
  for (const auto& [name, size] : fastest_first) {
    if (size == 1) continue;
    // Tools that crop a file often leave its description as it was.
    if (axes.pages.empty() || axes.pages.back().size != size) return {};
    if (named) *name = axes.pages.back().name;
    axes.pages.pop_back();
  }
  if (named) return axes;
  // It stores any three or four planes as one colour page.
  if (pages.planar) axes.sample = axes.pages.empty() ? 'Q' : 'C';
  const int rank = static_cast<int>(axes.pages.size()) + 2;
  const bool last_is_short =
      pages.samples == 1 && pages.width > 1 && pages.width <= kFewLastChannels && pages.width < pages.height &&
      std::ranges::all_of(axes.pages, [&](const TiffAxis& axis) { return pages.width < axis.size; });
  if (last_is_short && rank > reading.dims &&
      (reading.channels != 0 ? reading.channels == pages.width : !reading.stacks))
    std::tie(axes.pages.back().name, axes.row, axes.column) = std::tuple('Y', 'X', 'C');
  return axes;
}

/// Decides whether each axis without a name is channels or depth.
void name_the_rest(TiffAxes& axes, const TiffPages& pages, const Reading& reading) {
  std::vector<std::pair<int64_t, char*>> open;
  std::map<char, int64_t> extent = {{'T', 1}, {'Z', 1}, {'C', 1}, {'S', 1}};
  const auto look_at = [&](char& name, int64_t size) {
    if (name == 'Q' && size > 1) open.emplace_back(size, &name);
    if (name == 'Q')
      name = 'C';
    else if (extent.contains(name))
      extent[name] *= size;
  };
  for (TiffAxis& axis : axes.pages) look_at(axis.name, axis.size);
  look_at(axes.sample, pages.samples);
  look_at(axes.row, pages.height);
  look_at(axes.column, pages.width);
  if (extent['T'] > 1 && extent['Z'] > 1 && !(reading.dims == 2 ? reading.stacks : reading.series))
    fail<InputError>("has {} time points of {} slices; save each time point as a file", extent['T'], extent['Z']);
  if (extent['T'] * extent['Z'] > 1 || (reading.dims == 2 && !reading.stacks)) return;
  if (open.empty() && reading.dims == 3 && pages.count > 1)
    fail<InputError>("its description says that its {} pages are channels, but model.dims is 3", pages.count);

  std::ranges::stable_sort(open, {}, &std::pair<int64_t, char*>::first);
  const auto makes_channels = [&](int64_t size) { return size * extent['C'] * extent['S'] == reading.channels; };
  if (open.size() == 1 && (reading.dims == 3 || !makes_channels(open[0].first))) *open[0].second = 'Z';
  if (open.size() < 2) return;
  if (makes_channels(open[1].first)) std::swap(open[0], open[1]);
  const bool clear = makes_channels(open[0].first) || (open[0].first <= kFewChannels && open[1].first > kFewChannels);
  if (open.size() > 2 || !clear || open[0].first == open[1].first) {
    fail<InputError>(
        "does not say which of its axes are channels and which slices; save it with tifffile's metadata={{'axes': "
        "'ZCYX'}}");
  }
  *open[1].second = 'Z';
}

std::string ome_description(const ImageGeometry& layout, const TiffTags& tags, const Encoding& encoding,
                            int64_t channels, int64_t samples) {
  pugi::xml_document document;
  document.load_string(
      R"(<?xml version="1.0" encoding="UTF-8"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06">)"
      R"(<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYCZT">)"
      R"(<TiffData IFD="0"/></Pixels></Image></OME>)",
      pugi::parse_full);
  pugi::xml_node pixels = document.first_element_by_path("OME/Image/Pixels");
  pixels.append_attribute("Type") = encoding.name().c_str();
  pixels.append_attribute("SizeX") = layout.stored[2];
  pixels.append_attribute("SizeY") = layout.stored[1];
  pixels.append_attribute("SizeZ") = layout.stored[0];
  pixels.append_attribute("SizeC") = channels;
  pixels.append_attribute("SizeT") = layout.time_points;
  for (const auto& [name, value] : tags.calibration) pixels.append_attribute(name.c_str()) = value.c_str();
  for (int64_t c = 0; c < channels / samples; ++c) {
    pugi::xml_node channel = pixels.insert_child_before("Channel", pixels.child("TiffData"));
    channel.append_attribute("ID") = fmt::format("Channel:0:{}", c).c_str();
    channel.append_attribute("SamplesPerPixel") = samples;
  }
  pixels.child("TiffData").append_attribute("PlaneCount") = layout.time_points * layout.stored[0] * channels / samples;
  std::ostringstream text;
  document.save(text, "", pugi::format_raw);
  return text.str();
}

}  // namespace

int64_t TiffAxes::page_count() const {
  int64_t count = 1;
  for (const TiffAxis& axis : pages) count *= axis.size;
  return count;
}

TiffAxes find_axes(const std::string& description, const TiffPages& pages, const Reading& reading, TiffTags& tags) {
  TiffAxes axes;
  if (description.starts_with("ImageJ=")) {
    axes = imagej_axes(description, pages, tags);
  } else if (description.find("<OME") != std::string::npos || description.find(":OME") != std::string::npos) {
    axes = ome_axes(description, pages, reading, tags);
  } else if (description.starts_with('{') && !reading.as_stored) {
    axes = tifffile_axes(description, pages, reading);
  }
  // Each call of tifffile's writer makes a scene. Single pages can still only be a volume's slices.
  if (axes.dialect == Dialect::Tifffile && axes.page_count() < pages.count &&
      (axes.page_count() > 1 || reading.dims == 2))
    fail_on_scenes(std::max<int64_t>(2, pages.count / axes.page_count()));
  if (axes.page_count() == 1) axes.pages = {{'Q', pages.count}};
  if (axes.sample == 'S' && axes.page_count() == 1 && pages.planar && reading.dims == 3) axes.sample = 'Z';
  // A stack may have only its first directory.
  if (axes.page_count() != pages.count && (pages.count > 1 || axes.dialect == Dialect::Ome))
    fail<InputError>("has {} pages, but its description says {}", pages.count, axes.page_count());
  name_the_rest(axes, pages, reading);
  tags.dialect = axes.dialect;
  return axes;
}

TiffTags tags_of_grid(const Grid& grid, bool with_slice_spacing) {
  if (!grid.has_spacing()) return {};
  const auto [depth, height, width] = grid.spacing();
  TiffTags tags{.x_resolution = static_cast<float>(1 / width),
                .y_resolution = static_cast<float>(1 / height),
                .resolution_unit = RESUNIT_NONE,
                .dialect = Dialect::ImageJ};
  if (!grid.unit.empty()) tags.calibration["unit"] = grid.unit;
  if (with_slice_spacing) tags.calibration["spacing"] = fmt::format("{}", depth);
  return tags;
}

TiffTags refined(TiffTags tags, const Grid::Vector& factors) {
  tags.y_resolution *= static_cast<float>(factors[1]);
  tags.x_resolution *= static_cast<float>(factors[2]);
  refine_geo_tags(tags, factors[1], factors[2]);
  for (auto& [key, text] : tags.calibration) {
    const double value = number_in(text).value_or(0);
    for (int axis = 0; axis < 3; ++axis) {
      if (key == std::string("PhysicalSize") + "ZYX"[axis] || (axis == 0 && key == "spacing"))
        text = fmt::format("{}", value / factors[axis]);
      if (key == "zyx"[axis] + std::string("origin"))
        text = fmt::format("{}", value * factors[axis] + (factors[axis] - 1) / 2);
    }
  }
  return tags;
}

std::string describe_result(const ImageGeometry& layout, const TiffTags& tags, const Encoding& encoding,
                            int64_t channels, int64_t samples) {
  const int64_t frames = layout.time_points, slices = layout.stored[0], planes = channels / samples;
  if (tags.dialect == Dialect::Ome) return ome_description(layout, tags, encoding, channels, samples);
  if (tags.dialect == Dialect::ImageJ || (planes > 1 && (layout.turned || layout.orientation == Orientation()))) {
    std::string text = fmt::format("ImageJ=1.11a\nimages={}\n", frames * slices * planes);
    if (planes > 1) text += fmt::format("channels={}\nmode=grayscale\n", planes);
    if (slices > 1) text += fmt::format("slices={}\n", slices);
    if (frames > 1) text += fmt::format("frames={}\n", frames);
    if (frames > 1 || planes > 1) text += "hyperstack=true\n";
    for (const auto& [key, value] : tags.calibration) text += fmt::format("{}={}\n", key, value);
    return text;
  }
  if (tags.dialect == Dialect::None && frames == 1) return "";
  std::vector<int64_t> shape;
  std::string names;
  const auto add = [&](char name, int64_t size) {
    if (size == 1 && name != 'Y' && name != 'X') return;
    names += name;
    shape.push_back(size);
  };
  add('T', frames);
  for (int i = 0; i < 3; ++i) {
    if (i == 1) add('C', planes);
    add("ZYX"[layout.turned ? i : layout.orientation.axis[i]], layout.stored[i]);
  }
  add('S', samples);
  return to_text({{"shape", shape}, {"axes", names}});
}

}  // namespace tapeline::images
