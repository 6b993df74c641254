#pragma once

#include "train/imaging/report/curve.h"
#include "train/imaging/report/gallery.h"
#include "train/imaging/report/score_tables.h"

namespace tapeline {

/// Builds an HTML page that loads nothing and runs no script. All that it is given stays text. Parts without content
/// are left out.
class Page {
 public:
  struct Fact {
    std::string label;
    std::string value;
  };
  struct Chart {
    std::string heading;
    std::vector<Curve::Line> lines;
  };

  Page(const std::string& title, const std::string& subtitle);

  void add_facts(const std::vector<Fact>& facts);
  void add_heading(const std::string& text);
  void add_note(const std::string& text);
  /// `colors` are CSS, for the first rows.
  void add_table(const TextTable& table, const std::vector<std::string>& colors = {});
  /// `legend` names the lines' colours.
  void add_charts(const std::vector<Chart>& charts, int64_t total_steps, const std::vector<std::string>& legend = {});
  void add_scores(const std::string& heading, const Evaluation& evaluation, const std::vector<Color>& colors);
  void add_cases(const std::string& heading, const std::vector<const Preview*>& cases, const std::string& metric);
  void add_image_table(const Evaluation& evaluation);
  void add_config(const Config& config);

  std::string html() const { return html_ + "</body></html>\n"; }

 private:
  std::string html_;
};

}  // namespace tapeline
