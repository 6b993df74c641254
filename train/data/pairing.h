#pragma once

#include <tapeline/config.h>

namespace tapeline {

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

/// In byte order of their names. Missing folders, orphans and duplicates become problems.
std::vector<CaseFiles> find_cases(const Folders& folders, Findings& findings);

/// The cases, without targets, in the files and folders that a user gives a model. What is missing becomes a problem.
std::vector<CaseFiles> find_inputs(const std::vector<std::filesystem::path>& inputs,
                                   const std::vector<std::string>& channel_files, Findings& findings);

}  // namespace tapeline
