#pragma once

#include <tapeline/image.h>
#include <tapeline/options.h>
#include <tapeline/random.h>
#include <tapeline/registry.h>

#include <functional>
#include <span>

#pragma GCC visibility push(default)

/// What a program or a plugin can add to the data that a model trains on.
namespace tapeline {

/// One training sample, channels-last and normalised. The spans that its task does not use are empty.
struct TrainingPatch {
  Shape size;
  /// 0 in padding, and NaN where there is no data.
  std::span<float> image;
  /// A class for each pixel, or kIgnoreIndex.
  std::span<int16_t> labels;
  /// Regression: NaN where they are not scored.
  std::span<float> targets;
  /// 0 in padding.
  std::span<uint8_t> inside;
};

/// Changes a patch in place. Several threads call it at once, and a run repeats only if all its chance comes from the
/// stream, which is the sample's own.
using Augmentation = std::function<void(const TrainingPatch&, RandomStream&)>;
using AugmentationFactory = std::function<Augmentation(const Options&)>;

/// What `data.augment.custom` can name.
Registry<AugmentationFactory>& augmentations();

/// What the files of one case would hold.
struct CaseImages {
  Image image;
  /// A mask, or a regression's target.
  Image target;
  /// If there is one, only its pixels that are not 0 count.
  std::optional<Image> scored;
};

/// Cases that come from a program in place of files.
struct DataSource {
  /// They differ from each other, and decide the split as files' names do.
  std::vector<std::string> names;
  /// Gives the case with that index in `names`, the same each time. Several threads call it at once.
  std::function<CaseImages(size_t index)> read;
};
using DataSourceFactory = std::function<DataSource(const Options&)>;

/// What `data.train.source` and `data.val.source` can name.
Registry<DataSourceFactory>& data_sources();

/// For `data_sources().add`: cases that are all in memory, by name.
DataSourceFactory in_memory(std::map<std::string, CaseImages> cases);

}  // namespace tapeline

#pragma GCC visibility pop
