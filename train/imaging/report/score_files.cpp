#include "train/imaging/report/score_files.h"

#include <tapeline/json.h>

#include "train/imaging/scores/csv.h"

namespace tapeline {
namespace {

void add_values(Json& json, const NamedScores& scores) {
  for (const NamedScore& score : scores) json[score.name] = score.value;
}

void add_means(Json& json, const NamedScores& scores) {
  add_values(json, scores);
  for (const NamedScore& score : scores) {
    if (!score.name.ends_with("_objects")) json[score.name + "_std"] = score.deviation;
  }
}

Json summary_json(const Evaluation& evaluation) {
  Json json = Json::object();
  add_means(json, evaluation.all);
  if (evaluation.tolerance) json.update({{"unit", evaluation.unit}, {"tolerance", evaluation.tolerance}});
  if (evaluation.data_range) json["data_range"] = evaluation.data_range;
  json["chose_checkpoint"] = std::ranges::any_of(evaluation.images, &ImageScore::chose_checkpoint);
  json["trained_on"] = std::ranges::any_of(evaluation.images, &ImageScore::trained_on);
  for (const ClassScore& entry : evaluation.classes) {
    Json own = {{"name", entry.name}};
    add_means(own, entry.all);
    own.update({{"pooled_dice", entry.pooled_dice},
                {"both_empty", entry.both_empty},
                {"missed", entry.missed},
                {"spurious", entry.spurious}});
    json["classes"].push_back(std::move(own));
  }
  return json;
}

}  // namespace

Scores logged_scores(const Evaluation& scores) {
  Scores logged{scores.metric, scores.score};
  if (scores.classes.empty()) return logged;
  logged.others = {{"iou", scores.all.find("iou").value.value_or(NAN)}};
  Json json;
  for (const ClassScore& entry : scores.classes) {
    json["classes"].push_back({{"name", entry.name},
                               {"dice", entry.all.find("dice").value},
                               {"iou", entry.all.find("iou").value},
                               {"pooled_dice", entry.pooled_dice},
                               {"both_empty", entry.both_empty}});
  }
  logged.details = to_text(json);
  return logged;
}

Json scores_json(const Evaluation& evaluation) {
  Json json = summary_json(evaluation);
  for (const ImageScore& image : evaluation.images) {
    Json entry = {{"name", image.name}};
    add_values(entry, image.all);
    if (image.fold) entry["fold"] = image.fold;
    entry.update({{"chose_checkpoint", image.chose_checkpoint}, {"trained_on", image.trained_on}});
    for (size_t label = 0; label < image.all_by_class.size(); ++label) {
      Json own = {{"name", evaluation.classes[label].name}};
      add_values(own, image.all_by_class[label]);
      entry["classes"].push_back(std::move(own));
    }
    json["images"].push_back(std::move(entry));
  }
  return json;
}

std::string study_scores_text(const Evaluation& preferred, const Evaluation& latest) {
  Json json = scores_json(preferred);
  json["latest_weights"] = summary_json(latest);
  return to_text(json, 2) + "\n";
}

std::string scores_csv(const Evaluation& evaluation) {
  const bool by_class = !evaluation.classes.empty();
  const NamedScores& columns = by_class ? evaluation.classes[0].all : evaluation.all;
  std::string text;
  for (const ImageScore& image : evaluation.images) {
    for (size_t label = 0; label < (by_class ? evaluation.classes.size() : 1); ++label) {
      std::vector<CsvCell> headings, cells;
      const auto add = [&](std::string heading, CsvCell cell) {
        headings.emplace_back(std::move(heading));
        cells.push_back(std::move(cell));
      };
      add("name", image.name);
      if (by_class) add("class", evaluation.classes[label].name);
      for (const NamedScore& column : columns)
        add(column.name, (by_class ? image.all_by_class[label] : image.all).find(column.name).value.value_or(NAN));
      if (by_class) add("unit", evaluation.unit);
      if (image.fold) add("fold", *image.fold);
      add("chose_checkpoint", int64_t{image.chose_checkpoint});
      add("trained_on", int64_t{image.trained_on});
      if (text.empty()) text = csv_line(headings);
      text += csv_line(cells);
    }
  }
  return text;
}

}  // namespace tapeline
