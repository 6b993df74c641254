// What the names of files and folders say of their part in a data set.
#pragma once

#include <string>
#include <vector>

namespace tapeline {

/// Bits, since a name may have several words.
enum Role : unsigned {
  kImageRole = 1,
  kMaskRole = 2,
  /// Masks that number objects.
  kObjectsRole = 4,
  /// Targets that are images.
  kCleanRole = 8,
  /// Targets of any kind.
  kTruthRole = 16,
  kTrainRole = 32,
  kValRole = 64,
  /// Test cases, predictions and the like, which training never uses.
  kUnusedRole = 128,

  kTargetRoles = kMaskRole | kObjectsRole | kCleanRole | kTruthRole,
  kSplitRoles = kTrainRole | kValRole | kUnusedRole,
};

/// The runs of letters, in lower case. "imagesTr/2" has "images" and "tr".
std::vector<std::string> words_in(const std::string& name);
unsigned roles_in(const std::string& name);

/// What names that differ only in their numbers share: "rib_left" for "rib-left-12".
std::string without_numbers(const std::string& name);

}  // namespace tapeline
