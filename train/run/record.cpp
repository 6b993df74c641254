#include "train/run/record.h"

#include <tapeline/json.h>
#include <tapeline/text.h>

#include <cmath>

#include "train/config/folds.h"

namespace tapeline {
namespace {

constexpr int kFormatVersion = 1;
constexpr std::array<std::string_view, 4> kStatusNames = {"running", "stopped", "finished", "diverged"};

/// JSON has null for a number that is not finite.
Json with_nan_for_null(Json json) {
  for (Json& value : json) value = value.is_null() ? Json(NAN) : value;
  return json;
}

/// Checks the format, and names the file in whatever `convert` finds wrong.
template <class Convert>
auto parse_file(std::string_view text, const std::filesystem::path& file, const Convert& convert) {
  try {
    Json json = parse_json(text);
    require_format(json, kFormatVersion);
    return convert(std::move(json));
  } catch (const Json::exception& error) {
    fail<InputError>("{}: is damaged: {}", file.string(), error.what());
  } catch (const InputError& error) {
    fail<InputError>("{}: {}", file.string(), error.what());
  }
}

}  // namespace

TAPELINE_JSON(ClassScore, name, dice, iou, pooled_dice, both_empty)
TAPELINE_JSON(EarlierSchedule, last_step, total_steps)
TAPELINE_JSON(Machine, system, instruction_set, device, threads, processes, portable_bits)
TAPELINE_JSON(Provenance, data_digest, starting_weights_digest, encoder_weights_digest, plugin_digests, version,
              numerics_version, data_format)
TAPELINE_JSON(RunRecord, validations_since_best, mixed_numerics, earlier_schedules)
TAPELINE_JSON(StepRecord, step, loss, lr, loss_scale, skipped, fingerprint)

static void from_json(const Json& json, ValidationRecord& record) {
  const Json& scores = json.at("val");
  json.at("step").get_to(record.step);
  record.metric = scores.is_object() && !scores.empty() ? scores.begin().key() : "";  // It is written first.
  with_nan_for_null(scores).at(record.metric).get_to(record.score);
  if (!scores.contains("classes")) return;
  scores.at("iou").get_to(record.iou);
  scores.at("classes").get_to(record.classes);
}

std::string to_string(RunStatus status) { return std::string(kStatusNames[static_cast<int>(status)]); }

void to_json(Json& json, const Scores& scores) {
  json = {{scores.metric, scores.score}};
  if (scores.classes.empty()) return;
  json["iou"] = scores.iou;
  json["classes"] = scores.classes;
}

void to_json(Json& json, const ValidationRecord& record) {
  json = {{"step", record.step}, {"val", static_cast<const Scores&>(record)}};
}

void to_json(Json& json, const RunProgress& progress) {
  json = {{"status", to_string(progress.status)},
          {"step", progress.step},
          {"fingerprint", progress.fingerprint},
          {"best", progress.best},
          {"last", progress.last}};
}

std::vector<ConfigDifference> input_differences(const Provenance& first, const Provenance& second) {
  std::vector<ConfigDifference> found;
  const auto compare = [&](const char* key, const std::string& a, const std::string& b) {
    if (a != b) found.push_back({key, a.empty() ? "none" : a, b.empty() ? "none" : b});
  };
  compare("digest of the data", first.data_digest, second.data_digest);
  compare("digest of model.init_from", first.starting_weights_digest, second.starting_weights_digest);
  compare("digest of model.encoder_weights", first.encoder_weights_digest, second.encoder_weights_digest);
  compare("digests of the plugins", join(first.plugin_digests, ", "), join(second.plugin_digests, ", "));
  return found;
}

bool is_path_setting(std::string_view key) {
  if (key.starts_with("data.val.fold")) return false;
  return key.starts_with("data.train.") || key.starts_with("data.val.") || key == "model.init_from" ||
         key == "model.encoder_weights" || key == "plugins";
}

std::string describe(const std::vector<ConfigDifference>& differences) {
  std::vector<std::string> lines;
  lines.reserve(differences.size());
  for (const ConfigDifference& difference : differences) {
    lines.push_back(fmt::format("  {}: {} -> {}", difference.key, difference.first, difference.second));
  }
  return join(lines, "\n");
}

std::string to_text(const RunRecord& record, const std::optional<Machine>& machine) {
  Json json = {{"format_version", kFormatVersion}};
  json.update(Json(static_cast<const RunProgress&>(record)));
  if (!record.error.empty()) json["error"] = record.error;
  json.update(Json(record));
  json.update(Json(record.provenance));
  if (machine) json.update({{"machine", *machine}, {"val_cases", record.val_cases}});
  return to_text(json, 2) + "\n";
}

RunRecord parse_record(std::string_view text, const std::filesystem::path& file) {
  return parse_file(text, file, [](Json json) {
    // Version 0.1.0 wrote neither.
    json.emplace("data_format", 1);
    json.emplace("encoder_weights_digest", "");
    auto record = json.get<RunRecord>();
    const auto* status = std::ranges::find(kStatusNames, json.at("status").get<std::string>());
    static_cast<RunProgress&>(record) = {static_cast<RunStatus>(status - kStatusNames.begin()), json.at("step"),
                                         json.at("fingerprint"), json.at("best").get<std::optional<ValidationRecord>>(),
                                         json.at("last").get<std::optional<ValidationRecord>>()};
    if (status == kStatusNames.end() || record.step < 0) fail<InputError>("its status or step is damaged");
    json.get_to(record.provenance);
    record.error = json.value("error", "");
    record.val_cases = json.value("val_cases", record.val_cases);
    return record;
  });
}

std::string to_text(const StudyRecord& record) {
  const Json json = {
      {"format_version", kFormatVersion}, {"folds", record.folds}, {"best", record.best}, {"last", record.last}};
  return to_text(json, 2) + "\n";
}

StudyRecord parse_study_record(std::string_view text, const std::filesystem::path& file) {
  return parse_file(text, file, [](const Json& json) {
    StudyRecord record{json.at("folds"), json.at("best").get<std::optional<ValidationRecord>>(),
                       json.at("last").get<std::optional<ValidationRecord>>()};
    if (record.folds < 2 || record.folds > kMaxFolds) fail<InputError>("its number of folds is damaged");
    return record;
  });
}

std::string to_line(const LogEntry& entry) {
  return to_text(std::visit([](const auto& record) { return Json(record); }, entry)) + "\n";
}

std::optional<LogEntry> parse_line(std::string_view line) {
  try {
    const Json json = parse_json(line);
    if (json.contains("val")) return json.get<ValidationRecord>();
    return with_nan_for_null(json).get<StepRecord>();
  } catch (const Json::exception&) {
    return std::nullopt;
  } catch (const InputError&) {
    return std::nullopt;
  }
}

}  // namespace tapeline
