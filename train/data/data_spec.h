#pragma once

#include "framework/base/check.h"
#include "train/data/class_map.h"
#include "train/data/normalize.h"
#include "train/data/pairing.h"

namespace tapeline {

class TaskTargets;

/// An image as a model takes it, with its target if it has one.
struct Example {
  Image image;  ///< Normalised.
  /// Segmentation: a class or kIgnoredLabel for each pixel.
  std::vector<int16_t> labels;
  /// Regression: channels-last, in the model's units.
  std::vector<float> targets;
  /// Regression: `undo` brings `targets`, and the model's output for this image, to the target files' units.
  Scaling target_scaling;

  // What sampling needs, in the training examples of a Dataset.
  std::vector<ChannelStatistics> statistics;
  /// Some pixels of each foreground class that is present.
  std::vector<std::vector<int64_t>> foreground;
};

/// An image and its target as their files hold them.
struct RawCase {
  Image image;
  Image target;
};

/// Whether it has one channel, or three equal ones.
bool is_grey(const Image& image);
/// Converts between grey and RGB, where nothing is lost. Throws InputError for any other difference.
void fit_channels(Image& image, int64_t channels);

/// Puts a file's name before the InputErrors of `work`.
template <class Work>
void naming(const std::filesystem::path& file, const Work& work) {
  try {
    work();
  } catch (const InputError& error) {
    fail<InputError>("{}: {}", file.string(), error.what());
  }
}

/// The targets of a regression.
struct TargetSpec {
  int64_t channels = 0;
  SampleType type = SampleType::Float32;
  /// Whether each target is scaled as its image is. If not, by `scaling`.
  bool like_image = false;
  Scaling scaling;
  /// For PSNR, in the files' units: 255 for 8 bits, else the range of the training targets.
  double peak = 1;

  bool operator==(const TargetSpec&) const = default;
};

/// How files become a model's inputs and its outputs become files. A model file carries it.
struct DataSpec {
  Task task = Task::Segmentation;
  int dims = 2;
  int64_t in_channels = 1;
  Normalization normalization = Normalization::ZScore;
  ClassMap classes;
  TargetSpec target;
  /// How the files of one case's channels are named, as "{id}_0000". Empty if a case is one file.
  std::vector<std::string> channel_files;

  /// A model learns labels, or else values.
  bool learns_labels() const { return target.channels == 0; }
  int64_t out_channels() const { return learns_labels() ? classes.size() : target.channels; }

  /// Needs only `task` and `dims`. Throws an InputError with a line for each file that is wrong.
  RawCase read_case(const CaseFiles& files, std::vector<std::string>* warnings = nullptr) const;
  /// Both throw InputError, naming the file. The first leaves `labels` and `targets` empty.
  Example make_input(Image image, const std::filesystem::path& file) const;
  Example make_example(RawCase raw, const CaseFiles& files, const TaskTargets& targets) const;

  /// Versioned JSON that round-trips exactly. `from_text` throws InputError.
  std::string to_text() const;
  static DataSpec from_text(std::string_view text);

  bool operator==(const DataSpec&) const = default;
};

}  // namespace tapeline
