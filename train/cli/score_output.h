#pragma once

#include <tapeline/imaging_config.h>
#include <tapeline/scores.h>

#include "train/cli/command.h"

namespace tapeline::cli {

/// The options that `eval` and `score` share.
class ScoreArguments {
 public:
  void declare(Arguments& arguments);
  /// Once the arguments are parsed.
  ScoresConfig config() const;
  /// Prints what `evaluate` gives and writes the CSV file, also when it ends in a BatchError, which is passed on.
  int report(const std::function<Evaluation()>& evaluate, bool json) const;

 private:
  std::string csv_, tolerance_, data_range_;
  Words custom_;
};

/// The means, without the table of images.
void print_summary(const Evaluation& evaluation);
/// With the first column to the left, and the others to the right.
void print_text_table(const std::vector<Words>& table);

}  // namespace tapeline::cli
