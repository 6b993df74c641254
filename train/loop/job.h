#pragma once

#include <tapeline/losses.h>
#include <tapeline/optimizer.h>

#include "train/config/engine_settings.h"
#include "train/imaging/data/dataset.h"
#include "train/imaging/predict/model_file.h"
#include "train/run/record.h"

namespace tapeline {

/// The config's seed, else 0, or a fresh one if it is not deterministic.
uint64_t choose_seed(const Config& config);

/// The device type whose bits a config gives.
std::string bits_of(const Config& config);
int64_t micro_batch_count(const TrainConfig& train);

/// A config made ready to train: its plugins loaded, its data read, and every `auto` resolved.
class Job {
 public:
  /// A run goes on reading its data in the `data_format` that it began with.
  /// Throws one InputError that lists the problems of the data, and of all that the config names.
  /// A `dataset` that was read with the same `data` settings, but for the patch, is not read again.
  explicit Job(const Config& given, Monitor& monitor = Monitor::silent(), int data_format = DataSpec::kFormat,
               std::shared_ptr<const Dataset> dataset = nullptr);

  const Config& config() const { return config_; }
  const Device& device() const { return device_; }
  const AutocastOptions& autocast() const { return autocast_; }
  const Dataset& dataset() const { return *dataset_; }
  const ModelDescription& description() const { return description_; }
  const Provenance& provenance() const { return provenance_; }
  std::vector<std::string> val_cases() const;

  /// On the device, with the weights that the seed gives.
  std::unique_ptr<Model> make_model() const;
  std::unique_ptr<Optimizer> make_optimizer(std::vector<Tensor> parameters) const;
  /// On the CPU, with any options.
  std::unique_ptr<Model> build_model(const Options& options) const;
  /// The weighted sum of the config's terms.
  Tensor loss(const LossInput& input) const;
  /// Of a step, counted from 1.
  double learning_rate(int64_t step, const std::vector<EarlierSchedule>& earlier = {}) const;

 private:
  void resolve(const Shape& strides);

  Config config_;
  EngineSettings settings_;
  Device device_;
  AutocastOptions autocast_;
  std::vector<std::pair<double, Loss>> losses_;
  std::shared_ptr<const Dataset> dataset_;
  ModelDescription description_;
  Provenance provenance_;
};

}  // namespace tapeline
