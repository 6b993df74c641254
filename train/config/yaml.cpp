// Reading and writing YAML, within limits.
#include <tapeline/check.h>
#include <tapeline/text.h>
#include <tapeline/yaml.h>
#include <yaml-cpp/emitter.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include <algorithm>
#include <map>
#include <sstream>
#include <utility>

namespace tapeline::config {
namespace {

constexpr size_t kMaxDepth = 32;
constexpr size_t kMaxValues = 10000;

/// Builds the tree from the parser's events, so that limits apply before anything is expanded.
class Builder : public YAML::EventHandler {
 public:
  Builder(std::string name, std::string folder, bool numbered)
      : name_(std::move(name)), folder_(std::move(folder)), numbered_(numbered) {}

  YamlNode build(std::string_view yaml) {
    if (yaml.size() > kMaxFileBytes) fail<InputError>("{}: is larger than the limit of {} bytes", name_, kMaxFileBytes);
    std::string text(yaml);
    if (text.find('\n') == std::string::npos) std::ranges::replace(text, '\r', '\n');  // yaml-cpp knows no lone CR.
    std::istringstream stream(text);
    try {
      YAML::Parser parser(stream);
      if (parser.HandleNextDocument(*this)) parser.HandleNextDocument(*this);
    } catch (const YAML::Exception& error) {
      fail<InputError>("{}: this is not valid YAML: {}{}", origin(error.mark), error.msg, advice(yaml, error));
    }
    return std::move(root_);
  }

