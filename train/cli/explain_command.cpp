#include <tapeline/check.h>
#include <tapeline/op.h>
#include <tapeline/parallel.h>
#include <tapeline/task_times.h>
#include <tapeline/text.h>

#include <set>

#include "train/cli/command.h"
#include "train/cli/console.h"
#include "train/cli/core_model.h"
#include "train/cli/json_output.h"

namespace tapeline::cli {
namespace {

struct Profile {
  /// Of the third step, when plans are made and memory is touched.
  TraceReport report;
  std::optional<CoreModel> model;
};

Profile profile_step(Trial& trial, std::optional<int64_t> cores, Monitor& monitor) {
  trial.plan_memory(resident_bytes(), monitor);
  trial.start();
  trial.load_starting_weights(monitor);
  trial.prefetch(cores ? 3 + kModelledSteps : 3);
  for (int step = 0; step < 2; ++step) trial.step(0.1);
  std::optional<Trace> trace(std::in_place, Trace::Mode::Profile);
  trial.step(0.1);
  Profile profile{trace->report()};
  trace.reset();
  if (cores) profile.model = model_cores(trial, static_cast<int>(*cores));
  return profile;
}

std::string milliseconds(double seconds) { return fmt::format("{:.3f} ms", 1e3 * seconds); }

/// As "cast conv[lower] :bfloat16, mul x2 add :float32".
std::string describe_ops(const std::vector<OpReport>& ops) {
  std::string text;
  for (size_t first = 0, end = 0; first < ops.size(); first = end) {
    const OpReport& op = ops[first];
    while (end < ops.size() && ops[end].name == op.name && ops[end].dtype == op.dtype) ++end;
    text += (first == 0 ? "" : " ") + op.name;
    if (op.cast_policy.value_or(CastPolicy::Fallthrough) != CastPolicy::Fallthrough) {
      text += "[" + to_string(*op.cast_policy) + "]";
    }
    if (end - first > 1) text += fmt::format(" x{}", end - first);
    if (end == ops.size() || ops[end].dtype != op.dtype)
      text += " :" + to_string(op.dtype) + (end < ops.size() ? "," : "");
  }
  return text;
}

KernelReport total_of(std::span<const KernelReport> kernels) {
  KernelReport total;
  for (const KernelReport& kernel : kernels) {
    total.ops.insert(total.ops.end(), kernel.ops.begin(), kernel.ops.end());
    total.bytes_read += kernel.bytes_read;
    total.bytes_written += kernel.bytes_written;
    total.seconds += kernel.seconds;
  }
  return total;
}

/// Its ops that are not pointwise, as "batch_norm + conv".
std::string kind_of(const KernelReport& kernel) {
  std::set<std::string> names;
  for (const OpReport& op : kernel.ops) {
    if (!has_op(op.name) || !find_op(op.name).definition().expression) names.insert(op.name);
  }
  return names.empty() ? "pointwise" : join({names.begin(), names.end()}, " + ");
}

void print_time_by_kind(const TraceReport& report, double total_seconds) {
  std::map<std::string, std::pair<double, int>> kinds;
  for (const KernelReport& kernel : report.kernels) {
    auto& [seconds, count] = kinds[kind_of(kernel)];
    seconds += kernel.seconds;
    ++count;
  }
  std::vector<std::pair<std::string, std::pair<double, int>>> sorted(kinds.begin(), kinds.end());
  std::stable_sort(sorted.begin(), sorted.end(), [](const auto& a, const auto& b) { return a.second > b.second; });
  std::vector<Row> rows = {{}, {"Time", "Share", "Kernels", "Kinds that take 1% or more"}};
  for (const auto& [name, cost] : sorted) {
    if (cost.first < total_seconds / 100) break;
    rows.push_back({fmt::format("{:.2f} ms", 1e3 * cost.first),
                    fmt::format("{:.1f}%", 100 * cost.first / total_seconds), std::to_string(cost.second), name});
  }
  rows.push_back(
      {fmt::format("{:.2f} ms", 1e3 * total_seconds), "100.0%", std::to_string(report.kernels.size()), "all"});
  print_table(rows, "rrrl");
}

/// Neighbours with the same ops, such as an optimizer's for each parameter, share a row.
void print(const TraceReport& report, bool profiled) {
  const std::span<const KernelReport> kernels = report.kernels;
  std::vector<Row> rows = {{"Kernel", profiled ? "Time" : "", "Reads", "Writes", "Result", "Ops[cast policy] :dtype"}};
  for (size_t first = 0, end = 0; first < kernels.size(); first = end) {
    const std::string ops = describe_ops(kernels[first].ops);
    while (end < kernels.size() && describe_ops(kernels[end].ops) == ops) ++end;
    const KernelReport cost = total_of(kernels.subspan(first, end - first));
    const bool alone = end == first + 1;
    rows.push_back({alone ? std::to_string(end) : fmt::format("{}-{}", first + 1, end),
                    profiled ? milliseconds(cost.seconds) : "", format_bytes(cost.bytes_read),
                    format_bytes(cost.bytes_written),
                    alone && !cost.ops.empty() ? to_string(cost.ops.back().shape) : "", ops});
  }
  print_table(rows, "rrrrll");
  const KernelReport total = total_of(kernels);
  fmt::print("\n{} ops in {} kernels read {} and write {}, in an arena of {}.\n", total.ops.size(), kernels.size(),
             format_bytes(total.bytes_read), format_bytes(total.bytes_written), format_bytes(report.arena_bytes));
  if (profiled) print_time_by_kind(report, total.seconds);
}

Json as_json(const TraceReport& report, bool profiled) {
  Json kernels = Json::array();
  for (const KernelReport& kernel : report.kernels) {
    Json entry = {{"ops", Json::array()}, {"bytes_read", kernel.bytes_read}, {"bytes_written", kernel.bytes_written}};
    for (const OpReport& op : kernel.ops) {
      entry["ops"].push_back({{"name", op.name},
                              {"dtype", to_string(op.dtype)},
                              {"shape", op.shape},
                              {"cast_policy", op.cast_policy ? Json(to_string(*op.cast_policy)) : Json()}});
    }
    if (profiled) entry["seconds"] = kernel.seconds;
    kernels.push_back(std::move(entry));
  }
  return {{"arena_bytes", report.arena_bytes}, {"kernels", kernels}};
}

void print_cost(const DryRun& step) {
  const Cost& cost = step.cost;
  print_table({{},
               {"Launches", fmt::format("{} of kernels, {} of library calls", cost.kernels, cost.library_calls)},
               {"Submissions", std::to_string(cost.submissions)},
               {"Host waits", std::to_string(cost.waits)},
               {"Bytes moved", fmt::format("{}; the least that the graph needs is {}", format_bytes(cost.bytes),
                                           format_bytes(step.least_bytes))}},
              "ll");
}

Json cost_as_json(const DryRun& step) {
  return {{"kernel_launches", step.cost.kernels}, {"library_calls", step.cost.library_calls},
          {"submissions", step.cost.submissions}, {"host_waits", step.cost.waits},
          {"bytes_moved", step.cost.bytes},       {"least_bytes", step.least_bytes}};
}

std::string describe(const CoreModel::Launch& launch) {
  const std::string kind = kind_of(total_of(launch.kernels));
  if (launch.kernels.size() > 1) return fmt::format("a wave of {}: {}", launch.kernels.size(), kind);
  return kind + " " + to_string(launch.kernels.at(0).ops.back().shape);
}

/// The parts of the modelled time, with their names in JSON and in the text.
std::vector<std::tuple<const char*, double, std::string>> parts_of(const CoreModel& model) {
  double ideal = 0, serial = 0;
  int64_t barriers = 0;
  for (const CoreModel::Launch& launch : model.launches) {
    ideal += std::max(0.0, launch.one_thread_seconds - launch.serial_seconds) / model.cores;
    serial += launch.serial_seconds;
    barriers += launch.barriers;
  }
  const double waiting = static_cast<double>(barriers) * cpu::kBarrierSeconds;
  const double uneven = model.seconds - ideal - serial - waiting - model.recording_seconds - model.loader_seconds;
  return {{"parallel", ideal, "parallel work, if it were shared evenly"},
          {"uneven", uneven, "too few or uneven tasks, and the cost of splitting"},
          {"serial", serial, "serial work in kernels"},
          {"barriers", waiting, fmt::format("{} barriers", barriers)},
          {"recording", model.recording_seconds, "recording, and all else outside kernels"},
          {"loader", model.loader_seconds, "the loader"}};
}

void print(const CoreModel& model) {
  constexpr size_t kMostRows = 20;
  fmt::print("\nModelled for {} ideal core{}, a step takes {} instead of {} on one thread: a speedup of {:.2f}.\n",
             model.cores, model.cores == 1 ? "" : "s", milliseconds(model.seconds),
             milliseconds(model.one_thread_seconds), model.one_thread_seconds / model.seconds);
  std::vector<Row> rows = {{}, {"Time", "Goes to"}};
  for (const auto& [key, seconds, text] : parts_of(model)) rows.push_back({milliseconds(seconds), text});
  print_table(rows, "rl");

  const auto lost = [&](const CoreModel::Launch& launch) {
    return launch.seconds - launch.one_thread_seconds / model.cores;
  };
  std::vector<CoreModel::Launch> worst = model.launches;
  std::ranges::stable_sort(worst, std::greater(), lost);
  worst.resize(std::min(worst.size(), kMostRows));
  rows = {{}, {"Lost", "One thread", "Modelled", "Serial", "Barriers", "Tasks", "Kernels that lose most"}};
  for (const CoreModel::Launch& launch : worst) {
    rows.push_back({milliseconds(lost(launch)), milliseconds(launch.one_thread_seconds), milliseconds(launch.seconds),
                    milliseconds(launch.serial_seconds), std::to_string(launch.barriers), std::to_string(launch.tasks),
                    describe(launch)});
  }
  print_table(rows, "rrrrrrl");
}

Json as_json(const CoreModel& model) {
  Json json = {{"cores", model.cores}, {"one_thread_seconds", model.one_thread_seconds}, {"seconds", model.seconds}};
  for (const auto& [key, seconds, text] : parts_of(model)) json["parts"][key] = seconds;
  for (const CoreModel::Launch& launch : model.launches) {
    json["launches"].push_back({{"name", describe(launch)},
                                {"one_thread_seconds", launch.one_thread_seconds},
                                {"seconds", launch.seconds},
                                {"serial_seconds", launch.serial_seconds},
                                {"barriers", launch.barriers},
                                {"tasks", launch.tasks}});
  }
  return json;
}

}  // namespace

int explain_command(Arguments& arguments) {
  std::string file;
  Words overrides;
  bool profile = false;
  std::optional<int64_t> cores;
  arguments.add_config(file, overrides);
  arguments.flag("--profile", profile, "Run the step, and time each kernel");
  arguments.add("--cores", "N", cores, "With --profile: model the step's time on so many cores");
  arguments.parse();
  if (cores && !profile) fail<InputError>("--cores needs --profile, since the model rests on measured times");
  if (cores > cpu::kMaxThreads) fail<InputError>("--cores must be at most {}", cpu::kMaxThreads);
  const RunConfig config = load_config(file, overrides);
  if (cores && Device::parse(config.device).type != "cpu")
    fail<InputError>("--cores models the CPU's threads, but the device is {}", config.device);
  Trial trial(config, Console().monitor());
  const DryRun planned = trial.plan_step();
  const auto [report, model] = profile ? profile_step(trial, cores, Console().monitor()) : Profile{planned};
  if (arguments.json) {
    Json json = as_json(report, profile);
    json["cost"] = cost_as_json(planned);
    if (model)
      json.update({{"modelled_speedup", model->one_thread_seconds / model->seconds}, {"model", as_json(*model)}});
    return print_json(json);
  }
  print(report, profile);
  print_cost(planned);
  if (model) print(*model);
  return kDone;
}

}  // namespace tapeline::cli
