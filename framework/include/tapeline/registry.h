#pragma once

#include <tapeline/error.h>
#include <tapeline/option_table.h>

#include <map>
#include <string>
#include <vector>

#pragma GCC visibility push(default)

namespace tapeline {

/// Things that a config can name. Add to it at start-up or from a plugin's entry point, before other threads read it.
template <class Entry>
class Registry : public option::Tables {
 public:
  using Entries = std::map<std::string, Entry, std::less<>>;

  explicit Registry(std::string kind, Entries entries = {}) : kind_(std::move(kind)), entries_(std::move(entries)) {
    for (const auto& entry : entries_) names_.push_back(entry.first);
  }

  const Entry& add(const std::string& name, Entry entry) {
    if (has(name)) throw InputError("the " + kind_ + " name '" + name + "' is already taken");
    names_.push_back(name);
    return entries_.emplace(name, std::move(entry)).first->second;
  }

  /// With a table of its options, by which a config checks them and finds their paths. Its variables must live on.
  const Entry& add(const std::string& name, Entry entry, const option::Table& table) {
    const Entry& added = add(name, std::move(entry));
    tables_.emplace(name, table);
    return added;
  }

  /// The same for a factory that takes a `Settings` in place of `Options`: a struct of defaults, whose `table()` has a
  /// row for each member.
  template <class Settings, class Make>
  const Entry& add(const std::string& name, Make make) {
    static Settings defaults;
    return add(name, option::TypedFactory<Settings, Make>{name, std::move(make)}, defaults.table());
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
