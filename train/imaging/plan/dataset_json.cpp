// nnU-Net's dataset.json maps names to labels, and the Medical Segmentation Decathlon's maps labels to names.
#include <fmt/format.h>
#include <tapeline/files.h>
#include <tapeline/json.h>
#include <tapeline/text.h>

#include <charconv>
#include <set>

#include "train/imaging/plan/layout.h"

namespace tapeline::plan {
namespace {

constexpr uint64_t kMaxBytes = 64 << 20;

/// A name for one label, or for several that other regions may have too.
struct Region {
  std::string name;
  std::set<int64_t> labels;
};

std::optional<int64_t> whole_number(const std::string& text) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(value) : std::nullopt;
}

int64_t label_of(const Json& json) {
  const std::optional<int64_t> label = whole_number(json.is_string() ? json.get<std::string>() : json.dump());
  if (!label) fail<InputError>("the label {:.40} is no whole number", json.dump());
  return *label;
}

std::vector<Region> read_regions(const Json& labels) {
  std::vector<Region> regions;
  for (const auto& entry : labels.items()) {
    const Json& value = entry.value();
    if (const std::optional<int64_t> label = whole_number(entry.key()); label && value.is_string()) {
      regions.push_back({value.get<std::string>(), {*label}});
      continue;
    }
    Region& region = regions.emplace_back(Region{entry.key()});
    for (const Json& each : value) region.labels.insert(label_of(each));  // A single value is its own only element.
  }
  return regions;
}

/// A pixel has one class. So labels that lie in the same regions become a class, and each region is a union of classes.
std::string classes_text(const std::vector<Region>& regions) {
  std::map<int64_t, std::vector<const Region*>> regions_of;
  for (const Region& region : regions) {
    for (const int64_t label : region.labels) regions_of[label].push_back(&region);
  }
  regions_of.try_emplace(0);
  std::vector<std::string> entries;
  std::set<std::string> names;
  std::set<int64_t> done;
  for (const auto& [label, own] : regions_of) {
    if (done.contains(label)) continue;
    std::vector<int64_t> labels;
    for (const auto& other : regions_of) {
      if (other.second == own) labels.push_back(other.first);
    }
    done.insert(labels.begin(), labels.end());
    const Region smallest =
        own.empty() ? Region{"background", {0}}
                    : *std::ranges::min(own, {}, [](const Region* region) { return region->labels.size(); });
    std::string name =
        smallest.labels.size() > labels.size() ? fmt::format("rest of {}", smallest.name) : smallest.name;
    if (!names.insert(name).second) name += fmt::format(" {}", label);
    entries.push_back(fmt::format("{}: {{values: [{}]}}", quoted_text(name), fmt::join(labels, ", ")));
  }
  return fmt::format("{{{}}}", join(entries, ", "));
}

void choose_classes(std::vector<Region> regions, Draft& draft) {
  const config::YamlNode* task = draft.given("data.task");
  if (task != nullptr && lower_case(task->text) == "regression") return;
  const auto ignored =
      std::ranges::find_if(regions, [](const Region& region) { return lower_case(region.name) == "ignore"; });
  if (ignored != regions.end()) {
    draft.choose("data.ignore", fmt::format("{{values: [{}]}}", fmt::join(ignored->labels, ", ")),
                 "dataset.json marks what is not labelled with it");
    regions.erase(ignored);
  }
  if ((task != nullptr && lower_case(task->text) != "segmentation") || draft.given("data.threshold") != nullptr) return;
  if (const config::YamlNode* given = draft.given("data.ignore")) {
    for (Region& region : regions) region.labels.erase(whole_number(given->text).value_or(INT64_MIN));
  }
  const bool overlap = std::ranges::any_of(regions, [](const Region& region) { return region.labels.size() > 1; });
  draft.choose("data.classes", classes_text(regions),
               overlap ? "from dataset.json; each of its regions is a union of these" : "from dataset.json");
}

}  // namespace

std::vector<std::string> read_dataset_json(const std::filesystem::path& file, Draft& draft) {
  const std::string text = read_file(file, kMaxBytes);
  try {
    const Json json = parse_json(text);
    if (!json.contains("labels") || !json["labels"].is_object()) fail<InputError>("it has no map of \"labels\"");
    choose_classes(read_regions(json["labels"]), draft);
    std::map<int64_t, std::string> by_number;
    const Json channels = json.value("channel_names", json.value("modality", Json::object()));
    for (const auto& entry : channels.items())
      by_number[whole_number(entry.key()).value_or(std::ssize(by_number))] = entry.value().get<std::string>();
    std::vector<std::string> names;
    names.reserve(by_number.size());
    for (const auto& entry : by_number) names.push_back(entry.second);
    return names;
  } catch (const Json::exception& error) {
    fail<InputError>("{}: is not as nnU-Net or the Decathlon write it: {:.200}", file.string(), error.what());
  } catch (const InputError& error) {
    fail<InputError>("{}: {}", file.string(), error.what());
  }
}

}  // namespace tapeline::plan
