// Comparing two runs, or two studies.
#include <tapeline/files.h>
#include <tapeline/text.h>

#include <cmath>
#include <cstring>

#include "train/loop/evidence.h"

namespace tapeline {
namespace {

namespace fs = std::filesystem;

/// Equal fingerprints say nothing of the files and figures beside them.
void compare_contents(const RunFolder& a, const RunFolder& b, bool validate_alike, RunDifference& result) {
  for (const auto file : {&RunFolder::model, &RunFolder::best, &RunFolder::checkpoint}) {
    const std::string name = (a.*file).filename();
    if (!fs::exists(a.*file) || !fs::exists(b.*file)) {
      if (file != &RunFolder::checkpoint && fs::exists(a.*file) != fs::exists(b.*file) &&
          (file == &RunFolder::model || validate_alike))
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

/// An earlier release may have written fewer figures.
void compare_figures(const std::string& file, const Json& a, const Json& b, RunDifference& result) {
  if (const std::string difference = first_difference(a, b); !difference.empty() && !first_difference(b, a).empty())
    result.contents.push_back(fmt::format("in {}, {}", file, difference));
}

/// By step, since two runs may validate at different ones.
Json figures_of(const Log& log, const Log& other) {
  Json figures;
  for (const StepRecord& step : log.steps) figures["steps"].push_back(parse_json(to_line(step)));
  for (const auto& [step, scores] : log.validations) {
    if (other.validations.contains(step)) figures["validations"][std::to_string(step)] = scores;
  }
  return figures;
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

  // With other validation cases, equal weights rightly score differently.
  const bool has_same_data = a.record.provenance.data_digest == b.record.provenance.data_digest;
  const auto step_of = [](const auto& entry) { return entry.first; };
  const bool validate_alike = has_same_data && a.record.step == b.record.step &&
                              std::ranges::equal(log_a.validations, log_b.validations, {}, step_of, step_of);
  compare_contents(folder_a, folder_b, validate_alike, result);
  if (result.identical && has_same_data)
    compare_figures("metrics.jsonl", figures_of(log_a, log_b), figures_of(log_b, log_a), result);
  if (validate_alike) {
    const auto claims = [](const RunRecord& record) { return Json{{"best", record.best}, {"last", record.last}}; };
    compare_figures("run.json", claims(a.record), claims(b.record), result);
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
  for (const auto file : {&StudyFolder::record, &StudyFolder::scores}) {
    const auto figures = [&](const fs::path& study) {
      const fs::path path = StudyFolder(study).*file;
      Json json = fs::exists(path) ? Json::parse(read_file(path), nullptr, false) : Json();
      if (json.is_object()) json.erase("warnings");  // They may name files.
      return json;
    };
    if (result.config.empty())
      compare_figures((StudyFolder(first).*file).filename(), figures(first), figures(second), result);
  }
  result.identical = result.contents.empty();
  return result;
}

}  // namespace tapeline
