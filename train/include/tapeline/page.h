// The pages of reports: HTML that loads nothing and runs no script.
#pragma once

#include <tapeline/run_folder.h>

#pragma GCC visibility push(default)

namespace tapeline {

/// A value over the steps of a run. It averages neighbours as the run grows, so that its memory is bounded.
class Curve {
 public:
  /// Values that are not finite are left out.
  void add(int64_t step, double value);

  struct Line {
    const Curve* curve = nullptr;
    /// For `line_color`.
    size_t color = 0;
  };
  /// One chart with labelled axes, from step 0 to `total_steps`. It is empty if all the curves are.
  static std::string svg(const std::vector<Line>& lines, int64_t total_steps);

 private:
  struct Point {
    double step_total = 0;
    double value_total = 0;
    double count = 0;

    double step() const { return step_total / count; }
    double value() const { return value_total / count; }
    Point operator+(const Point& other) const {
      return {step_total + other.step_total, value_total + other.value_total, count + other.count};
    }
  };

  std::vector<Point> points_;
  double steps_per_point_ = 1;
};

/// For CSS. The colours repeat after ten.
const char* line_color(size_t index);

/// Rows of cells, the headings first.
using TextTable = std::vector<std::vector<std::string>>;

/// All that it is given stays text. Parts without content are left out.
class Page {
 public:
  struct Fact {
    std::string label;
    std::string value;
  };
  struct Chart {
    std::string heading;
    std::vector<Curve::Line> lines;
    /// Names the lines' colours.
    std::vector<std::string> legend;
  };
  struct Key {
    std::string color;  ///< CSS
    std::string meaning;
  };
  struct Picture {
    std::string caption;
    std::string png;
  };
  struct Runs {
    std::string name;
    /// They share one colour, as a study's folds do.
    std::vector<RunFolder> folders;
  };

  Page(const std::string& title, const std::string& subtitle);

  void add_facts(const std::vector<Fact>& facts);
  void add_warnings(const std::vector<std::string>& warnings);
  void add_heading(const std::string& text);
  void add_note(const std::string& text);
  void add_keys(const std::string& label, const std::vector<Key>& keys);
  /// `colors` are CSS, for the first rows.
  void add_table(const TextTable& table, const std::vector<std::string>& colors = {});
  /// It stays folded until the reader opens it.
  void add_folded_table(const std::string& summary, const TextTable& table);
  void add_pictures(const std::string& title, const std::string& subtitle, const std::vector<Picture>& pictures);
  void add_charts(const std::vector<Chart>& charts, int64_t total_steps);
  /// The loss and the validation score from the runs' logs, each in `line_color` of its index.
  void add_curves(const std::vector<Runs>& runs);
  void add_config(const RunConfig& config);

  std::string html() const { return html_ + "</body></html>\n"; }

 private:
  std::string html_;
};

}  // namespace tapeline

#pragma GCC visibility pop
