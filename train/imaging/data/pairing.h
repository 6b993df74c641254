#pragma once

#include <tapeline/imaging_config.h>

namespace tapeline {

struct DataSource;

/// The files of one case.
struct CaseFiles {
  /// It may hold slashes, for subfolders.
  std::string name;
  /// Their channels are joined in this order.
  std::vector<std::filesystem::path> images;
  /// If there are several, each is one object.
  std::vector<std::filesystem::path> targets;
  /// If there is one, only its pixels that are not 0 count.
  std::filesystem::path scored;
  /// If set, the case is its number `index`, and the paths above only name it in messages.
  std::shared_ptr<const DataSource> source;
  size_t index = 0;
};

/// What a look at the data has to tell its user.
struct Findings {
  std::vector<std::string> problems;
  std::vector<std::string> warnings;
  /// Choices that were made for the user: the class mapping, an affix.
  std::vector<std::string> notes;

  /// Throws one InputError that lists the problems, if there are any.
  void fail_on_problems() const;
};

/// The cases in folders or patterns, in byte order of their names. Missing folders, orphans and duplicates become
/// problems. `masks` says whether the targets are masks. If each case has several images, `channel_files` receives a
/// pattern for each, such as "{id}_0001" or "{id}/t2".
std::vector<CaseFiles> find_cases(const Folders& folders, Findings& findings, bool masks = true,
                                  std::vector<std::string>* channel_files = nullptr);

/// The cases, without targets, in the files, folders and patterns that a user gives a model. Files that match its
/// `channel_files` are joined. What is missing becomes a problem.
std::vector<CaseFiles> find_inputs(const std::vector<std::filesystem::path>& inputs,
                                   const std::vector<std::string>& channel_files, Findings& findings);

}  // namespace tapeline
