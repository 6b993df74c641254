#pragma once

#include <tapeline/model_file.h>
#include <tapeline/predictor.h>

#include "train/imaging/tasks/clean_up.h"

namespace tapeline {

class EngineSettings;

/// A ModelOutput that need not be in memory.
struct OutputRows {
  ReadRow<int16_t> labels, uncleaned;
  ReadRow<int32_t> objects;
  ReadRow<float> values;
  int32_t object_count = 0;
  bool lacks_data = false;
};

/// An image, a stack or one volume of a time series, on its way through an ensemble.
struct ModelPass {
  /// As the first model takes it.
  Example example;
  /// On its file's grid and in its units. It is empty unless further models or the caller need it.
  Image original;
  ModelOutput output;
  /// In place of `output`, for a large image. `original` then gives its values by regions.
  std::optional<OutputRows> stored;
};

struct ModelCase {
  /// One, or one for each volume of a time series.
  std::vector<ModelPass> passes;
  /// Of the whole file.
  Shape size;
  ImageSource source;
  /// Each starts with the file's name.
  std::vector<std::string> warnings;
  /// For an image that is predicted by regions. Its one pass is made as it is run.
  std::optional<CaseFiles> large;
};

inline constexpr const char* kTimePointMark = ", time point ";

/// For a row of a table.
inline std::string pass_name(const std::string& name, const ModelCase& input, size_t pass) {
  return input.passes.size() == 1 ? name : fmt::format("{}{}{}", name, kTimePointMark, pass);
}

/// A model on the CPU, with what it takes and gives.
struct LoadedModel : OpenedModel {
  DataSpec data;
};
/// Both throw InputError for a model that takes no images.
DataSpec data_spec_in(const std::map<std::string, std::string>& metadata);
LoadedModel load_model(const std::filesystem::path& file);

/// The model file itself, a run's preferred one, or those of a study's folds, which must all be finished.
std::vector<std::filesystem::path> model_files(const std::filesystem::path& model);

/// One model, or several whose answers are averaged. Each orients, resamples and normalises an image in its own way,
/// so their probabilities or values meet on the file's grid.
class Ensemble {
 public:
  /// Throws InputError unless the models agree on what they take and what their outputs mean.
  Ensemble(const std::vector<std::filesystem::path>& files, const PredictOptions& options);
  ~Ensemble();

  /// The first model's, with the widest of all models' ranges of targets.
  const DataSpec& spec() const { return spec_; }
  /// What is amiss with the models, or with the options for them.
  const std::vector<std::string>& warnings() const { return warnings_; }
  /// What `complete` does to a segmentation, in words. It is empty for nothing.
  std::string clean_up() const { return clean_up_.in_words(spec_.classes); }

  /// Both may run beside `run`. They throw InputError for an image that is unlike the training images.
  ModelCase prepare(RawCase raw, const CaseFiles& files, bool keep_original = false) const;
  /// A model that enlarges takes the image as its input, or for `Training` as what it should give.
  ModelCase read(const CaseFiles& files, bool keep_original = false, Purpose purpose = Purpose::Prediction) const;
  /// What `read` gives for a case that can be read by regions, and would take more than half of the memory limit.
  /// One that must be whole all the same, and is too large for the machine, is an InputError.
  std::optional<ModelCase> open_if_large(const CaseFiles& files) const;
  /// Brings an input to the grid of a model's output.
  void enlarge(Image& image) const;
  /// What `run` leaves of the memory limit.
  int64_t spare_bytes(const ModelPass& pass);
  /// Fills in the outputs. Throws InputError if one is not finite. `complete` must follow.
  void run(ModelCase& input, const CaseFiles& files, const std::function<void(double)>& progress = {});
  /// The task's last step, which takes one thread, and may run beside the next `run`.
  void complete(ModelCase& input) const;

  /// Where a large image's answer waits, in files without names. If it is empty, the system's temporary folder.
  std::filesystem::path scratch_folder;

 private:
  struct Member;

  EngineSettings settings_for(const Member& member) const;
  /// Refuses the image, or gives the warnings about it.
  std::vector<std::string> judge(const Image& image) const;
  /// The box of a large case, of which the outputs are what the whole image would give there.
  ModelPass read_part(const CaseFiles& files);
  /// What the first model reads of a large case for its box.
  PixelBox needs(const CaseFiles& files);
  ModelPass run_by_regions(CaseFiles files, const std::function<void(double)>& progress,
                           std::vector<std::string>& warnings);
  ModelOutput run(const ModelPass& input, const std::function<void(double)>& progress,
                  std::vector<std::string>& warnings);
  /// Turns the mean of the models' probabilities into labels, as one model's outputs would be.
  void decide(ModelOutput& mean, const Example& example) const;

  PredictOptions options_;
  std::vector<std::unique_ptr<Member>> members_;
  DataSpec spec_;
  CleanUp clean_up_;
  std::vector<std::string> warnings_;
};

}  // namespace tapeline
