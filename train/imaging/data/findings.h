// What a look at the data has to tell or to ask its user.
#pragma once

#include <tapeline/error.h>

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

namespace tapeline {

/// One way to read the files, and the settings that choose it.
struct Answer {
  /// Keys of the config, each with its value in YAML.
  std::vector<std::pair<std::string, std::string>> settings;
  std::string meaning;

  /// As a shell takes them: "data.ignore=255 'data.classes=[0, 1]'".
  std::string arguments() const;
};

/// Files that can be read in ways that give different results.
struct Question {
  /// One line.
  std::string evidence;
  /// The likeliest first.
  std::vector<Answer> answers;
  /// Whether the files leave no doubt of the first answer. `plan` then takes it. A config's own settings, defaults
  /// included, are not overruled, so the other commands still ask.
  bool is_clear = false;

  std::string text() const;
};

/// Its message has the problems too.
class Questions : public InputError {
 public:
  Questions(const std::string& message, std::vector<Question> asked)
      : InputError(message), asked_(std::make_shared<std::vector<Question>>(std::move(asked))) {}
  const std::vector<Question>& asked() const { return *asked_; }

 private:
  std::shared_ptr<const std::vector<Question>> asked_;
};

struct Findings {
  /// Each starts with its file's name, if it has one.
  std::vector<std::string> problems;
  std::vector<std::string> warnings;
  /// Choices that were made for the user: the class mapping, an affix.
  std::vector<std::string> notes;
  std::vector<Question> questions;
  /// Settings that suit the files better than the defaults, which are not wrong. `plan` takes them.
  std::vector<Answer> advice;
  /// For a run that an earlier release began. It reads its files as it did then, and its questions become warnings.
  bool is_settled = false;

  void ask(Question question);
  /// Throws one InputError with all problems, or Questions if there are any of those.
  void fail_on_problems() const;
};

/// Lines of the form "FILE: fault", with one line for a fault that many files share.
std::vector<std::string> grouped(const std::vector<std::string>& lines);

/// As "3 files: a.png, b.png, c.png", with only the first few names.
std::string count_and_name(const std::vector<std::filesystem::path>& files, std::string_view noun);

/// A path or a name as a YAML value.
std::string yaml_text(const std::string& text);

}  // namespace tapeline
