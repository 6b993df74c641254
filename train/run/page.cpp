#include <fmt/core.h>
#include <tapeline/page.h>

#include <deque>

#include "train/run/open_files.h"
#include "train/run/report.h"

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
.warning { border-left: 4px solid #f08a1c; padding: .2em .8em; white-space: pre-line; }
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

std::string swatch(const std::string& color) {
  return fmt::format(R"(<span class="swatch" style="background:{}"></span>)", escaped(color));
}

std::string key(const std::string& color, std::string_view text) {
  return fmt::format(R"(<span class="key">{}{}</span> )", swatch(color), escaped(text));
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

void Page::add_warnings(const std::vector<std::string>& warnings) {
  for (const std::string& text : warnings)
    html_ += fmt::format("<p class=\"warning\">Warning: {}</p>\n", escaped(text));
}

void Page::add_keys(const std::string& label, const std::vector<Key>& keys) {
  html_ += fmt::format(R"(<p class="muted">{}: )", escaped(label));
  for (const auto& [color, meaning] : keys) html_ += key(color, meaning);
  html_ += "</p>";
}

void Page::add_folded_table(const std::string& summary, const TextTable& table) {
  html_ += fmt::format("<details><summary>{}</summary>", escaped(summary));
  add_table(table);
  html_ += "</details>\n";
}

void Page::add_pictures(const std::string& title, const std::string& subtitle, const std::vector<Picture>& pictures) {
  html_ += fmt::format(R"(<p><b>{}</b> <span class="muted">{}</span></p><div class="panels">)", escaped(title),
                       escaped(subtitle));
  for (const auto& [caption, png] : pictures) {
    html_ +=
        fmt::format(R"(<figure><img alt="{0}" src="data:image/png;base64,{1}"><figcaption>{0}</figcaption></figure>)",
                    escaped(caption), base64(png));
  }
  html_ += "</div>\n";
}

void Page::add_charts(const std::vector<Chart>& charts, int64_t total_steps) {
  html_ += R"(<div class="charts">)";
  for (const auto& [heading, lines, legend] : charts) {
    const std::string svg = Curve::svg(lines, total_steps);
    if (svg.empty()) continue;
    html_ += fmt::format("<div><h2>{}</h2>{}", escaped(heading), svg);
    for (size_t index = 0; index < legend.size(); ++index) html_ += key(line_color(index), legend[index]);
    html_ += "</div>\n";
  }
  html_ += "</div>\n";
}

void Page::add_curves(const std::vector<Runs>& runs) {
  std::deque<Report> logs;
  std::vector<Chart> charts = {{"Training loss"}};
  int64_t steps = 1;
  for (size_t index = 0; index < runs.size(); ++index) {
    charts[0].legend.push_back(runs[index].name);
    for (const RunFolder& folder : runs[index].folders) {
      Report& log = logs.emplace_back();
      std::string metric;
      MetricsReader reader(folder.metrics);
      while (const std::optional<LogEntry> entry = reader.next()) {
        log.add(*entry);
        steps = std::max(steps, std::visit([](const auto& record) { return record.step; }, *entry));
        if (const auto* validation = std::get_if<ValidationRecord>(&*entry)) metric = validation->metric;
      }
      charts[0].lines.push_back({&log.loss(), index});
      if (metric.empty()) continue;
      const std::string heading = "Validation " + find_metric(metric).heading();
      const auto chart = std::ranges::find(charts, heading, &Chart::heading);
      (chart != charts.end() ? *chart : charts.emplace_back(Chart{heading})).lines.push_back({&log.score(), index});
    }
  }
  add_charts(charts, steps);
}

void Page::add_config(const RunConfig& config) {
  html_ += fmt::format("<details><summary>Config</summary><pre>{}</pre></details>\n", escaped(to_yaml(config)));
}

}  // namespace tapeline
