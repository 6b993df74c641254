// The table of objects, overlays and outlines. An object is one of a model of instances, or a connected piece of one
// class. Its axes are those of the ellipse or ellipsoid with the same second moments, as in scikit-image.
#include <tapeline/files.h>
#include <tapeline/machine.h>
#include <tapeline/text.h>

#include <Eigen/Eigenvalues>
#include <fstream>
#include <set>

#include "train/imaging/data/large_case.h"
#include "train/imaging/images/formats.h"
#include "train/imaging/predict/regions.h"
#include "train/imaging/predict/result_files.h"
#include "train/imaging/scores/tables.h"
#include "train/imaging/tasks/instance_shapes.h"
#include "train/imaging/tasks/panels.h"

namespace tapeline {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kOverlayPixels = 1 << 22;
/// What a run takes at most, as a part of an outline.
constexpr int64_t kRunBytes = 400;

struct FoundObject {
  int64_t id = 0;
  /// Of its class, or 0 for an instance.
  int64_t number = 0;
  Piece piece;
  /// For each channel of the input, in its file's own units.
  std::vector<Mean> intensities;
};

std::vector<FoundObject> find_objects(const OutputRows& rows, const ClassMap& classes, const PixelGrid& grid) {
  static const MemoryLimit machine = memory_limit();
  std::vector<FoundObject> objects;
  int64_t number = 0, runs = 0;
  PieceFinder finder(grid, [&](Piece piece) {
    runs += std::ssize(piece.runs);
    if (runs > machine.bytes / kRunBytes) {
      fail<InputError>(
          "has too many objects to measure or outline, since {} is {}; drop specks with --clean-up min=PIXELS",
          machine.source, format_bytes(machine.bytes));
    }
    objects.push_back({piece.runs[0].value, number, std::move(piece)});
  });
  if (rows.objects) finder.sweep(rows.objects, [](int32_t id) { return std::max(id, 0); });
  while (!rows.objects && ++number < classes.size())
    finder.sweep(rows.labels, [&](int16_t label) { return classes.has_class(label, number); });
  std::ranges::sort(objects, {},
                    [](const FoundObject& x) { return std::tuple(x.number, x.id, x.piece.runs[0].first); });
  for (size_t index = 0; !rows.objects && index < objects.size(); ++index) objects[index].id = index + 1;
  return objects;
}

/// Parts of an image that are read at once, for an image that shows every `step`-th pixel of it.
BoxGrid parts_of(const Extents& size, int64_t step = 1) {
  const int64_t side = divide_up(size[0] > 1 ? 512 : 2048, step);
  return {{.size = size}, {divide_up(16, step), side, side}};
}

void measure_intensities(std::vector<FoundObject>& objects, const Image& image) {
  const PixelGrid grid{as_volume(image.size)};
  const BoxGrid parts = parts_of(grid.size);
  for (FoundObject& object : objects) object.intensities.resize(image.channels);
  for (int64_t index = 0; index < parts.count(); ++index) {
    const PixelBox box = parts[index];
    const int64_t first = parts.whole.index_of(box.start),
                  end = parts.whole.index_of({box.end(0) - 1, box.end(1) - 1, box.end(2)});
    std::vector<float> values;
    for (FoundObject& object : objects) {
      const Piece& piece = object.piece;
      if (!box.shared_with({piece.box.low, piece.box.size()})) continue;
      if (values.empty()) values = crop(image, box).values;
      for (auto run = std::ranges::upper_bound(piece.runs, first, {}, &PixelRun::end);
           run != piece.runs.end() && run->first < end; ++run) {
        const auto shared = box.shared_with({grid.place(run->first), {1, 1, run->end - run->first}});
        for (int64_t i = 0; shared && i < shared->size[2] * image.channels; ++i)
          object.intensities[i % image.channels].add_number(values[box.index_of(shared->start) * image.channels + i]);
      }
    }
  }
}

/// Shows every second, third or further pixel of a large image.
Image shrunk_overlay(const DataSpec& spec, const Image& image, const OutputRows& rows) {
  const Extents size = as_volume(image.size);
  Extents shrunk = size;
  int64_t step = 1;
  while (pixels_of(shrunk) > kOverlayPixels) {
    ++step;
    for (int axis = 0; axis < 3; ++axis) shrunk[axis] = divide_up(size[axis], step);
  }
  std::vector<int16_t> labels(pixels_of(shrunk));
  Image shown{shape_of(shrunk, image.size.size()),
              image.channels,
              std::vector<float>(labels.size() * image.channels),
              image.type,
              {},
              image.source};
  const BoxGrid parts = parts_of(shrunk, step);
  for (int64_t index = 0; index < parts.count(); ++index) {
    const PixelBox part = parts[index];
    const Box inside{part.start, {part.end(0) - 1, part.end(1) - 1, part.end(2) - 1}};
    const auto in_image = [&](const Extents& at) { return Extents{at[0] * step, at[1] * step, at[2] * step}; };
    const PixelBox box{in_image(inside.low), Box{in_image(inside.low), in_image(inside.high)}.size()};
    const std::vector<float> values = crop(image, box).values;
    const auto own = rows.objects ? object_tags(read_box(rows.objects, size, box)) : read_box(rows.labels, size, box);
    inside.for_each(shrunk, [&](const Extents& place, int64_t pixel) {
      const int64_t from = box.index_of(in_image(place));
      labels[pixel] = own[from];
      std::copy_n(&values[from * image.channels], image.channels, &shown.values[pixel * image.channels]);
    });
  }
  return draw_overlay(spec, shown, labels);
}

/// Along the axes as the file stores them.
Box stored_box(const Box& box, const Pose& pose) {
  Box stored{pose.to_stored.reorder(box.low), pose.to_stored.reorder(box.high)};
  for (int axis = 0; axis < 3; ++axis) {
    const int64_t last = pose.size[pose.to_stored.axis[axis]] - 1;
    if (pose.to_stored.reversed[axis])
      std::tie(stored.low[axis], stored.high[axis]) = std::pair(last - stored.high[axis], last - stored.low[axis]);
  }
  return stored;
}

CsvRow table_row(const std::string& name, const FoundObject& object, const Pose& pose, const DataSpec& spec) {
  const Piece& piece = object.piece;
  const PixelGrid grid{pose.size, pose.grid.spacing(), pose.is_volume};
  const auto as_vector = [](const Extents& place) {
    return Eigen::Vector3<int64_t>(place.data()).cast<double>().eval();
  };
  const auto pixels = static_cast<double>(piece.pixels);
  Eigen::Vector3d center = Eigen::Vector3d::Zero();
  const auto middle_of = [&](const PixelRun& run) {
    return ((as_vector(grid.place(run.first)) + as_vector(grid.place(run.end - 1))) / 2).eval();
  };
  for (const PixelRun& run : piece.runs) center += static_cast<double>(run.end - run.first) * middle_of(run);
  center /= pixels;
  Eigen::Matrix3d moments = Eigen::Matrix3d::Zero(), steps;
  for (const PixelRun& run : piece.runs) {
    const Eigen::Vector3d offset = middle_of(run) - center;
    const auto length = static_cast<double>(run.end - run.first);
    moments += length * offset * offset.transpose();
    moments(2, 2) += length * (length * length - 1) / 12;
  }
  for (int axis = 0; axis < 3; ++axis) steps.col(axis) = Eigen::Vector3d(pose.grid.steps[axis].data());
  const bool is_solid = pose.is_volume && pose.size[0] > 1;
  moments = (is_solid ? 20 : 16) / std::max(pixels, 1.0) * steps * moments * steps.transpose();
  const Eigen::Vector3d axes =
      Eigen::SelfAdjointEigenSolver<Eigen::Matrix3d>(moments).eigenvalues().cwiseMax(0).cwiseSqrt();

  const std::string unit = pose.grid.unit.empty() ? "" : fmt::format("{}^{}", pose.grid.unit, pose.is_volume ? 3 : 2);
  CsvRow row = {{"image", name}, {"object", object.id}};
  if (!task_rules(spec.task).has_objects)
    row.emplace_back("class", object.number > 0 ? spec.classes.name(object.number) : "");
  row.insert(row.end(), {{"pixels", piece.pixels}, {"size", pixels * grid.pixel_volume()}, {"unit", unit}});
  const auto add_xyz = [&](const std::string& heading, const auto& along) {
    for (int stored = 2; stored >= 0; --stored)
      row.emplace_back(heading + "zyx"[stored], along(stored, pose.to_stored.axis[stored]));
  };
  add_xyz("center_", [&](int stored, int axis) {
    return pose.to_stored.reversed[stored] ? static_cast<double>(pose.size[axis] - 1) - center[axis] : center[axis];
  });
  for (int64_t c = 0; c < spec.in_channels; ++c) {
    const int64_t in_file = spec.channels.empty() ? c : spec.channels[c];
    row.emplace_back(spec.in_channels == 1 ? "mean_intensity" : fmt::format("mean_intensity_{}", in_file),
                     object.intensities[c].value().value_or(NAN));
  }
  const Box box = stored_box(piece.box, pose);
  add_xyz("min_", [&](int stored, int) { return box.low[stored]; });
  add_xyz("max_", [&](int stored, int) { return box.high[stored]; });
  add_xyz("extent_", [&](int stored, int axis) {
    return axis > 0 || pose.is_volume ? static_cast<double>(box.size()[stored]) * grid.spacing[axis] : NAN;
  });
  row.insert(row.end(), {{"major_axis", axes[2]},
                         {"middle_axis", is_solid ? axes[1] : NAN},
                         {"minor_axis", axes[is_solid ? 0 : 1]},
                         {"touches_edge", int64_t{piece.touches_edge}}});
  return row;
}

/// Predicting one image again must not cost the measurements of all the others.
void require_no_other_rows(const fs::path& table, const std::vector<CaseFiles>& cases) {
  // How the rows of these cases start, backwards, so that `lower_bound` finds a row's start.
  std::set<std::string, std::greater<>> starts;
  for (const CaseFiles& files : cases) {
    const std::string timed = csv_text(files.name + kTimePointMark);
    starts.insert({csv_text(files.name) + ',', timed.substr(0, timed.rfind('"'))});
  }
  std::ifstream stream(table);
  std::string row, rest;
  for (std::getline(stream, row); std::getline(stream, row);) {
    // A line break between quotes belongs to a name.
    while (std::ranges::count(row, '"') % 2 != 0 && std::getline(stream, rest)) row += '\n' + rest;
    if (const auto start = starts.lower_bound(row); start != starts.end() && row.starts_with(*start)) continue;
    fail<InputError>(
        "{}: has rows for other images than these, which a new table would lose. Give the table another name, "
        "predict all the images together, or remove it",
        table.string());
  }
}

void warn_of_mixed_units(const std::vector<Companions::Rows>& table, Monitor& monitor) {
  std::set<std::string> units;
  std::vector<std::string> examples;
  for (const Companions::Rows& rows : table) {
    if (!rows.text.empty() && units.insert(rows.unit).second)
      examples.push_back(fmt::format("{} in {}", rows.name, rows.unit));
  }
  if (examples.size() < 2) return;
  monitor.warning(
      fmt::format("the table's sizes cannot all be compared, since the files' pixel sizes have different units or are "
                  "missing: it measures {}. Sort it by the column unit, or give each file its pixel size",
                  join(examples, ", and ")));
}

void add_outlines(const std::vector<FoundObject>& objects, const Image& image, int64_t pass, Outlines& outlines) {
  const Image shell{.size = image.size, .source = image.source};
  const bool is_series = volume_count(shell) > 1;
  Pose pose = Pose::of(is_series ? time_point(shell, 0) : shell);
  // QuPath and Fiji show a picture's pixels as they are stored, whatever its orientation tag says.
  if (const ImageGeometry* file = image.source.geometry.get(); file != nullptr && file->turned)
    pose.to_stored = {file->orientation.axis, file->orientation.reversed};
  const int64_t slices = pose.is_volume ? pose.size[0] : 1;
  const PixelGrid grid{as_volume(image.size)};
  outlines.slices = pose.is_volume ? pose.to_stored.reorder(pose.size)[0] : 1;
  outlines.time_points += grid.size[0] / slices;
  for (const FoundObject& object : objects) {
    for (const PixelRun& run : object.piece.runs) {
      Box box{grid.place(run.first), grid.place(run.end - 1)};
      const int64_t time = pass + box.low[0] / slices;
      box.low[0] = box.high[0] %= slices;
      const auto [low, high] = stored_box(box, pose);
      outlines.boxes.insert(outlines.boxes.end(),
                            {time, object.id, object.number, low[0], low[1], low[2], high[0], high[1], high[2]});
    }
  }
}

}  // namespace