  void OnDocumentStart(const YAML::Mark&) override {}
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override { add(make(YamlNode::Null, mark), anchor); }
  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& text) override {
    YamlNode node = make(YamlNode::Scalar, mark);
    const bool is_binary = tag == "tag:yaml.org,2002:binary";
    const std::vector<unsigned char> bytes = YAML::DecodeBase64(is_binary ? text : "");
    node.text = is_binary ? std::string(bytes.begin(), bytes.end()) : text;
    node.quoted = is_binary || tag == "!";
    add(std::move(node), anchor);
  }
  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end()) fail<InputError>("{}: an alias may not be inside its own anchor", origin(mark));
    count_copy(found->second, open_.size(), mark);
    add(found->second, YAML::NullAnchor);
  }
  void OnSequenceStart(const YAML::Mark& mark, const std::string&, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value) override {
    open_.push_back({make(YamlNode::List, mark), anchor});
  }
  void OnMapStart(const YAML::Mark& mark, const std::string&, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value) override {
    open_.push_back({make(YamlNode::Map, mark), anchor});
  }
  void OnSequenceEnd() override { close(); }
  void OnMapEnd() override { close(); }

 private:
  struct Open {
    YamlNode node;
    YAML::anchor_t anchor;
  };

  static const char* advice(std::string_view yaml, const YAML::Exception& error) {
    if (error.msg.find("escape") != std::string::npos) return " (in double quotes, write a backslash twice)";
    std::istringstream lines{std::string(yaml)};
    std::string line;
    for (int number = 0; number <= error.mark.line; ++number) std::getline(lines, line);
    if (line.find("{id}") != std::string::npos || line.find("*.") != std::string::npos)
      return " (put a pattern in quotes)";
    if (yaml.find("\xc2\xa0") != std::string_view::npos) return " (it holds no-break spaces; type plain ones)";
    return yaml.find("\n\t") != std::string_view::npos ? " (indent with spaces, not tabs)" : "";
  }

  std::string origin(const YAML::Mark& mark) const {
    return numbered_ ? fmt::format("{}:{}", name_, std::max(mark.line, 0) + 1) : name_;
  }

  void count(size_t depth, const YAML::Mark& mark) {
    if (depth > kMaxDepth) fail<InputError>("{}: is nested more than {} levels deep", origin(mark), kMaxDepth);
    if (++values_ > kMaxValues || copied_bytes_ > kMaxFileBytes) {
      fail<InputError>("{}: holds more than {} values or {} bytes once its aliases are expanded", origin(mark),
                       kMaxValues, kMaxFileBytes);
    }
  }

  void count_copy(const YamlNode& node, size_t depth, const YAML::Mark& mark) {
    copied_bytes_ += node.key.size() + node.text.size();
    count(depth, mark);
    for (const YamlNode& child : node.children) count_copy(child, depth + 1, mark);
  }

  YamlNode make(YamlNode::Kind kind, const YAML::Mark& mark) {
    count(open_.size(), mark);
    return {.kind = kind, .origin = origin(mark), .folder = folder_};
  }

  void add(YamlNode node, YAML::anchor_t anchor) {
    if (anchor != YAML::NullAnchor) anchors_[anchor] = node;
    if (!open_.empty()) {
      open_.back().node.children.push_back(std::move(node));
    } else if (root_.kind == YamlNode::Null) {
      root_ = std::move(node);
    } else if (node.kind != YamlNode::Null) {
      fail<InputError>("{}: a second YAML document starts here, but a config is one", node.origin);
    }
  }

  void close() {
    Open closed = std::move(open_.back());
    open_.pop_back();
    if (closed.node.kind == YamlNode::Map) pair_up(closed.node);
    add(std::move(closed.node), closed.anchor);
  }

  /// Turns alternating keys and values into entries.
  static void pair_up(YamlNode& map) {
    std::vector<YamlNode> items = std::exchange(map.children, {});
    std::vector<YamlNode> inherited;
    std::map<std::string, std::string> seen;
    for (size_t i = 0; i + 1 < items.size(); i += 2) {
      const YamlNode& key = items[i];
      YamlNode& value = items[i + 1];
      if (key.kind != YamlNode::Scalar) fail<InputError>("{}: a key must be a name", key.origin);
      if (key.text == "<<" && !key.quoted) {
        if (value.kind != YamlNode::List) value.children = {YamlNode(value)};
        inherited.insert(inherited.end(), value.children.begin(), value.children.end());
        continue;
      }
      if (!seen.emplace(key.text, key.origin).second) {
        fail<InputError>("{}: duplicate key '{}', first given at {}", key.origin, key.text, seen[key.text]);
      }
      value.key = key.text;
      value.origin = key.origin;
      map.children.push_back(std::move(value));
    }
    for (YamlNode& source : inherited) {
      if (source.kind != YamlNode::Map) fail<InputError>("{}: '<<' takes a map or a list of maps", source.origin);
      for (YamlNode& entry : source.children) {
        if (seen.emplace(entry.key, entry.origin).second) map.children.push_back(std::move(entry));
      }
    }
  }

  std::string name_;
  std::string folder_;
  bool numbered_;
  YamlNode root_;
  std::vector<Open> open_;
  std::map<YAML::anchor_t, YamlNode> anchors_;
  size_t values_ = 0;
  size_t copied_bytes_ = 0;
};

/// YAML is Unicode, but a path may hold any bytes.
bool survives_quoting(const std::string& text) {
  YAML::Emitter out;
  out << YAML::DoubleQuoted << text;
  return out.size() > kMaxFileBytes || Builder("", "", false).build(out.c_str()).text == text;
}

void emit(YAML::Emitter& out, const YamlNode& node) {
  if (node.kind == YamlNode::Null) {
    out << YAML::Null;
  } else if (node.kind == YamlNode::Scalar) {
    if (node.quoted && !survives_quoting(node.text)) {
      out << YAML::Binary(reinterpret_cast<const unsigned char*>(node.text.data()), node.text.size());
      return;
    }
    if (node.quoted) out << YAML::DoubleQuoted;
    out << node.text;
  } else {
    const bool is_map = node.kind == YamlNode::Map;
    if (!is_map || node.children.empty()) out << YAML::Flow;
    out << (is_map ? YAML::BeginMap : YAML::BeginSeq);
    for (const YamlNode& child : node.children) {
      if (is_map) emit(out, is_name(child.key) ? word(child.key) : in_quotes(child.key));
      emit(out, child);
    }
    out << (is_map ? YAML::EndMap : YAML::EndSeq);
  }
}

}  // namespace

