// YAML as configs have it.
#pragma once

#include <string>
#include <vector>

#pragma GCC visibility push(default)

namespace tapeline::config {

inline constexpr size_t kMaxFileBytes = 256 << 10;

/// A YAML value that remembers where it was written, with aliases and merge keys resolved.
struct YamlNode {
  enum Kind { Null, Scalar, List, Map };

  Kind kind = Null;
  std::string key;  ///< Its name in the map that holds it.
  std::string text;
  bool quoted = false;
  std::vector<YamlNode> children;
  std::string origin;  ///< "file:line"
  std::string folder;  ///< Where a relative path starts.

  /// Null unless this is a map with that key.
  YamlNode* find(std::string_view name);
  /// The same for a key at any depth, as "data.val".
  const YamlNode* at(std::string_view dotted_key) const;
  void add(std::string name, YamlNode value);
  void erase(std::string_view name);
  /// This value inside maps from the same place: for "a.b", {a: {b: value}}.
  YamlNode wrapped(const std::string& dotted_key) const;
};

inline YamlNode word(std::string text) { return {.kind = YamlNode::Scalar, .text = std::move(text)}; }
inline YamlNode in_quotes(std::string text) {
  return {.kind = YamlNode::Scalar, .text = std::move(text), .quoted = true};
}

/// Whether the node is that word, but for case, `_`, `-` and spaces.
bool is_word(const YamlNode& node, std::string_view word);
inline bool is_null(const YamlNode& node) { return node.kind == YamlNode::Null || is_word(node, "none"); }

/// Whether a registered type or its option may be called so.
bool is_name(std::string_view text);

/// On one line, or with a line for each entry of a map.
std::string to_text(const YamlNode& node, bool on_one_line = true);
/// A short form for error messages.
std::string describe(const YamlNode& node);

/// Throws InputError for bad syntax, duplicate keys, and nesting or aliases past the limits.
YamlNode parse_document(std::string_view yaml, const std::string& name, const std::string& folder);

/// `a.b=value` as {a: {b: value}}.
YamlNode parse_override(const std::string& assignment);

/// Maps merge by key; anything else replaces.
void merge(YamlNode& base, YamlNode over);

/// The tree with every short form written out: `optimizer: sgd` as `optimizer: {type: sgd}`.
YamlNode expanded(YamlNode root);

}  // namespace tapeline::config

#pragma GCC visibility pop
