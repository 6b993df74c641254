#pragma once

#include <tapeline/image_task.h>

#include "tests/data/fixtures.h"
#include "train/imaging/data/sampler.h"
#include "train/imaging/tasks/task.h"

namespace tapeline {

/// Consecutive samples, channels-last. The vectors that the task does not use stay empty.
struct Patches {
  Patches(const Dataset& dataset, const Sampler& sampler, const Shape& size, int64_t first, int64_t count) {
    const DataSpec& spec = dataset.spec();
    const auto grow = [&](auto& values, int64_t channels) {
      values.resize(values.size() + size.product() * channels);
      return std::span(values).last(size.product() * channels);
    };
    std::vector<uint8_t> inside;
    for (int64_t position = first; position < first + count; ++position) {
      sampler.draw(position, {size, grow(images, spec.in_channels), grow(labels, spec.learns_labels() ? 1 : 0),
                              grow(targets, spec.target.channels), grow(spec.learns_labels() ? inside : scored, 1)});
    }
  }

  std::vector<float> images;
  std::vector<int16_t> labels;
  std::vector<float> targets;
  std::vector<uint8_t> scored;
};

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
