// Comparing two runs, or two studies.
#include <tapeline/text.h>

#include <cmath>
#include <cstring>

#include "train/loop/evidence.h"

namespace tapeline {
namespace {

namespace fs = std::filesystem;

/// Equal fingerprints say nothing of the files and figures beside them.
void compare_contents(const RunFolder& a, const RunFolder& b, RunDifference& result) {
  for (const auto file : {&RunFolder::model, &RunFolder::best, &RunFolder::checkpoint}) {
    const std::string name = (a.*file).filename();
    if (!fs::exists(a.*file) || !fs::exists(b.*file)) {
      if (file == &RunFolder::model && fs::exists(a.*file) != fs::exists(b.*file))
        result.contents.push_back(fmt::format("only one run has {}", name));
      continue;
    }
    // Runs that validate at other steps may keep other weights as their best, and one that was killed lags behind.
    const auto step_of = [&](const RunFolder& run) {
      const RunRecord record = run.read_record();
      return file != &RunFolder::best ? record.step : record.best ? record.best->step : -1;
    };
    if (file != &RunFolder::model && (!result.identical || step_of(a) != step_of(b))) continue;
    const std::vector<TensorDifference> tensors = compare_tensors(load_safetensors(a.*file), load_safetensors(b.*file));
    if (result.tensors.empty()) result.tensors = tensors;
    if (!tensors.empty() && step_of(a) == step_of(b)) result.contents.push_back(name + " holds other weights");
  }
}

void compare_scores(const std::string& what, const std::optional<ValidationRecord>& a,
                    const std::optional<ValidationRecord>& b, RunDifference& result) {
  if (!a || !b || a->step != b->step) return;
  if (const std::string difference =
          first_difference(Json(*a)["val"][a->metric], Json(*b)["val"][a->metric], a->metric);
      !difference.empty())
    result.contents.push_back(fmt::format("{} at step {}: {}", what, a->step, difference));
}

RunDifference diff_single_runs(const RunFolder& folder_a, const RunFolder& folder_b) {
  const SavedRun a = folder_a.read(), b = folder_b.read();
  const Log log_a(folder_a, a.record), log_b(folder_b, b.record);
  RunDifference result;
  result.steps = {std::ssize(log_a.steps), std::ssize(log_b.steps)};
  const auto [x, y] =
      std::ranges::mismatch(log_a.steps, log_b.steps, {}, &StepRecord::fingerprint, &StepRecord::fingerprint);
  if (x != log_a.steps.end() || y != log_b.steps.end()) result.first_differing_step = x - log_a.steps.begin() + 1;
  result.identical = !result.first_differing_step;

  compare_contents(folder_a, folder_b, result);
  // With other validation cases, equal weights rightly score differently.
  if (a.record.provenance.data_digest == b.record.provenance.data_digest) {
    compare_scores("the best score", a.record.best, b.record.best, result);
    compare_scores("the last score", a.record.last, b.record.last, result);
    for (const auto& [step, scores] : log_a.validations) {
      if (const auto other = log_b.validations.find(step); other != log_b.validations.end())
        compare_scores("the logged score", scores, other->second, result);
    }
  }
  if (!result.identical) result.contents.clear();
  result.identical = result.identical && result.contents.empty();

  result.config = differences(a.config, b.config);
  const Provenance &first = a.record.provenance, &second = b.record.provenance;
  result.provenance = input_differences(first, second);
  const auto compare = [&](const char* key, const std::string& one, const std::string& other) {
    if (one != other) result.provenance.push_back({key, one.empty() ? "none" : one, other.empty() ? "none" : other});
  };
  compare("digests of the plugins", join(first.plugin_digests, ", "), join(second.plugin_digests, ", "));
  compare("version", first.version, second.version);
  compare("numerics version", std::to_string(first.numerics_version), std::to_string(second.numerics_version));
  return result;
}

}  // namespace

std::vector<TensorDifference> compare_tensors(const TensorFile& first, const TensorFile& second) {
  std::vector<TensorDifference> found;
  for (const auto& [name, tensor] : first.tensors) {
    const Tensor other = second.find(name);
    if (!other.defined() || other.shape() != tensor.shape()) {
      found.push_back({name});
      continue;
    }
    const std::vector<float> a = tensor.to_vector(), b = other.to_vector();
    if (a.empty() || std::memcmp(a.data(), b.data(), a.size() * sizeof(float)) == 0) continue;
    double largest = 0;
    for (size_t index = 0; index < a.size(); ++index)
      largest = std::fmax(largest, std::abs(double{a[index]} - b[index]));
    found.push_back({name, largest});
  }
  for (const auto& entry : second.tensors) {
    if (!first.find(entry.first).defined()) found.push_back({entry.first});
  }
  return found;
}

Log::Log(const RunFolder& folder, const RunRecord& record) {
  MetricsReader reader(folder.metrics);
  while (const std::optional<LogEntry> entry = reader.next()) {
    if (const auto* scores = std::get_if<ValidationRecord>(&*entry)) {
      validations.emplace(scores->step, *scores);
    } else if (std::get<StepRecord>(*entry).step == std::ssize(steps) + 1) {
      steps.push_back(std::get<StepRecord>(*entry));
    } else {
      break;
    }
  }
  if (std::ssize(steps) < std::max<int64_t>(record.step, 1))
    fail<InputError>("{}: step {} is missing or damaged", folder.metrics.string(), steps.size() + 1);
}

std::string first_difference(const Json& claimed, const Json& found, const std::string& path) {
  if (!claimed.is_structured() || claimed.type() != found.type() ||
      (claimed.is_array() && claimed.size() != found.size())) {
    const std::string one = to_text(claimed), other = to_text(found);
    return one == other || claimed == found ? "" : fmt::format("{} is {:.60}, not {:.60}", path, one, other);
  }
  size_t index = 0;
  for (const auto& member : claimed.items()) {
    const Json& other = claimed.is_array() ? found[index++] : found.value(member.key(), Json());
    std::string difference = first_difference(member.value(), other, path + (path.empty() ? "" : ".") + member.key());
    if (!difference.empty()) return difference;
  }
  return "";
}

RunDifference diff_runs(const fs::path& first, const fs::path& second) {
  const std::vector<RunFolder> a = runs_in(first), b = runs_in(second);
  if (a.size() != b.size())
    fail<InputError>("{} holds {} runs and {} holds {}, so they cannot be compared", first.string(), a.size(),
                     second.string(), b.size());
  RunDifference result;
  for (size_t fold = 0; fold < a.size(); ++fold) {
    result = diff_single_runs(a[fold], b[fold]);
    if (!result.identical && a.size() > 1)
      result.contents.push_back(fmt::format("these are the runs of fold {}", fold));
    if (!result.identical || a.size() == 1) return result;
  }
  const StudyRecord one = StudyFolder(first).read_record(), other = StudyFolder(second).read_record();
  compare_scores("the study's best score", one.best, other.best, result);
  compare_scores("the study's last score", one.last, other.last, result);
  result.identical = result.contents.empty();
  return result;
}

}  // namespace tapeline
