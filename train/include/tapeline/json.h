// JSON, for the libraries themselves. It needs nlohmann/json, and is slow to compile.
#pragma once

#include <tapeline/check.h>

#include <nlohmann/json.hpp>
#include <optional>

/// An empty optional is null.
template <class T>
struct nlohmann::adl_serializer<std::optional<T>> {
  static void to_json(ordered_json& json, const std::optional<T>& value) {
    json = value ? ordered_json(*value) : nullptr;
  }
  static void from_json(const ordered_json& json, std::optional<T>& value) {
    value = json.is_null() ? std::nullopt : std::optional(json.get<T>());
  }
};

/// NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE for Json, which keeps the members' order.
#define TAPELINE_JSON(Type, ...)                                                               \
  [[maybe_unused]] static void to_json(Json& nlohmann_json_j, const Type& nlohmann_json_t) {   \
    NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(NLOHMANN_JSON_TO, __VA_ARGS__))                   \
  }                                                                                            \
  [[maybe_unused]] static void from_json(const Json& nlohmann_json_j, Type& nlohmann_json_t) { \
    NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(NLOHMANN_JSON_FROM, __VA_ARGS__))                 \
  }

namespace tapeline {

using Json = nlohmann::ordered_json;

/// Bytes that are not UTF-8, as a file name may hold, are replaced. Numbers that are not finite become null.
inline std::string to_text(const Json& json, int indent = -1) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

/// Throws InputError for nesting deep enough to overflow the stack, and Json::exception for what is no JSON.
inline Json parse_json(std::string_view text) {
  constexpr int kMaxDepth = 32;
  return Json::parse(text, [](int depth, Json::parse_event_t, Json&) {
    if (depth > kMaxDepth) fail<InputError>("its JSON is nested too deeply");
    return true;
  });
}

/// Throws InputError unless `format_version` is one that this build reads.
inline void require_format(const Json& json, int newest) {
  const int found = json.at("format_version").get<int>();
  if (found < 1 || found > newest) {
    fail<InputError>("has format version {}, but this tapeline reads up to {}: use a newer one", found, newest);
  }
}

#pragma GCC visibility push(default)
struct Scores;
struct ValidationRecord;
struct RunProgress;
void to_json(Json& json, const Scores& scores);
void to_json(Json& json, const ValidationRecord& record);
void to_json(Json& json, const RunProgress& progress);
#pragma GCC visibility pop

}  // namespace tapeline
