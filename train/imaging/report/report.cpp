#include "train/imaging/report/report.h"

#include <fmt/core.h>

#include <cmath>

#include "train/imaging/report/page.h"

namespace tapeline {

void Report::add(const LogEntry& entry) {
  if (const auto* validation = std::get_if<ValidationRecord>(&entry)) {
    score_.add(validation->step, validation->score);
    return;
  }
  const auto& record = std::get<StepRecord>(entry);
  loss_.add(record.step, record.loss);
  lr_.add(record.step, record.lr);
  log_scale_.add(record.step, std::log2(record.loss_scale));
  skipped_steps_ += record.skipped ? 1 : 0;
}

std::string Report::html(const std::string& title, const Config& config, const RunRecord& record,
                         const Evaluation& latest, const Gallery& gallery) const {
  Page page(title, fmt::format("tapeline {}, fingerprint {}", record.provenance.version, record.fingerprint));
  std::vector<Page::Fact> facts = {{"Step", fmt::format("{} of {}", record.step, config.train.steps)}};
  if (record.last) facts.push_back({"Latest validation", describe_score(record.last->metric, record.last->score)});
  if (record.best) {
    facts.push_back({fmt::format("Best, at step {}; it decides best.safetensors", record.best->step),
                     describe_score(record.best->metric, record.best->score)});
  }
  facts.push_back({"Precision", config.precision.dtype});
  if (skipped_steps_ > 0) facts.push_back({"Skipped steps", std::to_string(skipped_steps_)});
  page.add_facts(facts);

  std::vector<Page::Chart> charts = {{"Training loss", {{&loss_}}}};
  if (record.last) charts.push_back({"Validation " + find_metric(record.last->metric).heading(), {{&score_}}});
  if (config.schedule.type != "constant" || config.schedule.warmup_steps > 0)
    charts.push_back({"Learning rate", {{&lr_}}});
  if (config.precision.grad_scaler.enabled.value_or(false)) charts.push_back({"Loss scale (log₂)", {{&log_scale_}}});
  page.add_charts(charts, config.train.steps);

  page.add_scores("Scores of the latest weights", latest, gallery.colors);
  page.add_cases("Worst validation images", gallery.worst(), latest.metric);
  page.add_cases("Best validation images", gallery.best(), latest.metric);
  page.add_image_table(latest);
  page.add_config(config);
  return page.html();
}

}  // namespace tapeline
