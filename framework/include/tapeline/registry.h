#pragma once

#include <tapeline/error.h>

#include <map>
#include <string>
#include <vector>

#pragma GCC visibility push(default)

namespace tapeline {

/// Things that a config can name. Add to it at start-up or from a plugin's entry point, before other threads read it.
template <class Entry>
class Registry {
 public:
  using Entries = std::map<std::string, Entry, std::less<>>;

  explicit Registry(std::string kind, Entries entries = {}) : kind_(std::move(kind)), entries_(std::move(entries)) {}

  const Entry& add(const std::string& name, Entry entry) {
    if (has(name)) throw InputError("the " + kind_ + " name '" + name + "' is already taken");
    return entries_.emplace(name, std::move(entry)).first->second;
  }

  bool has(std::string_view name) const { return entries_.contains(name); }

  const Entry& at(std::string_view name) const {
    const auto found = entries_.find(name);
    if (found != entries_.end()) return found->second;
    std::string known;
    for (const auto& entry : entries_) known += (known.empty() ? "" : ", ") + entry.first;
    throw InputError("there is no " + kind_ + " '" + std::string(name) + "' (known: " + known + ")");
  }

  const Entries& entries() const { return entries_; }

 private:
  std::string kind_;
  Entries entries_;
};

}  // namespace tapeline

#pragma GCC visibility pop
