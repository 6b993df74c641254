#include "train/imaging/data/findings.h"

#include <fmt/core.h>
#include <tapeline/text.h>
#include <tapeline/yaml.h>

#include <algorithm>
#include <map>
#include <sstream>

namespace tapeline {
namespace {

constexpr size_t kMostProblems = 200;
constexpr size_t kMostFilesNamed = 3;

/// Whether it has only letters, digits and these other characters.
bool is_made_of(const std::string& text, std::string_view others) {
  return std::ranges::all_of(text, [&](char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') ||
           others.find(c) != std::string_view::npos;
  });
}

/// What a line says of its file, without the numbers and paths in which files with one fault differ.
std::string fault_in(const std::string& line) {
  const size_t colon = line.find(": ");
  if (colon == std::string::npos) return line;
  std::string fault;
  std::istringstream words(line.substr(colon));
  for (std::string word; words >> word;) {
    if (word.find_first_of("/0123456789") == std::string::npos) fault += word + " ";
  }
  return fault;
}

}  // namespace

std::string Answer::arguments() const {
  std::vector<std::string> words;
  for (const auto& [key, value] : settings) {
    std::string word = fmt::format("{}={}", key, value), quoted;
    for (const char c : word) quoted += c == '\'' ? "'\\''" : std::string(1, c);
    words.push_back(is_made_of(word, "=_-./") ? word : "'" + quoted + "'");
  }
  return join(words, " ");
}

std::string Question::text() const {
  std::string text = evidence + ". Say what is meant, on the command line or in the config:";
  for (const Answer& answer : answers) text += fmt::format("\n    {}  if {}", answer.arguments(), answer.meaning);
  return text;
}

void Findings::ask(Question question) {
  if (!is_settled) return questions.push_back(std::move(question));
  warnings.push_back(question.evidence + "; this run goes on reading its files as it began");
}

void Findings::fail_on_problems() const {
  std::vector<std::string> lines = grouped(problems);
  for (const Question& question : questions) lines.push_back(question.text());
  if (lines.empty()) return;
  const std::string message = lines.size() == 1 ? lines[0]
                                                : fmt::format("the data has {} problems:\n  {}", lines.size(),
                                                              join(lines, "\n  ", kMostProblems));
  if (questions.empty()) throw InputError(message);
  throw Questions(message, questions);
}

std::vector<std::string> grouped(const std::vector<std::string>& lines) {
  std::map<std::string, std::vector<const std::string*>> with_fault;
  for (const std::string& line : lines) with_fault[fault_in(line)].push_back(&line);
  std::vector<std::string> result;
  for (const std::string& line : lines) {
    const std::vector<const std::string*>& alike = with_fault[fault_in(line)];
    if (alike.size() <= kMostFilesNamed) {
      result.push_back(line);
    } else if (alike[0] == &line) {
      std::vector<std::filesystem::path> others;
      for (size_t i = 1; i < alike.size(); ++i)
        others.push_back(std::filesystem::path(alike[i]->substr(0, alike[i]->find(": "))).filename());
      result.push_back(fmt::format("{} (likewise {})", line, count_and_name(others, "other file")));
    }
  }
  return result;
}

std::string count_and_name(const std::vector<std::filesystem::path>& files, std::string_view noun) {
  return fmt::format("{} {}{}: {}", files.size(), noun, files.size() == 1 ? "" : "s",
                     join({files.begin(), files.end()}, ", ", kMostFilesNamed));
}

std::string yaml_text(const std::string& text) {
  return text.starts_with('/') && is_made_of(text, "_-./") ? text : to_text(config::in_quotes(text));
}

}  // namespace tapeline
