#include "train/run/record.h"

#include <cmath>

#include "framework/base/text.h"
#include "train/run/json.h"

namespace tapeline {
namespace {

constexpr int kFormatVersion = 1;
constexpr std::array<std::string_view, 4> kStatusNames = {"running", "stopped", "finished", "diverged"};

std::optional<double> optional_number(const Json& json) {
  return json.is_null() ? std::nullopt : std::optional(json.get<double>());
}

double number(const Json& json) { return optional_number(json).value_or(NAN); }

ValidationRecord parse_validation(const Json& json) {
  const Json& scores = json.at("val");
  ValidationRecord record;
  record.step = json.at("step").get<int64_t>();
  record.metric = scores.contains("psnr") ? "psnr" : "dice";
  record.score = number(scores.at(record.metric));
  if (record.metric == "psnr") return record;
  record.iou = optional_number(scores.at("iou"));
  for (const Json& entry : scores.at("classes")) {
    record.classes.push_back({entry.at("name").get<std::string>(), optional_number(entry.at("dice")),
                              optional_number(entry.at("iou")), optional_number(entry.at("pooled_dice")),
                              entry.at("both_empty").get<int64_t>()});
  }
  return record;
}

RunRecord parse_record(const Json& json) {
  require_format(json, kFormatVersion);
  RunRecord record;
  const auto status = std::find(kStatusNames.begin(), kStatusNames.end(), json.at("status").get<std::string>());
  json.at("step").get_to(record.step);
  if (status == kStatusNames.end() || record.step < 0) fail<InputError>("its status or step is damaged");
  record.status = static_cast<RunStatus>(status - kStatusNames.begin());
  json.at("fingerprint").get_to(record.fingerprint);
  if (!json.at("best").is_null()) record.best = parse_validation(json.at("best"));
  if (!json.at("last").is_null()) record.last = parse_validation(json.at("last"));
  json.at("validations_since_best").get_to(record.validations_since_best);
  json.at("data_digest").get_to(record.provenance.data_digest);
  json.at("starting_weights_digest").get_to(record.provenance.starting_weights_digest);
  json.at("plugin_digests").get_to(record.provenance.plugin_digests);
  json.at("version").get_to(record.provenance.version);
  json.at("numerics_version").get_to(record.provenance.numerics_version);
  json.at("mixed_numerics").get_to(record.mixed_numerics);
  for (const Json& entry : json.at("earlier_schedules")) {
    record.earlier_schedules.push_back({entry.at("last_step").get<int64_t>(), entry.at("total_steps").get<int64_t>()});
  }
  record.error = json.value("error", "");
  return record;
}

}  // namespace

std::string to_string(RunStatus status) { return std::string(kStatusNames[static_cast<int>(status)]); }

void to_json(Json& json, const Scores& scores) {
  json = {{scores.metric, scores.score}};
  if (scores.metric == "psnr") return;
  json["iou"] = or_null(scores.iou);
  json["classes"] = Json::array();
  for (const ClassScore& entry : scores.classes) {
    json["classes"].push_back({{"name", entry.name},
                               {"dice", or_null(entry.dice)},
                               {"iou", or_null(entry.iou)},
                               {"pooled_dice", or_null(entry.pooled_dice)},
                               {"both_empty", entry.both_empty}});
  }
}

void to_json(Json& json, const ValidationRecord& record) {
  json = {{"step", record.step}, {"val", static_cast<const Scores&>(record)}};
}

void to_json(Json& json, const RunProgress& progress) {
  json = {{"status", to_string(progress.status)},
          {"step", progress.step},
          {"fingerprint", progress.fingerprint},
          {"best", or_null(progress.best)},
          {"last", or_null(progress.last)}};
}

std::vector<ConfigDifference> input_differences(const Provenance& first, const Provenance& second) {
  std::vector<ConfigDifference> found;
  const auto compare = [&](const char* key, const std::string& a, const std::string& b) {
    if (a != b) found.push_back({key, a.empty() ? "none" : a, b.empty() ? "none" : b});
  };
  compare("digest of the data", first.data_digest, second.data_digest);
  compare("digest of model.init_from", first.starting_weights_digest, second.starting_weights_digest);
  compare("digests of the plugins", join(first.plugin_digests, ", "), join(second.plugin_digests, ", "));
  return found;
}

bool is_path_setting(std::string_view key) {
  return key.starts_with("data.train.") || key.starts_with("data.val.") || key == "model.init_from" || key == "plugins";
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
  json["validations_since_best"] = record.validations_since_best;
  json["data_digest"] = record.provenance.data_digest;
  json["starting_weights_digest"] = record.provenance.starting_weights_digest;
  json["plugin_digests"] = record.provenance.plugin_digests;
  json["version"] = record.provenance.version;
  json["numerics_version"] = record.provenance.numerics_version;
  json["mixed_numerics"] = record.mixed_numerics;
  json["earlier_schedules"] = Json::array();
  for (const EarlierSchedule& schedule : record.earlier_schedules) {
    json["earlier_schedules"].push_back({{"last_step", schedule.last_step}, {"total_steps", schedule.total_steps}});
  }
  if (machine) {
    json["machine"] = {{"system", machine->system},
                       {"instruction_set", machine->instruction_set},
                       {"device", machine->device},
                       {"threads", machine->threads},
                       {"processes", machine->processes}};
  }
  return to_text(json, 2) + "\n";
}

RunRecord parse_record(std::string_view text, const std::filesystem::path& file) {
  try {
    return parse_record(parse_json(text));
  } catch (const Json::exception& error) {
    fail<InputError>("{}: is damaged: {}", file.string(), error.what());
  } catch (const InputError& error) {
    fail<InputError>("{}: {}", file.string(), error.what());
  }
}

std::string to_line(const LogEntry& entry) {
  const auto* record = std::get_if<StepRecord>(&entry);
  if (record == nullptr) return to_text(Json(std::get<ValidationRecord>(entry))) + "\n";
  const Json json = {{"step", record->step},       {"loss", record->loss},
                     {"lr", record->lr},           {"loss_scale", record->loss_scale},
                     {"skipped", record->skipped}, {"fingerprint", record->fingerprint}};
  return to_text(json) + "\n";
}

std::optional<LogEntry> parse_line(std::string_view line) {
  try {
    const Json json = parse_json(line);
    if (json.contains("val")) return parse_validation(json);
    return StepRecord{json.at("step").get<int64_t>(), number(json.at("loss")),
                      number(json.at("lr")),          number(json.at("loss_scale")),
                      json.at("skipped").get<bool>(), json.at("fingerprint").get<std::string>()};
  } catch (const Json::exception&) {
    return std::nullopt;
  } catch (const InputError&) {
    return std::nullopt;
  }
}

}  // namespace tapeline
