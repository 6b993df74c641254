// `tapeline predict`, `eval` and `score`.
#include <tapeline/files.h>
#include <tapeline/plugin.h>
#include <tapeline/text.h>

#include <charconv>

#include "train/cli/console.h"
#include "train/cli/json_output.h"
#include "train/imaging/config/keys.h"
#include "train/imaging/predict/evaluation.h"
#include "train/imaging/report/report.h"
#include "train/imaging/scores/tables.h"

namespace tapeline::cli {
namespace {

/// From "256", "96x128" or "64,96,96".
Shape parse_tile(const std::string& text) {
  Shape tile;
  for (size_t start = 0; !text.empty() && start <= text.size();) {
    const size_t end = std::min(text.find_first_of(",x", start), text.size());
    int side = 0;
    const auto parsed = std::from_chars(text.data() + start, text.data() + end, side);
    if (parsed.ec != std::errc() || parsed.ptr != text.data() + end || tile.size() == 3) {
      fail<InputError>("--tile must be a size such as 512, 256x384 or 64x96x96, not '{}'", text);
    }
    tile.push_back(side);
    start = end + 1;
  }
  return tile;
}

void read_option(const char* option, const std::string& text, const config::Field& field) {
  if (!text.empty() && !field.read(config::parse_document(text, option, ".")))
    fail<InputError>("{} must be {}, not '{}'", option, field.values, text);
}

/// Declares the arguments that both commands share, and their own, and parses all. `finish` sees the options before the
/// model is loaded.
Predictor parse_predictor(Arguments& arguments, const std::function<void(PredictOptions&)>& declare_own,
                          const std::function<void(PredictOptions&)>& finish = {}) {
  PredictOptions options;
  std::string model, tile, device = "cpu";
  std::optional<int64_t> memory;
  Words plugins;
  arguments.add("model", "PATH", model, "A run folder, whose best weights are preferred, a study, or a model file",
                Arguments::kRequired);
  declare_own(options);
  arguments.add("--tile", "SIZE", tile, "Such as 512 or 64x96x96. Default: the largest that --memory allows");
  arguments.add("--memory", "MIB", memory, "The limit for one image and the work on it. Default: 1536");
  arguments.flag("--average-flips", options.average_flips, "Average over the mirror images that training used");
  arguments.flag("--accept-unlike", options.accept_unlike, "Also take inputs that are unlike the training images");
  arguments.add("--clean-up", "RULES", options.clean_up,
                "auto (the default) for what validation chose, none, or a list such as largest,holes,tumour:min=50");
  arguments.add("--device", "DEVICE", device, "cpu (the default), cuda, cuda:N, xla or xla:N");
  arguments.flag("--portable-bits", options.portable_bits, "On CUDA, give the CPU's very results, without cuDNN");
  arguments.add("--precision", "DTYPE", options.precision, "float32 (the default), bfloat16, float16 or mixed");
  arguments.add("--plugin", "LIBRARY", plugins, "A plugin to load; may be repeated");
  arguments.parse();

  read_option("--device", std::string(device), config::device(device));
  read_option("--precision", std::string(options.precision), config::precision(options.precision));
  options.device = Device::parse(device);
  options.tile = parse_tile(tile);
  options.memory_mib = memory.value_or(options.memory_mib);
  for (const std::string& plugin : plugins) load_plugin(plugin);
  if (finish) finish(options);
  return Predictor(model, options);
}

/// The settings say what the files mean, as they would in a config.
Config read_settings(Words settings, const std::string& task) {
  const Words known = {"data.classes",     "data.ignore",        "data.threshold", "data.mask_channel",
                       "data.mask_layers", "data.nearest_class", "data.nodata",    "data.task"};
  for (const std::string& setting : settings) {
    const auto is_meant = [&](const std::string& key) {
      return setting.starts_with(key + "=") || setting.starts_with(key + ".");
    };
    if (std::ranges::none_of(known, is_meant)) fail<InputError>("'{}' sets none of {}", setting, join(known, ", "));
  }
  if (!task.empty()) settings.push_back("data.task=" + task);
  return parse_config("data: {train: {images: unused, targets: unused}}", "score", settings);
}

/// The options that `eval` and `score` share.
class ScoreArguments {
 public:
  void declare(Arguments& arguments) {
    arguments.add("--csv", "FILE", csv_, "Also write a row for each image and class to this file");
    arguments.add("--tolerance", "LENGTH", tolerance_, "Of the surface Dice, in the files' unit of length. Default: 1");
    arguments.add("--data-range", "RANGE", data_range_,
                  "Of PSNR and SSIM. Default: 255 for 8 bits, else the targets' range");
    arguments.add("--score", "NAME", custom_, "A plugin's score, or {type: NAME, option: value}; may be repeated");
  }

  /// Once the arguments are parsed.
  ScoresConfig config() const {
    ScoresConfig scores;
    read_option("--tolerance", tolerance_, config::typed(&scores.tolerance, option::number()));
    read_option("--data-range", data_range_, config::typed(&scores.data_range, option::number(option::kPositive)));
    for (const std::string& text : custom_) {
      std::vector<Component> some;
      read_option("--score", text, config::components(some, custom_scores()));
      scores.custom.insert(scores.custom.end(), some.begin(), some.end());
    }
    return scores;
  }

