#pragma once

#include <functional>

#include "train/tasks/task.h"

namespace tapeline {

/// How a foreground class is drawn.
Color class_color(int64_t label);

/// Small pictures of one image, or of the slice of a volume that has the most foreground.
struct Preview {
  std::string name;
  double score = 0;
  std::optional<int64_t> slice;
  /// 8-bit RGB: the input, the target and the prediction.
  std::array<Image, 3> panels;
};

/// Keeps previews of the best and worst images that it is offered.
class Gallery {
 public:
  /// Calls `scene` only if it keeps the image.
  void offer(const ImageScore& score, const std::function<Scene()>& scene);

  /// Each starts at its extreme, and no image is in both.
  std::vector<const Preview*> worst() const;
  std::vector<const Preview*> best() const;

 private:
  /// By rising score.
  std::vector<Preview> kept_;
};

}  // namespace tapeline
