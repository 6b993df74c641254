#include "train/report/gallery.h"

#include <cmath>

namespace tapeline {
namespace {

constexpr size_t kKeptAtEachEnd = 3;
constexpr int64_t kLongestSide = 320;

int64_t busiest_slice(const Scene& scene) {
  const int64_t depth = scene.input.size[0], area = scene.input.size.from(1).product();
  int64_t busiest = depth / 2, most = 0;
  for (int64_t slice = 0; slice < depth && !scene.target.labels.empty(); ++slice) {
    const auto first = scene.target.labels.begin() + slice * area;
    const int64_t count = std::count_if(first, first + area, [](int16_t label) { return label > 0; });
    if (count > most) std::tie(busiest, most) = std::pair(slice, count);
  }
  return busiest;
}

/// The pixels of an image that a panel shows.
struct View {
  View(const Shape& image, int64_t slice) {
    const int64_t height = image[image.size() - 2], width = image.back();
    const int64_t step = (std::max(height, width) + kLongestSide - 1) / kLongestSide;
    size = {(height + step - 1) / step, (width + step - 1) / step};
    for (int64_t y = 0; y < height; y += step) {
      for (int64_t x = 0; x < width; x += step) pixels.push_back((slice * height + y) * width + x);
    }
  }

  /// Three channels are colour. Of any other number, the first is grey.
  Image show(const std::vector<float>& values, int64_t channels) const {
    Image panel{size, 3};
    for (const int64_t pixel : pixels) {
      for (int64_t c = 0; c < 3; ++c) panel.values.push_back(values[pixel * channels + (channels == 3 ? c : 0)]);
    }
    return panel;
  }

  Shape size;
  std::vector<int64_t> pixels;
};

/// Maps the range of `reference`, but for its outliers, to 0..255.
Image stretched(Image panel, std::vector<float> reference) {
  std::sort(reference.begin(), reference.end());
  const size_t outliers = reference.size() / 500;
  const float low = reference[outliers], high = reference[reference.size() - 1 - outliers];
  for (float& value : panel.values) {
    const float share = (value - low) / (high - low);
    value = std::isfinite(share) ? 255 * std::clamp(share, 0.0F, 1.0F) : 0;
  }
  return panel;
}

/// Tints each class, strongly along its outline.
Image overlaid(Image panel, const View& view, const std::vector<int16_t>& labels) {
  const int64_t width = view.size[1], count = std::ssize(view.pixels);
  for (int64_t index = 0; index < count; ++index) {
    const int16_t label = labels[view.pixels[index]];
    if (label == 0) continue;
    bool on_outline = false;
    for (const int64_t other : {index - width, index + width, index % width > 0 ? index - 1 : index,
                                (index + 1) % width > 0 ? index + 1 : index}) {
      on_outline |= other >= 0 && other < count && labels[view.pixels[other]] != label;
    }
    const Color color = label == kIgnoredLabel ? Color{128, 128, 128} : class_color(label);
    for (int64_t c = 0; c < 3; ++c) {
      float& value = panel.values[3 * index + c];
      value += (on_outline ? 0.9F : 0.4F) * (static_cast<float>(color[c]) - value);
    }
  }
  return panel;
}

Preview make_preview(const ImageScore& score, const Scene& scene) {
  const Image& image = scene.input;
  Preview preview{score.name, score.score.value_or(0)};
  if (image.size.size() == 3) preview.slice = busiest_slice(scene);
  const View view(image.size, preview.slice.value_or(0));
  const Image raw = view.show(image.values, image.channels);
  const Image input = stretched(raw, raw.values);
  if (!scene.target.labels.empty()) {
    preview.panels = {input, overlaid(input, view, scene.target.labels),
                      overlaid(input, view, scene.prediction.labels)};
    return preview;
  }
  const int64_t channels = scene.target.image.channels;
  const Image target = view.show(scene.target.image.values, channels);
  preview.panels = {input, stretched(target, target.values),
                    stretched(view.show(scene.prediction.image.values, channels), target.values)};
  return preview;
}

}  // namespace

Color class_color(int64_t label) {
  constexpr std::array<Color, 12> kColors = {{{255, 140, 0},
                                              {0, 160, 255},
                                              {0, 200, 120},
                                              {235, 70, 170},
                                              {240, 220, 50},
                                              {150, 100, 255},
                                              {235, 50, 50},
                                              {60, 220, 220},
                                              {160, 210, 40},
                                              {170, 110, 50},
                                              {255, 170, 190},
                                              {40, 70, 200}}};
  return kColors[(label - 1) % kColors.size()];
}

void Gallery::offer(const ImageScore& score, const std::function<Scene()>& scene) {
  if (!score.score || std::isnan(*score.score)) return;
  const auto place = std::find_if(kept_.begin(), kept_.end(), [&](const Preview& p) { return p.score > *score.score; });
  const bool is_full = kept_.size() == 2 * kKeptAtEachEnd;
  if (is_full && place == kept_.begin() + kKeptAtEachEnd) return;
  kept_.insert(place, make_preview(score, scene()));
  if (is_full) kept_.erase(kept_.begin() + kKeptAtEachEnd);
}

std::vector<const Preview*> Gallery::worst() const {
  std::vector<const Preview*> previews;
  for (size_t index = 0; index < kept_.size() / 2; ++index) previews.push_back(&kept_[index]);
  return previews;
}

std::vector<const Preview*> Gallery::best() const {
  std::vector<const Preview*> previews;
  for (size_t index = kept_.size(); index > kept_.size() / 2; --index) previews.push_back(&kept_[index - 1]);
  return previews;
}

}  // namespace tapeline
