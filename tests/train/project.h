#pragma once

#include <tapeline/grad_scaler.h>
#include <tapeline/image.h>
#include <tapeline/image_task.h>
#include <tapeline/trainer.h>

#include <functional>

#include "tests/data/scratch.h"
#include "train/imaging/data/data_spec.h"

namespace tapeline {

namespace fs = std::filesystem;
using Strings = std::vector<std::string>;

template <class... Words>
auto Diverges(const Words&... words) {
  return testing::ThrowsMessage<DivergenceError>(testing::AllOf(testing::HasSubstr(words)...));
}

Strings operator+(Strings first, const Strings& second);

/// A noisy picture or volume of a bright ball, and the ball's 0/255 mask.
std::pair<Image, Image> make_ball(const Shape& size, int index);

DataSpec segmentation_spec(int64_t classes);

/// What a run's metrics.jsonl holds.
std::vector<StepRecord> logged_steps(const fs::path& run);
Strings fingerprints(const fs::path& run);

struct Recorder : Monitor {
  void warning(const std::string& text) override { warnings += text + "\n"; }
  void stepped(const StepRecord& record, int64_t /*total_steps*/) override { on_step(record.step); }

  std::string warnings;
  std::function<void(int64_t)> on_step = [](int64_t) {};
};

struct Exit {
  int status = 0;
  std::string out, err;
};

/// A temporary folder with images/, masks/ and a config.yaml for a tiny model.
class Project : public ScratchTest {
 protected:
  Project();

  /// Replaces the data with one pair for each size.
  void write_data(const std::vector<Shape>& sizes,
                  const std::function<void(Image& image, Image& target)>& edit = {}) const;
  Config config(const Strings& overrides = {}) const { return load_config(root / "config.yaml", overrides); }
  /// Trains into `root / name`.
  TrainResult run(const std::string& name, const Strings& overrides = {}, TrainOptions options = {});
  TrainResult resume(const std::string& name, const Strings& overrides = {}) {
    return run(name, overrides, {.resume = true});
  }

  void expect_losses_near(const std::string& found_run, const std::string& expected_run, double tolerance) const {
    const auto found = logged_steps(root / found_run), expected = logged_steps(root / expected_run);
    ASSERT_EQ(found.size(), expected.size());
    for (size_t i = 0; i < found.size(); ++i) {
      EXPECT_NEAR(found[i].loss, expected[i].loss, tolerance * expected[i].loss) << "step " << i + 1;
      EXPECT_EQ(found[i].loss_scale, expected[i].loss_scale);
      EXPECT_FALSE(found[i].skipped);
    }
  }

  /// Runs the built command in `root`, after `prefix`. `meanwhile` gets its process id.
  Exit command(const Strings& arguments, const Strings& prefix = {},
               const std::function<void(int)>& meanwhile = {}) const;

  Recorder recorder;
};

/// Settings under which every kind of state matters.
inline const Strings kEverything = {"precision.dtype=float16",
                                    "precision.grad_scaler.growth_interval=2",
                                    "precision.grad_scaler.init_scale=256",
                                    "model.dropout=0.1",
                                    "data.augment={flip: true, rotate: 20, noise: 0.1}",
                                    "schedule.type=cosine",
                                    "train.micro_batch_size=1",
                                    "train.ema_decay=0.9",
                                    "train.clip_grad_norm=1"};

}  // namespace tapeline
