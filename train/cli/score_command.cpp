#include <tapeline/check.h>
#include <tapeline/plugin.h>
#include <tapeline/text.h>

#include "train/cli/console.h"
#include "train/cli/score_output.h"
#include "train/imaging/config/keys.h"
#include "train/imaging/predict/score_results.h"

namespace tapeline::cli {
namespace {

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

}  // namespace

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
  if (const config::Field field = config::classes(results.predicted_classes);
      !classes.empty() && !field.read(config::parse_document(classes, "--predicted-classes", ".")))
    fail<InputError>("--predicted-classes must be {}, not '{}'", field.values, classes);
  for (const std::string& plugin : plugins) load_plugin(plugin);
  return scores.report([&] { return score_results(results, Console().monitor()); }, arguments.json);
}

}  // namespace tapeline::cli
