#include "train/data/data_spec.h"

#include "framework/base/check.h"
#include "framework/base/text.h"
#include "train/images/formats.h"

namespace tapeline {
namespace {

namespace fs = std::filesystem;

/// Between grey and RGB, where nothing is lost.
void fit_channels(Image& image, int64_t channels, const fs::path& file) {
  if (image.channels == channels) return;
  if (!is_grey(image) || (channels != 1 && channels != 3))
    fail<InputError>("{}: has {} channels, but the model needs {}", file.string(), image.channels, channels);
  std::vector<float> values(image.pixels() * channels);
  for (size_t i = 0; i < values.size(); ++i) values[i] = image.values[i / channels * image.channels];
  image.values = std::move(values);
  image.channels = channels;
}

}  // namespace

bool is_grey(const Image& image) {
  if (image.channels != 3) return image.channels == 1;
  for (size_t i = 0; i < image.values.size(); i += 3) {
    if (image.values[i] != image.values[i + 1] || image.values[i] != image.values[i + 2]) return false;
  }
  return true;
}

Example DataSpec::make_input(Image image, const fs::path& file) const {
  fit_channels(image, in_channels, file);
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

Example DataSpec::read_input(const fs::path& file, std::vector<std::string>* warnings) const {
  return make_input(read_image(file, {dims, false, warnings}), file);
}

RawPair DataSpec::read_pair(const FilePair& files, std::vector<std::string>* warnings) const {
  std::vector<std::string> faults;
  const auto read = [&](const fs::path& file, bool keep_palette) {
    try {
      return read_image(file, {dims, keep_palette, warnings});
    } catch (const InputError& error) {
      faults.emplace_back(error.what());
      return Image();
    }
  };
  RawPair pair{read(files.image, false), read(files.target, task == Task::Segmentation)};
  if (!faults.empty()) throw InputError(join(faults, "\n"));
  if (pair.image.size != pair.target.size) {
    const bool turned = pair.image.source.geometry->turned != pair.target.source.geometry->turned;
    fail<InputError>("{}: has size {}, but its image {} has size {}{}", files.target.string(),
                     to_string(pair.target.size), files.image.string(), to_string(pair.image.size),
                     turned ? ", once EXIF orientation is applied" : "");
  }
  if (const std::string how = images::geometry_mismatch(pair.image, pair.target); !how.empty()) {
    fail<InputError>("{}: its geometry disagrees with that of its image {}: {}", files.target.string(),
                     files.image.string(), how);
  }
  return pair;
}

Example DataSpec::make_example(RawPair pair, const FilePair& files) const {
  Example example = make_input(std::move(pair.image), files.image);
  if (task == Task::Regression) {
    fit_channels(pair.target, target.channels, files.target);
    example.targets = std::move(pair.target.values);
    example.target_scaling.apply(example.targets);
    return example;
  }
  try {
    example.labels = classes.decode(pair.target);
  } catch (const InputError& error) {
    fail<InputError>("{}: {}", files.target.string(), error.what());
  }
  return example;
}

Example DataSpec::read_example(const FilePair& files, std::vector<std::string>* warnings) const {
  return make_example(read_pair(files, warnings), files);
}

Image DataSpec::regression_result(std::vector<float> output, const Example& input) const {
  input.target_scaling.undo(output);
  return {input.image.size, target.channels, std::move(output), target.type, {}, input.image.source};
}

}  // namespace tapeline
