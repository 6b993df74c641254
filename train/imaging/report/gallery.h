#pragma once

#include <functional>

#include "train/imaging/report/panels.h"

namespace tapeline {

struct Preview {
  std::string name;
  double score = 0;
  Panels panels;
};

/// Keeps previews of the best and worst images that it is offered.
class Gallery {
 public:
  /// Calls `scene` only if it keeps the image.
  void offer(const ImageScore& score, const std::function<Scene()>& scene);

  /// Each starts at its extreme, and no image is in both.
  std::vector<const Preview*> worst() const;
  std::vector<const Preview*> best() const;

  /// Of the classes, once an image is kept.
  std::vector<Color> colors;

 private:
  /// By rising score.
  std::vector<Preview> kept_;
};

}  // namespace tapeline
