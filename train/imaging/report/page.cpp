#include "train/imaging/report/page.h"

#include <fmt/core.h>
#include <tapeline/text.h>

namespace tapeline {
namespace {

constexpr const char* kHead = R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark; --faint: #8884; --muted: #777f8a; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em; }
h1 { margin-bottom: 0; overflow-wrap: anywhere; }
h2 { margin: 1.6em 0 .4em; font-size: 1.2em; }
.muted, figcaption, th { color: var(--muted); font-weight: normal; }
.facts { display: flex; flex-wrap: wrap; gap: .8em; margin: 1em 0; }
.facts div { border: 1px solid var(--faint); border-radius: 8px; padding: .5em 1em; }
.facts b { display: block; font-size: 1.3em; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 400px), 1fr)); gap: 0 2em; }
svg text { font-size: 12px; fill: var(--muted); }
svg .grid { stroke: var(--faint); }
polyline { fill: none; stroke-width: 1.6; stroke-linejoin: round; stroke-opacity: .85; }
table { display: block; overflow-x: auto; margin: .8em 0; border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .25em .7em; text-align: right; white-space: nowrap; border-bottom: 1px solid var(--faint); }
th:first-child, td:first-child { text-align: left; padding-left: 0; }
.key { margin-right: 1.2em; }
.swatch { display: inline-block; width: .8em; height: .8em; margin-right: .5em; border-radius: 2px; }
.panels { display: grid; grid-template-columns: repeat(4, 1fr); gap: .5em; }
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

std::string css(const Color& color) { return fmt::format("rgb({},{},{})", color[0], color[1], color[2]); }

std::string swatch(const std::string& color) {
  return fmt::format(R"(<span class="swatch" style="background:{}"></span>)", color);
}

std::string key(const std::string& color, std::string_view text) {
  return fmt::format(R"(<span class="key">{}{}</span> )", swatch(color), escaped(text));
}

std::string error_keys(const std::string& metric) {
  using Meanings = std::vector<const char*>;
  const Meanings meanings = metric == "psnr" ? Meanings{"too low", "too high, by up to a quarter of the target's range"}
                            : metric == "f1" ? Meanings{"true object without a match", "predicted one without", "both"}
                                             : Meanings{"missed", "spurious", "another class"};
  std::string keys;
  for (size_t index = 0; index < meanings.size(); ++index) keys += key(css(kErrorColors[index]), meanings[index]);
  return fmt::format(R"(<p class="muted">Errors: {}</p>)", keys);
}

}  // namespace

Page::Page(const std::string& title, const std::string& subtitle)
    : html_(fmt::format("{0}<title>{1}</title></head><body>\n<h1>{1}</h1><div class=\"muted\">{2}</div>\n", kHead,
                        escaped(title), escaped(subtitle))) {}

void Page::add_facts(const std::vector<Fact>& facts) {
  html_ += R"(<div class="facts">)";
  for (const auto& [label, value] : facts)
    html_ += fmt::format(R"(<div><span class="muted">{}</span><b>{}</b></div>)", escaped(label), escaped(value));
  html_ += "</div>\n";
}

void Page::add_heading(const std::string& text) { html_ += fmt::format("<h2>{}</h2>", escaped(text)); }
void Page::add_note(const std::string& text) { html_ += fmt::format("<p class=\"muted\">{}</p>\n", escaped(text)); }

void Page::add_table(const TextTable& table, const std::vector<std::string>& colors) {
  if (table.empty()) return;
  html_ += "<table>";
  for (size_t row = 0; row < table.size(); ++row) {
    html_ += "<tr>";
    for (size_t column = 0; column < table[row].size(); ++column) {
      const bool has_color = column == 0 && row > 0 && row <= colors.size();
      html_ += fmt::format("<{0}>{1}{2}</{0}>", row == 0 ? "th" : "td", has_color ? swatch(colors[row - 1]) : "",
                           escaped(table[row][column]));
    }
    html_ += "</tr>\n";
  }
  html_ += "</table>\n";
}

void Page::add_charts(const std::vector<Chart>& charts, int64_t total_steps, const std::vector<std::string>& legend) {
  html_ += R"(<div class="charts">)";
  for (const auto& [heading, lines] : charts) {
    if (const std::string svg = Curve::svg(lines, total_steps); !svg.empty())
      html_ += fmt::format("<div><h2>{}</h2>{}</div>\n", escaped(heading), svg);
  }
  html_ += "</div>\n<div>";
  for (size_t index = 0; index < legend.size(); ++index) html_ += key(line_color(index), legend[index]);
  html_ += "</div>\n";
}

void Page::add_scores(const std::string& heading, const Evaluation& evaluation, const std::vector<Color>& colors) {
  if (evaluation.images.empty()) return;
  add_heading(heading);
  std::vector<std::string> swatches;
  for (size_t label = 0; label < std::min(colors.size(), evaluation.classes.size()); ++label)
    swatches.push_back(css(colors[label]));
  for (const TextTable& table : summary_tables(evaluation)) add_table(table, swatches);
  add_note(join(score_notes(evaluation), " "));
}

void Page::add_cases(const std::string& heading, const std::vector<const Preview*>& cases, const std::string& metric) {
  if (cases.empty()) return;
  constexpr std::array kCaptions = {"input", "target", "prediction", "errors"};
  add_heading(heading);
  html_ += error_keys(metric);
  for (const Preview* preview : cases) {
    const Panels& drawn = preview->panels;
    html_ +=
        fmt::format(R"(<p><b>{}</b> <span class="muted">{}{}</span></p><div class="panels">)", escaped(preview->name),
                    describe_score(metric, preview->score), drawn.slice ? fmt::format(", slice {}", *drawn.slice) : "");
    const std::array panels = {&drawn.input, &drawn.target, &drawn.prediction, &drawn.errors};
    for (size_t index = 0; index < kCaptions.size(); ++index) {
      html_ +=
          fmt::format(R"(<figure><img alt="{0}" src="data:image/png;base64,{1}"><figcaption>{0}</figcaption></figure>)",
                      kCaptions[index], base64(encode_png(*panels[index])));
    }
    html_ += "</div>\n";
  }
}

void Page::add_image_table(const Evaluation& evaluation) {
  if (evaluation.images.empty()) return;
  html_ += fmt::format("<details><summary>All {} validation images</summary>", evaluation.images.size());
  add_table(image_table(evaluation));
  html_ += "</details>\n";
}

void Page::add_config(const Config& config) {
  html_ += fmt::format("<details><summary>Config</summary><pre>{}</pre></details>\n", escaped(to_yaml(config)));
}

}  // namespace tapeline