Registry<std::function<OutlineWriter()>>& outline_formats() {
  static auto* registry = new Registry<std::function<OutlineWriter()>>("format of outlines");
  return *registry;
}

Companions::Companions(const PredictOptions& options, const DataSpec& spec, const std::vector<CaseFiles>& cases,
                       fs::path out)
    : options_(options), spec_(spec), out_(std::move(out)) {
  for (const std::string& format : options.outlines) {
    if (outline_formats().entries().empty())
      fail<InputError>(
          "outlines need the command that the Python package brings: install tapeline[formats], as "
          "docs/installation.md says");
    writers_[format == "roi" ? ".zip" : "." + format] = outline_formats().at(format)();
  }
  if (any() && !spec.learns_labels())
    fail<InputError>("a {} model finds no objects, so it has no table of them, overlays or outlines",
                     task_rules(spec.task).name);
  if (options.objects.empty()) return;
  require_csv_file(options.objects);
  require_no_other_rows(options.objects, cases);
}

std::string Companions::table_header() const {
  return csv_line(
      table_row("", {.piece = {.box = {{}, {}}}, .intensities = std::vector<Mean>(spec_.in_channels)}, {}, spec_),
      true);
}

Companions::Made Companions::make(const std::string& name, const ModelCase& input) const {
  Made made{.rows = {.name = name}};
  if (!any()) return made;
  if (const ModelPass& first = input.passes[0]; options_.overlays) {
    made.overlay = encode_png(first.stored ? shrunk_overlay(spec_, first.original, *first.stored)
                                           : draw_overlay(spec_, first.original, first.output.labels));
  }
  if (options_.objects.empty() && writers_.empty()) return made;
  made.outlines.colors = spec_.classes.colors();
  for (int64_t c = 0; c < spec_.classes.size(); ++c) made.outlines.classes.push_back(spec_.classes.name(c));
  for (int64_t pass = 0; pass < std::ssize(input.passes); ++pass) {
    const Image& image = input.passes[pass].original;
    const Pose pose = Pose::of(image);
    const ModelOutput& output = input.passes[pass].output;
    const OutputRows in_memory{.labels = rows_of(output.labels), .objects = rows_of(output.objects)};
    std::vector<FoundObject> objects =
        find_objects(input.passes[pass].stored.value_or(in_memory), spec_.classes, {pose.size, {}, pose.is_volume});
    if (!writers_.empty()) add_outlines(objects, image, pass, made.outlines);
    if (options_.objects.empty()) continue;
    measure_intensities(objects, image);
    made.rows.unit = !pose.grid.unit.empty() ? pose.grid.unit : pose.grid.has_spacing() ? "an unnamed unit" : "pixels";
    for (const FoundObject& object : objects)
      made.rows.text += csv_line(table_row(pass_name(name, input, pass), object, pose, spec_));
  }
  return made;
}

void Companions::write(const std::string& name, const Made& made, bool replaced) const {
  const auto outlines = [&](const std::string& extension) { return result_path(out_ / "outlines", name, extension); };
  const fs::path overlay = result_path(out_ / "overlays", name, ".png");
  for (const auto& file : {overlay, outlines(".geojson"), outlines(".zip")}) {
    if (replaced) remove_result(file);
  }
  if (options_.overlays) write_output(overlay, made.overlay);
  for (const auto& writer : writers_)
    write_output_with(outlines(writer.first), [&](const fs::path& draft) { writer.second(draft, made.outlines); });
}

void Companions::write_table(const std::vector<Rows>& table, Monitor& monitor) const {
  if (options_.objects.empty()) return;
  warn_of_mixed_units(table, monitor);
  std::string text = table_header();
  for (const Rows& rows : table) text += rows.text;
  write_output(options_.objects, text);
}

}  // namespace tapeline
