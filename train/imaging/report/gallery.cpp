#include "train/imaging/report/gallery.h"

#include <cmath>

namespace tapeline {
namespace {

constexpr size_t kKeptAtEachEnd = 3;
constexpr int64_t kLongestSide = 320;

}  // namespace

void Gallery::offer(const ImageScore& score, const std::function<Scene()>& scene) {
  if (!score.score || std::isnan(*score.score)) return;
  const auto place = std::find_if(kept_.begin(), kept_.end(), [&](const Preview& p) { return p.score > *score.score; });
  const bool is_full = kept_.size() == 2 * kKeptAtEachEnd;
  if (is_full && place == kept_.begin() + kKeptAtEachEnd) return;
  const Scene drawn = scene();
  colors = drawn.colors;
  kept_.insert(place, {score.name, *score.score, draw_panels(drawn, kLongestSide)});
  if (is_full) kept_.erase(kept_.begin() + kKeptAtEachEnd);
}

std::vector<const Preview*> Gallery::worst() const {
  std::vector<const Preview*> previews;
  for (size_t index = 0; index < (kept_.size() + 1) / 2; ++index) previews.push_back(&kept_[index]);
  return previews;
}

std::vector<const Preview*> Gallery::best() const {
  std::vector<const Preview*> previews;
  for (size_t index = kept_.size(); index > (kept_.size() + 1) / 2; --index) previews.push_back(&kept_[index - 1]);
  return previews;
}

}  // namespace tapeline
