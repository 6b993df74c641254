// `./dev races` runs this under ThreadSanitizer.

#include <tapeline/execution.h>
#include <tapeline/predictor.h>

#include <future>

#include "tests/train/project.h"

namespace tapeline {
namespace {

using SeveralThreads = Project;

TEST_F(SeveralThreads, TrainAndPredictAtOnceAsTheyDoAlone) {
  const fs::path model = run("model").folder;
  int runs = 0;
  const auto training = [&](const Strings& settings) -> std::function<std::string()> {
    return [settings = config(settings), out = root / std::to_string(++runs)] {
      fs::remove_all(out);
      return train(settings, {out}).fingerprint;
    };
  };
  const auto predicting = [&](const std::string& precision) -> std::function<std::string()> {
    return [=] {
      Predictor predictor(model, {.precision = precision, .probabilities = true});
      std::string all;
      for (int index = 0; index < 8; ++index) {
        all += testing::PrintToString(
            predictor.predict(make_ball({16 + 3 * index, 20}, index).first).probabilities.values.back());
      }
      return all;
    };
  };
  // The first two would differ if they saw each other's settings.
  const std::vector jobs{training({"precision.dtype=bfloat16"}),
                         training({"precision.dtype=bfloat16", "fusion.emulate_precision_casts=false"}),
                         training(kEverything), predicting("float32"), predicting("float16")};
  std::vector<std::future<std::string>> together;
  together.reserve(jobs.size());
  for (const auto& job : jobs) together.push_back(std::async(std::launch::async, job));
  Strings found, alone;
  for (auto& result : together) found.push_back(result.get());
  for (const auto& job : jobs) alone.push_back(job());
  EXPECT_EQ(found, alone);
  EXPECT_NE(alone[0], alone[1]);
}

}  // namespace
}  // namespace tapeline
