#include "train/report/report.h"

#include <fmt/core.h>

#include <cmath>

namespace tapeline {
namespace {

constexpr const char* kHead = R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark; --faint: #8884; --muted: #777f8a; --accent: #2f7de1; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1000px; margin: 2em auto; padding: 0 1em; }
h1 { margin-bottom: 0; overflow-wrap: anywhere; }
h2 { margin: 1.6em 0 .4em; font-size: 1.2em; }
.muted, figcaption, th { color: var(--muted); font-weight: normal; }
.facts { display: flex; flex-wrap: wrap; gap: .8em; margin: 1em 0; }
.facts div { border: 1px solid var(--faint); border-radius: 8px; padding: .5em 1em; }
.facts b { display: block; font-size: 1.3em; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 400px), 1fr)); gap: 0 2em; }
svg text { font-size: 12px; fill: var(--muted); }
svg .grid { stroke: var(--faint); }
polyline { fill: none; stroke: var(--accent); stroke-width: 1.6; stroke-linejoin: round; }
circle { fill: var(--accent); }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .25em 1em; text-align: right; border-bottom: 1px solid var(--faint); }
th:first-child, td:first-child { text-align: left; padding-left: 0; overflow-wrap: anywhere; }
.swatch { display: inline-block; width: .8em; height: .8em; margin-right: .5em; border-radius: 2px; }
.panels { display: grid; grid-template-columns: repeat(3, 1fr); gap: .5em; }
figure { margin: 0; }
img { display: block; width: 100%; max-height: 420px; object-fit: contain; image-rendering: pixelated; }
p { margin: 1em 0 .3em; overflow-wrap: anywhere; }
details { margin: 1em 0; }
pre { overflow-x: auto; }
</style>
)";

std::string escaped(std::string_view text) {
  std::string result;
  for (const char c : text) {
    const bool is_markup = std::string_view("&<>\"'").find(c) != std::string_view::npos;
    result += is_markup ? fmt::format("&#{};", int{c}) : std::string(1, c);
  }
  return result;
}

std::string base64(std::string_view bytes) {
  constexpr std::string_view kDigits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string text;
  for (size_t start = 0; start < bytes.size(); start += 3) {
    const size_t count = std::min<size_t>(3, bytes.size() - start);
    uint32_t group = 0;
    for (size_t i = 0; i < count; ++i) group |= uint32_t{static_cast<uint8_t>(bytes[start + i])} << (16 - 8 * i);
    for (size_t i = 0; i < 4; ++i) text += i <= count ? kDigits[group >> (18 - 6 * i) & 63] : '=';
  }
  return text;
}

std::string fact(const std::string& label, const std::string& value) {
  return fmt::format(R"(<div><span class="muted">{}</span><b>{}</b></div>)", label, escaped(value));
}

std::string class_table(const Evaluation& evaluation, const std::vector<Color>& colors) {
  if (evaluation.classes.empty()) return "";
  std::string rows;
  for (size_t label = 0; label < evaluation.classes.size(); ++label) {
    const ClassScore& entry = evaluation.classes[label];
    const Color color = label < colors.size() ? colors[label] : Color{};
    rows += fmt::format(R"html(<tr><td><span class="swatch" style="background:rgb({},{},{})"></span>{}</td>)html"
                        "<td>{}</td><td>{}</td><td>{}</td><td>{}</td></tr>\n",
                        color[0], color[1], color[2], escaped(entry.name), format_score(entry.dice),
                        format_score(entry.iou), format_score(entry.pooled_dice), entry.both_empty);
  }
  return "<h2>Classes</h2><table><tr><th>Class</th><th>Dice</th><th>IoU</th><th>Dice of all pixels</th>"
         "<th>Both empty</th></tr>\n" +
         rows +
         R"(</table><p class="muted">Dice and IoU are means over the images. )"
         "Those where a class is neither there nor predicted are counted as both empty, and left out.</p>";
}

std::string previews(const char* heading, const std::vector<const Preview*>& chosen, const std::string& metric) {
  constexpr std::array kCaptions = {"input", "target", "prediction"};
  std::string html = chosen.empty() ? "" : fmt::format("<h2>{}</h2>", heading);
  for (const Preview* preview : chosen) {
    html += fmt::format(R"(<p><b>{}</b> <span class="muted">{}{}</span></p><div class="panels">)",
                        escaped(preview->name), describe_score(metric, preview->score),
                        preview->panels.slice ? fmt::format(", slice {}", *preview->panels.slice) : "");
    const std::array panels = {&preview->panels.input, &preview->panels.target, &preview->panels.prediction};
    for (size_t index = 0; index < kCaptions.size(); ++index) {
      html +=
          fmt::format(R"(<figure><img alt="{0}" src="data:image/png;base64,{1}"><figcaption>{0}</figcaption></figure>)",
                      kCaptions[index], base64(encode_png(*panels[index])));
    }
    html += "</div>\n";
  }
  return html;
}

std::string image_table(const Evaluation& evaluation) {
  if (evaluation.images.empty()) return "";
  std::string rows;
  for (const ImageScore& image : evaluation.images) {
    rows += fmt::format("<tr><td>{}</td><td>{}</td></tr>\n", escaped(image.name), format_score(image.score));
  }
  return fmt::format("<details><summary>All {} validation images</summary><table>{}</table></details>\n",
                     evaluation.images.size(), rows);
}

}  // namespace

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
  std::string page = kHead;
  page += fmt::format(
      "<title>{0}</title></head><body>\n<h1>{0}</h1>"
      R"(<div class="muted">tapeline {1}, fingerprint {2}</div><div class="facts">)",
      escaped(title), escaped(record.provenance.version), escaped(record.fingerprint));
  page += fact("Step", fmt::format("{} of {}", record.step, config.train.steps));
  if (record.last) page += fact("Latest validation", describe_score(record.last->metric, record.last->score));
  if (record.best) {
    page += fact(fmt::format("Best, at step {}", record.best->step),
                 describe_score(record.best->metric, record.best->score));
  }
  page += fact("Precision", config.precision.dtype);
  if (skipped_steps_ > 0) page += fact("Skipped steps", std::to_string(skipped_steps_));

  page += "</div>\n<div class=\"charts\">";
  const auto chart = [&](const std::string& heading, const Curve& curve) {
    if (!curve.empty()) page += fmt::format("<div><h2>{}</h2>{}</div>\n", heading, curve.svg(config.train.steps));
  };
  chart("Training loss", loss_);
  if (record.last) chart("Validation " + find_metric(record.last->metric).heading(), score_);
  if (config.schedule.type != "constant" || config.schedule.warmup_steps > 0) chart("Learning rate", lr_);
  if (config.precision.grad_scaler.enabled.value_or(false)) chart("Loss scale (log₂)", log_scale_);
  page += "</div>\n" + class_table(latest, gallery.colors);

  page += previews("Best validation images", gallery.best(), latest.metric);
  page += previews("Worst validation images", gallery.worst(), latest.metric);
  page += image_table(latest);
  return page + "<details><summary>Config</summary><pre>" + escaped(to_yaml(config)) +
         "</pre></details>\n</body></html>\n";
}

}  // namespace tapeline
