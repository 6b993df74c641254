#include <tapeline/losses.h>

#include "tests/train/project.h"

namespace tapeline {
namespace {

using ReplayedSteps = Project;

int64_t losses_computed = 0;

// A loss of the user's own makes every step record its passes.
[[maybe_unused]] const auto& kCounted = losses().add("counted", [](const Options& /*options*/) -> Loss {
  return [inner = losses().at("cross_entropy")({})](const LossInput& input) {
    ++losses_computed;
    return inner(input);
  };
});

TEST_F(ReplayedSteps, HaveTheBitsOfRecordedOnes) {
  const Strings common = {"train.steps=7",
                          "train.validate_every=3",
                          "schedule.type=cosine",
                          "model.dropout=0.2",
                          "train.ema_decay=0.9",
                          "optimizer.weight_decay=0.1",
                          "optimizer.groups=[{match: 'head.*', lr_scale: 3}]"};
  for (const std::string optimizer : {"adamw", "sgd"}) {
    const Strings settings =
        common + Strings{"optimizer.type=" + optimizer,
                         optimizer == "sgd" ? "precision.dtype=float16" : "train.clip_grad_norm=0.5"};
    losses_computed = 0;
    const TrainResult recorded = run(optimizer + "-recorded", settings + Strings{"loss={counted: 1}"});
    const TrainResult replayed = run(optimizer + "-replayed", settings + Strings{"loss={cross_entropy: 1}"});
    EXPECT_GE(losses_computed, 7);
    EXPECT_EQ(fingerprints(replayed.folder), fingerprints(recorded.folder));
  }
}

}  // namespace
}  // namespace tapeline
