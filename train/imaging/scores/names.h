#pragma once

#include <algorithm>
#include <array>
#include <string_view>

namespace tapeline {

/// How a table shows a score.
struct ScoreName {
  std::string_view key;
  std::string_view heading;
  /// -1 for four significant digits, as suits a number in the files' units.
  int decimals = -1;
};

inline constexpr auto kScoreNames = std::to_array<ScoreName>({
    {"dice", "Dice", 4},
    {"iou", "IoU", 4},
    {"precision", "Precision", 4},
    {"recall", "Recall", 4},
    {"hd95", "HD95"},
    {"surface_dice", "Surface Dice", 4},
    {"true_volume", "True volume"},
    {"predicted_volume", "Predicted volume"},
    {"psnr", "PSNR (dB)", 2},
    {"ssim", "SSIM", 4},
    {"input_psnr", "Input's PSNR (dB)", 2},
    {"input_ssim", "Input's SSIM", 4},
    {"f1", "F1", 4},
    {"mean_f1", "F1 at 0.5 to 0.95", 4},
    {"true_objects", "True objects", 0},
    {"predicted_objects", "Predicted", 0},
    {"matched_objects", "Matched", 0},
});

/// A custom score is shown under its key.
inline ScoreName score_name(std::string_view key) {
  const auto* found = std::ranges::find(kScoreNames, key, &ScoreName::key);
  return found != kScoreNames.end() ? *found : ScoreName{key, key};
}

}  // namespace tapeline