  /// Prints what `evaluate` gives and writes the CSV file, also when it ends in a BatchError, which is passed on.
  int report(const std::function<Evaluation()>& evaluate, bool json) const {
    if (!csv_.empty()) require_csv_file(csv_);
    const auto show = [&](const Evaluation& evaluation, const Words& failures) {
      const bool has_scores = !evaluation.images.empty();
      if (json) {
        Json all = has_scores ? scores_json(evaluation) : Json::object();
        all["failures"] = failures;
        print_json(all);
      } else if (has_scores) {
        print_text_table(image_table(evaluation));
        print_summary(evaluation);
        if (!failures.empty()) fmt::print("These scores leave out the files that have problems.\n");
      }
      if (has_scores && !csv_.empty()) write_output(csv_, scores_csv(evaluation));
    };
    try {
      show(evaluate(), {});
    } catch (const BatchError& error) {
      show(error.outcome().evaluation, error.outcome().failures);
      throw;
    }
    return kDone;
  }

 private:
  std::string csv_, tolerance_, data_range_;
  Words custom_;
};

}  // namespace

int predict_command(Arguments& arguments) {
  Words inputs;
  std::string out;
  Predictor predictor = parse_predictor(arguments, [&](PredictOptions& options) {
    arguments.add("inputs", "PATH", inputs, "Image files, or folders of them", Arguments::kRequired);
    arguments.add("--out", "DIR", out, "Where the results go, each under its input's stem", Arguments::kRequired);
    arguments.flag("--probabilities", options.probabilities,
                   "Also write each class's probability to DIR/probabilities");
    arguments.add("--objects", "FILE", options.objects, "Also write a CSV table with a row for each object or piece");
    arguments.flag("--overlays", options.overlays, "Also draw each result over its image, in DIR/overlays");
    arguments.add("--outlines", "FORMAT", options.outlines,
                  "Also write outlines to DIR/outlines: geojson for QuPath, roi for Fiji");
  });
  if (out.empty()) fail<InputError>("--out must name a folder");
  Console console;
  const auto report = [&](const BatchError::Outcome& outcome) {
    const size_t count = outcome.written.size();
    if (arguments.json) return print_json({{"results", outcome.written}, {"failures", outcome.failures}});
    fmt::print("Wrote {} result{} to {}\n", count, count == 1 ? "" : "s", out);
    return int{kDone};
  };
  try {
    return report({.written = predictor.predict_files({inputs.begin(), inputs.end()}, out, console.monitor())});
  } catch (const BatchError& error) {
    report(error.outcome());
    throw;
  }
}

int eval_command(Arguments& arguments) {
  Words images;
  std::string targets, scored;
  ScoreArguments scores;
  const auto declare = [&](PredictOptions&) {
    arguments.add("--images", "DIR", images, "A folder of images, or a pattern with {id}; several give the channels",
                  Arguments::kRequired);
    arguments.add("--targets", "DIR", targets, "A folder of their masks or target images, or a pattern",
                  Arguments::kRequired);
    arguments.add("--scored", "DIR", scored, "Masks whose pixels that are not 0 alone count");
    scores.declare(arguments);
  };
  Predictor predictor =
      parse_predictor(arguments, declare, [&](PredictOptions& options) { options.scores = scores.config(); });
  const Folders folders{{images.begin(), images.end()}, targets, scored};
  return scores.report([&] { return predictor.evaluate(folders, Console().monitor()); }, arguments.json);
}

int score_command(Arguments& arguments) {
  std::string predictions, targets, scored, task, classes;
  Words images, settings, plugins;
  ScoreArguments scores;
  arguments.add("settings", "KEY=VALUE", settings,
                "What the masks mean, as in a config: data.classes, data.ignore, ...");
  arguments.add("--predictions", "DIR", predictions, "A folder of results, or a pattern with {id}",
                Arguments::kRequired);
  arguments.add("--targets", "DIR", targets, "A folder of masks or target images, or a pattern", Arguments::kRequired);
  arguments.add("--task", "TASK", task, "segmentation (the default), instances or regression");
  arguments.add("--predicted-classes", "LIST", classes,
                "The predictions' value for each class, such as [0, 1, 2], if the targets have others");
  arguments.add("--scored", "DIR", scored, "Masks whose pixels that are not 0 alone count");
  arguments.add("--images", "DIR", images, "The inputs, for their pixels without data and for their own scores");
  scores.declare(arguments);
  arguments.add("--plugin", "LIBRARY", plugins, "A plugin to load; may be repeated");
  arguments.parse();

  ResultsToScore results{read_settings(settings, task), predictions};
  results.config.scores = scores.config();
  results.config.data.train = {{images.begin(), images.end()}, targets, scored};
  read_option("--predicted-classes", classes, config::classes(results.predicted_classes));
  for (const std::string& plugin : plugins) load_plugin(plugin);
  return scores.report([&] { return score_results(results, Console().monitor()); }, arguments.json);
}

void print_text_table(const std::vector<Words>& table) {
  std::string alignment(table[0].size(), 'r');
  alignment[0] = 'l';
  print_table(table, alignment);
}

void print_summary(const Evaluation& evaluation) {
  for (const TextTable& table : summary_tables(evaluation)) {
    fmt::print("\n");
    print_text_table(table);
  }
  fmt::print("\n{}\n", join(score_notes(evaluation), "\n"));
  const std::optional<double> iou = evaluation.all.find("iou").value;
  const char* start = evaluation.images[0].objects ? "Object" : iou ? "Mean foreground" : "Mean";
  fmt::print("\n{} {}{}\n", start, describe_score(evaluation.metric, evaluation.score),
             iou ? ", IoU " + format_cell({"iou", iou}) : "");
}

}  // namespace tapeline::cli
