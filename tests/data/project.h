#pragma once

#include "tests/data/fixtures.h"
#include "train/imaging/data/dataset.h"
#include "train/imaging/tasks/task.h"

namespace tapeline {

/// A folder of images and one of masks, with a config for them.
class ProjectTest : public ScratchTest {
 protected:
  using Overrides = std::vector<std::string>;

  void add(const std::string& name, const Image& image, const Image& target) {
    write_image(at("images/" + name), image);
    write_image(at("masks/" + name), target);
  }
  void add_mask(const std::string& name, const Image& mask) { add(name, ramp(mask.size), mask); }

  Config config(const Overrides& overrides = {}) const {
    return parse_config("data: {train: {images: images, targets: masks}, val: 0}", root / "config.yaml", overrides);
  }
  static Dataset load(const Config& config, int threads = 2) {
    return {config, task_definition(config.data.task), threads};
  }
  Dataset open(const Overrides& overrides = {}) const { return load(config(overrides)); }
  auto opening(const Overrides& overrides = {}) const {
    return [this, overrides] { open(overrides); };
  }
};

}  // namespace tapeline
