// Curves as SVG charts.
#include <fmt/core.h>
#include <tapeline/page.h>

#include <algorithm>
#include <array>
#include <cmath>

namespace tapeline {
namespace {

constexpr size_t kMostPoints = 600;
constexpr size_t kMostDots = 40;
constexpr double kWidth = 480, kHeight = 250;
constexpr double kLeft = 62, kRight = kWidth - 22, kTop = 10, kBottom = kHeight - 38;

/// A range with round ticks, mapped to pixels.
struct Axis {
  /// 1, 2 or 5 times a power of ten, for about five ticks.
  static double spacing_for(double range) {
    const double unit = std::pow(10, std::floor(std::log10(range / 5)));
    const double multiple = range / 5 / unit;
    return unit * (multiple <= 1 ? 1 : multiple <= 2 ? 2 : multiple <= 5 ? 5 : 10);
  }
  double pixel(double value) const { return first_pixel + (value - low) / (high - low) * (last_pixel - first_pixel); }
  int last_tick() const { return static_cast<int>((high - low) / spacing + 1e-6); }
  double tick(int index) const { return (std::round(low / spacing) + index) * spacing; }

  double low, high, spacing, first_pixel, last_pixel;
};

Axis value_axis(double low, double high) {
  if (high - low <= 1e-4 * std::abs(high) + 1e-30) {
    const double margin = std::abs(high) < 1e-30 ? 1 : std::abs(high) / 10;
    low -= margin;
    high += margin;
  }
  const double spacing = Axis::spacing_for(high - low);
  return {std::floor(low / spacing) * spacing, std::ceil(high / spacing) * spacing, spacing, kBottom, kTop};
}

}  // namespace

void Curve::add(int64_t step, double value) {
  if (!std::isfinite(value)) return;
  if (points_.empty() || points_.back().count >= steps_per_point_) points_.emplace_back();
  points_.back() = points_.back() + Point{static_cast<double>(step), value, 1};
  if (points_.size() < kMostPoints) return;
  for (size_t index = 0; index < kMostPoints / 2; ++index) points_[index] = points_[2 * index] + points_[2 * index + 1];
  points_.resize(kMostPoints / 2);
  steps_per_point_ *= 2;
}

const char* line_color(size_t index) {
  constexpr std::array kColors = {"#2f7de1", "#f08a1c", "#1fa774", "#d8454f", "#9467d8",
                                  "#8f6244", "#e070b8", "#7c8590", "#b0b020", "#20b5cc"};
  return kColors[index % kColors.size()];
}

std::string Curve::svg(const std::vector<Line>& lines, int64_t total_steps) {
  double lowest = INFINITY, highest = -INFINITY;
  for (const Line& line : lines) {
    for (const Point& point : line.curve->points_) {
      lowest = std::min(lowest, point.value());
      highest = std::max(highest, point.value());
    }
  }
  if (lowest > highest) return "";
  const auto steps = static_cast<double>(total_steps);
  const Axis x{0, steps, std::max(1.0, Axis::spacing_for(steps)), kLeft, kRight};
  const Axis y = value_axis(lowest, highest);

  std::string svg = fmt::format(R"(<svg viewBox="0 0 {} {}" role="img">)", kWidth, kHeight);
  for (int index = 0; index <= y.last_tick(); ++index) {
    svg += fmt::format(R"(<path class="grid" d="M{0} {2:.1f}H{1}"/><text x="{3}" y="{2:.1f}" dy="4" )"
                       R"(text-anchor="end">{4:.6g}</text>)",
                       kLeft, kRight, y.pixel(y.tick(index)), kLeft - 6, y.tick(index));
  }
  const auto label = [&svg](double across, double down, const std::string& text) {
    svg += fmt::format(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{}</text>)", across, down, text);
  };
  for (int index = 0; index <= x.last_tick(); ++index) {
    label(x.pixel(x.tick(index)), kBottom + 17, fmt::format("{:.0f}", x.tick(index)));
  }
  label((kLeft + kRight) / 2, kHeight - 4, "step");

  for (const auto& [curve, color] : lines) {
    std::string path, dots;
    for (const Point& point : curve->points_) {
      const double across = x.pixel(point.step()), down = y.pixel(point.value());
      path += fmt::format("{:.1f},{:.1f} ", across, down);
      if (curve->points_.size() > kMostDots) continue;
      dots += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="3"><title>step {:.0f}: {:.5g}</title></circle>)",
                          across, down, point.step(), point.value());
    }
    svg += fmt::format(R"(<g fill="{0}" stroke="{0}"><polyline points="{1}"/>{2}</g>)", line_color(color), path, dots);
  }
  return svg + "</svg>";
}

}  // namespace tapeline
