#include "train/cli/score_output.h"

#include <tapeline/config_table.h>
#include <tapeline/files.h>
#include <tapeline/predictor.h>
#include <tapeline/text.h>

#include "train/cli/console.h"
#include "train/cli/json_output.h"
#include "train/imaging/report/score_files.h"
#include "train/imaging/report/score_tables.h"
#include "train/imaging/tasks/task.h"

namespace tapeline::cli {
namespace {

void read_option(const char* option, const std::string& text, const config::Field& field) {
  if (!text.empty() && !field.read(config::parse_document(text, option, ".")))
    fail<InputError>("{} must be {}, not '{}'", option, field.values, text);
}

}  // namespace

void ScoreArguments::declare(Arguments& arguments) {
  arguments.add("--csv", "FILE", csv_, "Also write a row for each image and class to this file");
  arguments.add("--tolerance", "LENGTH", tolerance_, "Of the surface Dice, in the files' unit of length. Default: 1");
  arguments.add("--data-range", "RANGE", data_range_,
                "Of PSNR and SSIM. Default: 255 for 8 bits, else the targets' range");
  arguments.add("--score", "NAME", custom_, "A plugin's score, or {type: NAME, option: value}; may be repeated");
}

ScoresConfig ScoreArguments::config() const {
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

int ScoreArguments::report(const std::function<Evaluation()>& evaluate, bool json) const {
  if (!csv_.empty()) require_replaceable(csv_);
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
             iou ? ", IoU " + format_score(iou) : "");
}

}  // namespace tapeline::cli
