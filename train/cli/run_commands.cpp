// The commands sample, verify and diff.
#include <tapeline/trainer.h>

#include "train/cli/command.h"
#include "train/cli/console.h"
#include "train/cli/json_output.h"
#include "train/imaging/data/sample_data.h"

namespace tapeline::cli {
namespace {

Json as_json(const std::vector<ConfigDifference>& differences) {
  Json list = Json::array();
  for (const auto& [key, a, b] : differences) list.push_back({{"key", key}, {"a", a}, {"b", b}});
  return list;
}

Json as_json(const RunDifference& result) {
  Json tensors = Json::array();
  for (const auto& [name, largest] : result.tensors)
    tensors.push_back({{"name", name}, {"largest_difference", largest}});
  return {{"identical", result.identical},
          {"steps", result.steps},
          {"first_differing_step", result.first_differing_step},
          {"tensors", tensors},
          {"config", as_json(result.config)},
          {"provenance", as_json(result.provenance)},
          {"contents", result.contents}};
}

void print(const RunDifference& result) {
  const auto [steps_a, steps_b] = result.steps;
  if (!result.identical && !result.first_differing_step) {
    fmt::print("Different: all {} steps have the same fingerprints, but not all files follow from them.\n", steps_a);
  } else if (result.identical) {
    fmt::print("Identical: all {} steps have the same fingerprints.\n", steps_a);
  } else if (*result.first_differing_step > std::min(steps_a, steps_b)) {
    fmt::print("Different: the runs have {} and {} steps, and agree until the shorter one ends.\n", steps_a, steps_b);
  } else {
    fmt::print("Different from step {} on (the runs have {} and {} steps).\n", *result.first_differing_step, steps_a,
               steps_b);
  }
  for (const std::string& line : result.contents) fmt::print("  {}\n", line);
  if (!result.config.empty()) fmt::print("\nSettings that differ:\n{}\n", describe(result.config));
  if (!result.provenance.empty()) fmt::print("\nData and versions that differ:\n{}\n", describe(result.provenance));
  if (result.tensors.empty()) return;
  fmt::print("\nFinal tensors that differ, with their largest difference:\n");
  std::vector<Row> rows;
  rows.reserve(result.tensors.size());
  for (const TensorDifference& tensor : result.tensors) {
    rows.push_back(
        {"  " + tensor.name, tensor.largest ? fmt::format("{:.3g}", *tensor.largest) : "missing or misshapen"});
  }
  print_table(rows, "ll");
}

}  // namespace

int sample_command(Arguments& arguments) {
  std::string folder;
  arguments.add("folder", "DIR", folder, "Where to write the images and config.yaml", Arguments::kRequired);
  arguments.parse();
  const std::string config = write_sample_data(folder).string();
  if (arguments.json) return print_json({{"config", config}});
  fmt::print("Wrote a sample data set. Train on it with:\n  tapeline train {}\n", config);
  return kDone;
}

int verify_command(Arguments& arguments) {
  std::string run;
  VerifyOptions options;
  arguments.add("run", "DIR", run, "The folder of a run or study", Arguments::kRequired);
  arguments.add("overrides", "KEY=VALUE", options.overrides,
                "Settings on top of the run's, such as where its data is now");
  arguments.add("--steps", "N", options.steps, "Repeat only the first N steps");
  arguments.parse();
  const Verification result = verify_run(run, options, Console().monitor());
  const bool verified = result.difference.empty();
  if (arguments.json) {
    print_json({{"verified", verified},
                {"equal_steps", result.equal_steps},
                {"first_differing_step", result.first_differing_step},
                {"difference", verified ? Json() : Json(result.difference)}});
  } else if (verified) {
    fmt::print("Verified: {} steps gave the recorded fingerprints.\n", result.equal_steps);
  } else {
    fmt::print("Different: {}.\n", result.difference);
  }
  return verified ? kDone : kFailed;
}

int diff_command(Arguments& arguments) {
  std::string first, second;
  arguments.add("run_a", "DIR", first, "The folder of a run or study", Arguments::kRequired);
  arguments.add("run_b", "DIR", second, "Another", Arguments::kRequired);
  arguments.parse();
  const RunDifference result = diff_runs(first, second);
  if (arguments.json) {
    print_json(as_json(result));
  } else {
    print(result);
  }
  return result.identical ? kDone : kFailed;
}

}  // namespace tapeline::cli