YamlNode* YamlNode::find(std::string_view name) {
  const auto found = std::ranges::find(children, name, &YamlNode::key);
  return kind != Map || found == children.end() ? nullptr : &*found;
}

const YamlNode* YamlNode::at(std::string_view dotted_key) const {
  const size_t dot = dotted_key.find('.');
  const auto found = std::ranges::find(children, dotted_key.substr(0, dot), &YamlNode::key);
  if (kind != Map || found == children.end()) return nullptr;
  return dot == std::string_view::npos ? &*found : found->at(dotted_key.substr(dot + 1));
}

void YamlNode::erase(std::string_view name) {
  std::erase_if(children, [&](const YamlNode& child) { return child.key == name; });
}

void YamlNode::add(std::string name, YamlNode value) { children.emplace_back(std::move(value)).key = std::move(name); }

YamlNode YamlNode::wrapped(const std::string& dotted_key) const {
  const size_t dot = dotted_key.find('.');
  YamlNode map{.kind = Map, .key = key, .origin = origin, .folder = folder};
  map.add(dotted_key.substr(0, dot), dot == std::string::npos ? *this : wrapped(dotted_key.substr(dot + 1)));
  return map;
}

bool is_name(std::string_view text) {
  return !text.empty() && text.size() <= 128 && text[0] != '-' &&
         lower_case(text).find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_-") == std::string::npos;
}

std::string to_text(const YamlNode& node, bool on_one_line) {
  YAML::Emitter out;
  out.SetNullFormat(YAML::LowerNull);
  out.SetMapFormat(on_one_line ? YAML::Flow : YAML::Block);
  emit(out, node);
  return out.c_str();
}

std::string describe(const YamlNode& node) {
  if (node.kind == YamlNode::Null) return "empty";
  return node.kind == YamlNode::Scalar ? "'" + node.text.substr(0, 80) + "'" : to_text(node).substr(0, 80);
}

YamlNode parse_document(std::string_view yaml, const std::string& name, const std::string& folder) {
  return Builder(name, folder, true).build(yaml);
}

YamlNode parse_override(const std::string& assignment) {
  const size_t equals = assignment.find('=');
  const std::string origin = "command line", folder = std::filesystem::current_path().string();
  const std::string key = "." + assignment.substr(0, equals);
  if (equals == std::string::npos || key.ends_with('.') || key.find("..") != std::string::npos ||
      std::ranges::count(key, '.') > kMaxDepth) {
    fail<InputError>("{}: '{:.200}' is not of the form key.path=value. Put a setting that has spaces in quotes", origin,
                     assignment);
  }
  const std::string text = assignment.substr(equals + 1);
  YamlNode node{.kind = YamlNode::Scalar, .text = text, .origin = origin, .folder = folder};
  // Anything else is taken as typed, so that a path may hold '#' or ': ', and a pattern may start with a bracket.
  const bool is_yaml = text.find_first_of("[{\"'") == 0 && !text.starts_with("{id}") &&
                       text.find_last_of("]}\"'") == text.find_last_not_of(" \t\r\n");
  if (is_yaml) node = Builder(origin + ": " + key.substr(1), folder, false).build(text);
  if (text.empty() || text == "null" || text == "~") node.kind = YamlNode::Null;
  node.origin = origin;
  return node.wrapped(key.substr(1));
}

void merge(YamlNode& base, YamlNode over) {
  if (base.kind != YamlNode::Map || over.kind != YamlNode::Map) {
    base = std::move(over);
    return;
  }
  for (YamlNode& entry : over.children) {
    if (YamlNode* known = base.find(entry.key)) {
      merge(*known, std::move(entry));
    } else {
      base.children.push_back(std::move(entry));
    }
  }
}

}  // namespace tapeline::config
