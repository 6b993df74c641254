// A task without pixels: a line through points, which the trainer alone must be able to fit.
#pragma once

#include <tapeline/core.h>
#include <tapeline/model_file.h>
#include <tapeline/run_folder.h>
#include <tapeline/task.h>

#include "tests/data/scratch.h"

namespace tapeline {

struct LineOptions : ModelShape {
  std::filesystem::path notes;
  std::vector<std::string> labels;
  option::Table table() {
    return ModelShape::table({{"notes", &notes, option::path()}, {"labels", &labels, option::list_of(option::text())}});
  }
};

struct Line : Model {
  explicit Line(const LineOptions& options)
      : encoder(add_module<Linear>("encoder", options.in_channels, 4)), head(add_module<Linear>("head", 4, 1)) {}
  Tensor forward(const Tensor& x) override { return head(encoder(x)); }

  Module &encoder, &head;
};

class ToyTask : public Task {
 public:
  option::Table options() override {
    return {{"points", &points, option::whole(1, 100)},
            {"slope", &slope, option::number(option::kAnyNumber)},
            {"file", &file, option::path()}};
  }

  TaskData open(RunConfig& config, Monitor& /*monitor*/) override {
    config.model.in_channels = config.model.out_channels = 1;
    std::vector<std::string> names;
    for (int64_t point = 0; point < points; ++point) names.push_back(std::to_string(point));
    const std::string bytes = file.empty() ? "" : read_file(file);
    TaskData data{digest_of(std::as_bytes(std::span(bytes)))};
    const std::vector<bool> is_held = held_out(names);
    for (int64_t point = 0; point < points; ++point) {
      (is_held[point] ? val_ : train_).push_back(static_cast<float>(point) / static_cast<float>(points));
      if (is_held[point]) data.val_cases.push_back(names[point]);
    }
    data.samples_per_epoch = std::ssize(train_);
    return data;
  }

  void sample(int64_t position, SampleWriter& sample) const override {
    const float x = train_[case_at(position, std::ssize(train_))];
    sample.add<float>("x", {1})[0] = x;
    sample.add<float>("y", {1})[0] = static_cast<float>(slope * x + 0.01 * current_random_stream().normal());
  }

  /// With noise from the run's stream, and a weight that follows the step.
  Losses loss(const AutocastModel& network, const SampleBatch& batch, int64_t step) const override {
    const Tensor guess = network(batch["x"] + randn(batch["x"].shape()) * 0.01);
    Losses losses{{"fit", mse_loss(guess, batch["y"])}};
    losses.add("size", mean(square(guess)), step < 4 ? 0 : 0.01 / static_cast<double>(step));
    return losses;
  }

  Validation validate(Model& model, Monitor& /*monitor*/, bool /*is_last*/) const override {
    const Tensor x = Tensor::from(val_, {std::ssize(val_), 1});
    const Tensor error = model(x) - x * slope;
    return {.scores = {"mse", mean(square(error)).item(), true, {{"worst", amax(abs(error)).item()}}},
            .baseline = Validation::Baseline{"a guess of 0", mean(square(x * slope)).item(), slope * slope / 15}};
  }

  std::map<std::string, std::string> metadata() const override { return {{"slope", std::to_string(slope)}}; }

  int64_t points = 20;
  double slope = 3;
  std::filesystem::path file;

 private:
  std::vector<float> train_, val_;
};

class ToyProject : public ScratchTest {
 protected:
  using Strings = std::vector<std::string>;

  ToyProject() {
    if (!tasks().has("toy")) {
      tasks().add("toy", [] { return std::make_unique<ToyTask>(); });
      models().add<LineOptions>("line", [](const LineOptions& options) { return std::make_unique<Line>(options); });
    }
    put("config.yaml",
        "model: line\ndata: {task: toy}\noptimizer: {lr: 0.1}\ntrain: {steps: 12, batch_size: 4, validate_every: 4}");
  }

  RunConfig config(const Strings& overrides = {}) const { return load_config(root, overrides); }
  TrainResult run(const std::string& name, const Strings& overrides = {}, TrainOptions options = {}) const {
    options.out = root / name;
    return train(config(overrides), options);
  }
  std::string difference(const std::string& name, const Strings& overrides = {}) const {
    return verify_run(root / name, {.overrides = overrides}).difference;
  }
};

}  // namespace tapeline
