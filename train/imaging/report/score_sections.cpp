#include "train/imaging/report/score_sections.h"

#include <fmt/core.h>
#include <tapeline/text.h>

namespace tapeline {
namespace {

std::string css(const Color& color) { return fmt::format("rgb({},{},{})", color[0], color[1], color[2]); }

std::vector<Page::Key> error_keys(const std::string& metric) {
  using Meanings = std::vector<const char*>;
  const Meanings meanings = metric == "psnr" ? Meanings{"too low", "too high, by up to a quarter of the target's range"}
                            : metric == "f1" ? Meanings{"true object without a match", "predicted one without", "both"}
                                             : Meanings{"missed", "spurious", "another class"};
  std::vector<Page::Key> keys;
  for (size_t index = 0; index < meanings.size(); ++index) keys.push_back({css(kErrorColors[index]), meanings[index]});
  return keys;
}

}  // namespace

void add_scores(Page& page, const std::string& heading, const Evaluation& evaluation,
                const std::vector<Color>& colors) {
  if (evaluation.images.empty()) return;
  page.add_heading(heading);
  std::vector<std::string> swatches;
  for (size_t label = 0; label < std::min(colors.size(), evaluation.classes.size()); ++label)
    swatches.push_back(css(colors[label]));
  for (const TextTable& table : summary_tables(evaluation)) page.add_table(table, swatches);
  page.add_note(join(score_notes(evaluation), " "));
}

void add_cases(Page& page, const std::string& heading, const std::vector<const Preview*>& cases,
               const std::string& metric) {
  if (cases.empty()) return;
  page.add_heading(heading);
  page.add_keys("Errors", error_keys(metric));
  for (const Preview* preview : cases) {
    const Panels& drawn = preview->panels;
    const std::string slice = drawn.slice ? fmt::format(", slice {}", *drawn.slice) : "";
    page.add_pictures(preview->name, describe_score(metric, preview->score) + slice,
                      {{"input", encode_png(drawn.input)},
                       {"target", encode_png(drawn.target)},
                       {"prediction", encode_png(drawn.prediction)},
                       {"errors", encode_png(drawn.errors)}});
  }
}

void add_image_table(Page& page, const Evaluation& evaluation) {
  if (evaluation.images.empty()) return;
  page.add_folded_table(fmt::format("All {} validation images", evaluation.images.size()), image_table(evaluation));
}

}  // namespace tapeline
