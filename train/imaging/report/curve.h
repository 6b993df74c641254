#pragma once

#include <cstdint>
#include <string>
#include <vector>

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

}  // namespace tapeline
