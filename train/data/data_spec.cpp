#include "train/data/data_spec.h"

#include "framework/base/check.h"
#include "framework/base/text.h"
#include "train/data/task_targets.h"
#include "train/images/formats.h"

namespace tapeline {

namespace fs = std::filesystem;

bool is_grey(const Image& image) {
  if (image.channels != 3) return image.channels == 1;
  for (size_t i = 0; i < image.values.size(); i += 3) {
    if (image.values[i] != image.values[i + 1] || image.values[i] != image.values[i + 2]) return false;
  }
  return true;
}

void fit_channels(Image& image, int64_t channels) {
  if (image.channels == channels) return;
  if (!is_grey(image) || (channels != 1 && channels != 3))
    fail<InputError>("has {} channels, but the model needs {}", image.channels, channels);
  std::vector<float> values(image.pixels() * channels);
  for (size_t i = 0; i < values.size(); ++i) values[i] = image.values[i / channels * image.channels];
  image.values = std::move(values);
  image.channels = channels;
}

Example DataSpec::make_input(Image image, const fs::path& file) const {
  naming(file, [&] { fit_channels(image, in_channels); });
  const Scaling scaling = measure_scaling(image, normalization);
  scaling.apply(image.values);
  Example example{.image = std::move(image), .target_scaling = target.like_image ? scaling : target.scaling};
  // A flat image has no scale to lend, and its target would be blown up.
  for (size_t c = 0; target.like_image && c < scaling.scale.size(); ++c) {
    example.target_scaling.scale[c] =
        std::max(scaling.scale[c], normalization == Normalization::None ? 1 : 1e-3 * target.scaling.scale[c]);
  }
  return example;
}

RawCase DataSpec::read_case(const CaseFiles& files, std::vector<std::string>* warnings) const {
  std::vector<std::string> faults;
  const auto read = [&](const fs::path& file, bool keep_palette) {
    try {
      return read_image(file, {dims, keep_palette, warnings});
    } catch (const InputError& error) {
      faults.emplace_back(error.what());
      return Image();
    }
  };
  RawCase pair{read(files.images[0], false), Image()};
  if (files.targets.empty() && faults.empty()) return pair;
  if (!files.targets.empty()) pair.target = read(files.targets[0], task_rules(task).has_masks);
  if (!faults.empty()) throw InputError(join(faults, "\n"));
  if (pair.image.size != pair.target.size) {
    const bool turned = pair.image.source.geometry->turned != pair.target.source.geometry->turned;
    fail<InputError>("{}: has size {}, but its image {} has size {}{}", files.targets[0].string(),
                     to_string(pair.target.size), files.images[0].string(), to_string(pair.image.size),
                     turned ? ", once EXIF orientation is applied" : "");
  }
  if (const std::string how = grid_mismatch(pair.image, pair.target); !how.empty()) {
    fail<InputError>("{}: its geometry disagrees with that of its image {}: {}", files.targets[0].string(),
                     files.images[0].string(), how);
  }
  return pair;
}

Example DataSpec::make_example(RawCase raw, const CaseFiles& files, const TaskTargets& targets) const {
  Example example = make_input(std::move(raw.image), files.images[0]);
  if (!files.targets.empty()) naming(files.targets[0], [&] { targets.encode(std::move(raw.target), *this, example); });
  return example;
}

}  // namespace tapeline
