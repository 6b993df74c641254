// Writes a config for a data set and a number of minutes.
#include <tapeline/files.h>

#include <charconv>

#include "train/cli/command.h"
#include "train/cli/console.h"
#include "train/cli/json_output.h"
#include "train/imaging/plan/planner.h"

namespace tapeline::cli {
namespace {

namespace fs = std::filesystem;

double parse_minutes(const std::string& text) {
  double minutes = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), minutes);
  if (error == std::errc() && end == text.data() + text.size() && minutes > 0 && minutes <= 1e5) return minutes;
  fail<InputError>("--minutes must be a number above 0, up to 100000, not '{}'", text);
}

}  // namespace

int plan_command(Arguments& arguments) {
  std::string data, out, minutes_text = "10";
  Words given;
  arguments.add("data", "DIR", data, "A folder with a dataset.json, or with folders of images and masks",
                Arguments::kRequired);
  arguments.add("settings", "KEY=VALUE", given, "Settings to keep, such as data.task=instances");
  arguments.add("--minutes", "M", minutes_text, "How long the training should take on this machine. Default: 10");
  arguments.add("--out", "FILE", out, "The config to write", Arguments::kRequired);
  arguments.parse();
  const double minutes = parse_minutes(minutes_text);
  if (out.empty()) fail<InputError>("--out must name a file");
  require_replaceable(out);

  const plan::Plan plan = plan::make_plan(data, given, minutes, Console().monitor());
  const fs::path folder = fs::weakly_canonical(fs::absolute(out).parent_path());
  const std::string text =
      fmt::format("# Written by `tapeline plan`. On that machine it trains in about {:.1f} minutes.\n{}", plan.minutes,
                  plan.draft.text(folder));
  write_output(out, text);
  if (arguments.json)
    return print_json({{"config", out}, {"minutes", plan.minutes}, {"settings", flatten(plan.draft.config())}});
  fmt::print("{}\nNext: tapeline train {}\n", text, out);
  return kDone;
}

}  // namespace tapeline::cli
