#include "train/cli/console.h"

#include <fmt/core.h>
#include <sys/ioctl.h>
#include <tapeline/execution.h>
#include <unistd.h>

#include <cmath>
#include <cstdlib>

namespace tapeline::cli {
namespace {

constexpr int kLongestBar = 24;

/// A closed or full log is no reason to stop training.
void emit(const std::string& text) { std::fputs(text.c_str(), stderr); }

int terminal_width() {
  winsize size{};
  return ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

std::string format_duration(double seconds) {
  const auto whole = std::llround(std::min(seconds, 1e12));
  return whole < 3600 ? fmt::format("{}:{:02}", whole / 60, whole % 60)
                      : fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

/// In characters of UTF-8.
size_t width_of(const std::string& text) {
  return std::count_if(text.begin(), text.end(), [](char c) { return (c & 0xC0) != 0x80; });
}

}  // namespace

void Console::Pace::note(double done) {
  const bool goes_on = start_ && done >= latest_;  // A study's next fold counts from the start.
  latest_ = done;
  if (goes_on) return;
  start_ = Clock::now();
  done_at_start_ = done;
}

std::string Console::Pace::describe(double done, double total, const char* unit) const {
  if (!start_ || done <= done_at_start_) return "";
  const double rate = (done - done_at_start_) / std::chrono::duration<double>(Clock::now() - *start_).count();
  const std::string speed =
      rate >= 1 ? fmt::format("{:.1f} {}s/s", rate, unit) : fmt::format("{:.1f} s/{}", 1 / rate, unit);
  return done < total ? fmt::format("  {}  {} left", speed, format_duration((total - done) / rate)) : "  " + speed;
}

Console::Console() : outer_compile_progress_(compile_progress()) {
  const char* terminal = std::getenv("TERM");
  on_terminal_ = ::isatty(STDERR_FILENO) != 0 && (terminal == nullptr || std::string_view(terminal) != "dumb");
  if (on_terminal_) compile_progress() = [this](int64_t done, int64_t total) { compiled(done, total); };
}

Console::~Console() {
  compile_progress() = std::move(outer_compile_progress_);
  clear_bar();
}

void Console::clear_bar() {
  if (bar_visible_) emit("\r\x1b[K");
  bar_visible_ = false;
}

void Console::note(const std::string& text) {
  clear_bar();
  emit(text + "\n");
}

bool Console::is_due() const {
  return !last_shown_ || Clock::now() - *last_shown_ >= std::chrono::milliseconds(on_terminal_ ? 100 : 5000);
}

void Console::show(double share, const std::string& text, bool is_last) {
  last_shown_ = Clock::now();
  if (!on_terminal_ || is_last) return note(text);
  // A line that wrapped could not be drawn over.
  const int room = terminal_width() - 1;
  const int length = std::clamp(room - static_cast<int>(text.size()) - 3, 0, kLongestBar);
  const int filled = static_cast<int>(share * length);
  const std::string bar = length > 0 ? fmt::format("[{:=<{}}{:{}}] ", "", filled, "", length - filled) : "";
  emit("\r" + (bar + text).substr(0, room) + "\x1b[K");
  bar_visible_ = true;
}

void Console::stepped(const StepRecord& record, int64_t total_steps) {
  is_training_ = true;
  const auto done = static_cast<double>(record.step), total = static_cast<double>(total_steps);
  pace_.note(done);
  loss_total_ += record.loss;
  ++loss_count_;
  if (!is_due() && record.step != total_steps) return;
  show(done / total,
       fmt::format("step {}/{}  loss {:.4f}{}{}", record.step, total_steps,
                   loss_total_ / static_cast<double>(loss_count_), pace_.describe(done, total, "step"),
                   record.skipped ? "  (skipped: overflow)" : ""),
       record.step == total_steps);
  loss_total_ = 0;
  loss_count_ = 0;
}

void Console::validated(int64_t step, const Scores& scores, bool is_best) {
  note(fmt::format("step {}  validation {}{}", step, describe_score(scores.metric, scores.score),
                   is_best ? "  (best)" : ""));
}

void Console::downloaded(int64_t bytes_done, int64_t total_bytes) {
  if (!is_due() && bytes_done != total_bytes) return;
  const auto done = static_cast<double>(bytes_done), total = static_cast<double>(total_bytes);
  show(done / total, fmt::format("downloaded {:.1f} of {:.1f} MB", done / 1e6, total / 1e6), bytes_done == total_bytes);
}

void Console::compiled(int64_t kernels_done, int64_t total_kernels) {
  if (kernels_done == total_kernels) return clear_bar();
  show(static_cast<double>(kernels_done) / static_cast<double>(total_kernels),
       fmt::format("compiling kernels {}/{}", kernels_done, total_kernels), false);
  last_shown_.reset();  // What comes next is drawn at once.
}

void Console::progressed(double images_done, int64_t total_images) {
  const auto total = static_cast<double>(total_images);
  const std::string count = fmt::format("{}/{} images ({}%)", static_cast<int64_t>(images_done), total_images,
                                        static_cast<int>(100 * images_done / total));
  if (is_training_) {
    if (on_terminal_ && is_due()) show(images_done / total, "validating " + count, false);
    return;
  }
  pace_.note(images_done);
  const bool is_last = images_done >= total;
  if (is_due() || is_last) show(images_done / total, count + pace_.describe(images_done, total, "image"), is_last);
}

void print_table(const std::vector<Row>& rows, std::string_view alignment) {
  std::vector<size_t> widths(alignment.size());
  for (const Row& row : rows) {
    for (size_t column = 0; column < row.size(); ++column)
      widths[column] = std::max(widths[column], width_of(row[column]));
  }
  for (const Row& row : rows) {
    std::string line;
    for (size_t column = 0; column < row.size(); ++column) {
      const std::string padding(widths[column] - width_of(row[column]), ' ');
      line += (alignment[column] == 'r' ? padding + row[column] : row[column] + padding) + "  ";
    }
    fmt::print("{}\n", line.erase(line.find_last_not_of(' ') + 1));
  }
}

}  // namespace tapeline::cli
