// The commands that make and compare runs: sample, train, verify and diff.
#include <csignal>

#include "train/cli/command.h"
#include "train/cli/console.h"
#include "train/cli/json_output.h"
#include "train/data/sample_data.h"
#include "train/loop/stop_signals.h"
#include "train/run/folder.h"
#include "train/tasks/task.h"

namespace tapeline::cli {
namespace {

namespace fs = std::filesystem;

void print(const TrainResult& result) {
  const RunFolder folder(result.folder);
  std::vector<Row> rows = {
      {"Run", folder.path.string()},
      {"Status", fmt::format("{} after step {}{}", to_string(result.status), result.step,
                             result.status == RunStatus::Stopped ? "; continue with --resume" : "")},
      {"Fingerprint", result.fingerprint}};
  if (result.best) {
    rows.push_back({"Best", fmt::format("{} at step {}", describe_score(result.best->metric, result.best->score),
                                        result.best->step)});
  }
  if (fs::exists(folder.report)) rows.push_back({"Report", folder.report.string()});
  print_table(rows, "ll");
}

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
          {"provenance", as_json(result.provenance)}};
}

void print(const RunDifference& result) {
  const auto [steps_a, steps_b] = result.steps;
  if (!result.first_differing_step) {
    fmt::print("Identical: all {} steps have the same fingerprints.\n", steps_a);
  } else if (*result.first_differing_step > std::min(steps_a, steps_b)) {
    fmt::print("Different: the runs have {} and {} steps, and agree until the shorter one ends.\n", steps_a, steps_b);
  } else {
    fmt::print("Different from step {} on (the runs have {} and {} steps).\n", *result.first_differing_step, steps_a,
               steps_b);
  }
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

int train_command(Arguments& arguments) {
  std::string config, out;
  Words overrides;
  TrainOptions options;
  arguments.add_config(config, overrides);
  arguments.add("--out", "DIR", out, "The run folder. Default: a new one under runs/");
  arguments.flag("--resume", options.resume, "Continue the run in the folder from its checkpoint");
  arguments.add("--stop-after", "STEP", options.stop_after, "End with a checkpoint after this step");
  arguments.parse();

  std::signal(SIGPIPE, SIG_IGN);  // Ctrl-C also ends a `tee` behind it, and the checkpoint is still to be written.
  const RunFolder beside_config(fs::is_directory(config) ? fs::path(config) : fs::absolute(config).parent_path());
  options.out = out.empty() && options.resume && beside_config.holds_run() ? beside_config.path : fs::path(out);
  const TrainResult result = train(load_config(config, overrides), options, Console().monitor());
  if (result.rank > 0) {
    // It may have had no work, and now waits for rank 0. Its death would end the job before that has saved.
    for (const int signal : kStopSignals) std::signal(signal, SIG_IGN);
  } else if (arguments.json) {
    Json json = static_cast<const RunProgress&>(result);
    json["folder"] = result.folder;
    print_json(json);
  } else {
    print(result);
  }
  return result.signal == 0 ? kDone : kSignalled + result.signal;
}

int verify_command(Arguments& arguments) {
  std::string run;
  VerifyOptions options;
  arguments.add("run", "DIR", run, "A run folder", Arguments::kRequired);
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
  arguments.add("run_a", "DIR", first, "A run folder", Arguments::kRequired);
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
