#include <fcntl.h>
#include <fmt/core.h>
#include <tapeline/check.h>
#include <tapeline/commands.h>
#include <tapeline/execution.h>
#include <tapeline/grad_scaler.h>
#include <tapeline/image_task.h>
#include <tapeline/parallel.h>
#include <tapeline/process.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <charconv>
#include <csignal>
#include <thread>

#include "train/cli/command.h"
#include "train/cli/console.h"

namespace tapeline::cli {
namespace {

struct Entry {
  const char* name;
  const char* summary;
  int (*run)(Arguments&);
};

constexpr std::array kCommands = {
    Entry{"plan", "Write a config that suits a data set and a number of minutes", plan_command},
    Entry{"train", "Train a model from a YAML config", train_command},
    Entry{"predict", "Apply a model to images", predict_command},
    Entry{"eval", "Score a model against targets, per class and per image", eval_command},
    Entry{"score", "Score any tool's results against targets, with no model", score_command},
    Entry{"compare", "Show the scores of runs side by side, and the settings that differ", compare_command},
    Entry{"export", "Write a model as one ONNX file that takes raw pixels", export_command},
    Entry{"check", "Read a config and all its data, and report what training would see", check_command},
    Entry{"sample", "Write a small generated data set, with a config that trains on it", sample_command},
    Entry{"explain", "Show the kernels of one training step", explain_command},
    Entry{"verify", "Train a run again, and compare its fingerprints", verify_command},
    Entry{"diff", "Say whether two runs are identical, and if not, why", diff_command},
    Entry{"info", "Show versions, instruction set, devices and ops", info_command},
    Entry{"selftest", "Check a device's ops and short trainings against the CPU", selftest_command},
};

/// In decimal, where CLI11 would read 010 as 8.
int64_t parse_count(const std::string& name, const std::string& text) {
  int32_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error == std::errc() && end == text.data() + text.size() && value >= 1) return value;
  throw CLI::ValidationError(name, fmt::format("'{}' is not a whole number from 1 to {}", text, INT32_MAX));
}

void prepare_process() {
  // A closed standard stream's number would go to the next file that is opened, and its text with it.
  for (int stream = 0; stream <= STDERR_FILENO; ++stream) {
    if (::fcntl(stream, F_GETFD) < 0) ::open("/dev/null", O_RDWR);
  }
  std::signal(SIGXFSZ, SIG_IGN);  // A file size limit then fails a write, as a full disk does.
  if (::getpid() != 1) return;
  for (const int signal : kStopSignals) std::signal(signal, end_by_signal);
}

int report_failure(const char* message, int status) {
  const Launch launch = Launch::from_environment();
  // Most failures hit all ranks alike. Rank 0 then tells, and the launcher ends the others while they wait here.
  if (launch.rank > 0) std::this_thread::sleep_for(std::chrono::seconds(3));
  std::fputs(
      fmt::format("error{}: {}\n", launch.rank > 0 ? fmt::format(" in rank {}", launch.rank) : "", message).c_str(),
      stderr);
  return status;
}

int run(Words words) {
  CLI::App app("Fast, reproducible training of UNet-like models.", "tapeline");
  app.set_version_flag("--version", "tapeline " + version());
  app.require_subcommand(0, 1);
  app.footer("Exit status: 0 done, 1 a difference or a system failure, 2 wrong input, 3 diverged, 128+N signal N.");
  for (const Entry& entry : kCommands) app.add_subcommand(entry.name, entry.summary);
  std::ranges::reverse(words);
  const auto* command = std::ranges::find(kCommands, words.empty() ? "" : words.back(), &Entry::name);
  try {
    if (command != kCommands.end()) {
      Arguments arguments{app.get_subcommand(command->name), words};
      const int status = command->run(arguments);
      if (std::fflush(stdout) != 0 && status == kDone) throw SystemError("cannot write to standard output");
      return status;
    }
    app.parse(words);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    const std::string name = command == kCommands.end() ? "" : command->name + std::string(" ");
    throw InputError(fmt::format("{}\nSee `tapeline {}--help`.", error.what(), name));
  }
  std::fputs(app.help().c_str(), stderr);
  return kWrongInput;
}

}  // namespace

template <class T>
void Arguments::add(const std::string& name, const char* placeholder, T& value, const char* help, Need need) {
  CLI::Option* option = nullptr;
  if constexpr (std::is_same_v<T, std::optional<int64_t>>) {
    const auto set = [name, &value](const std::string& text) { value = parse_count(name, text); };
    option = app->add_option_function<std::string>(name, set, help);
  } else if constexpr (std::is_same_v<T, std::filesystem::path>) {
    option = app->add_option_function<std::string>(
        name, [&value](const std::string& text) { value = text; }, help);
  } else {
    option = app->add_option(name, value, help)->allow_extra_args(std::is_same_v<T, Words> && name[0] != '-');
  }
  option->type_name(placeholder)->required(need == kRequired);
}

template void Arguments::add(const std::string&, const char*, std::string&, const char*, Need);
template void Arguments::add(const std::string&, const char*, std::filesystem::path&, const char*, Need);
template void Arguments::add(const std::string&, const char*, Words&, const char*, Need);
template void Arguments::add(const std::string&, const char*, std::optional<int64_t>&, const char*, Need);

void Arguments::flag(const std::string& name, bool& value, const char* help) { app->add_flag(name, value, help); }

void Arguments::parse() {
  std::optional<int64_t> threads;
  add("--threads", "N", threads, "Default: OMP_NUM_THREADS, or the cores that this process may use");
  flag("--json", json, "Print the result as JSON");
  app->get_parent()->parse(reversed_words);
  if (threads > cpu::kMaxThreads) fail<InputError>("--threads must be at most {}", cpu::kMaxThreads);
  if (threads) set_thread_count(static_cast<int>(*threads));
}

}  // namespace tapeline::cli

std::string tapeline::run_command(std::vector<std::string> words, Monitor& monitor) {
  cli::Caller caller{monitor};
  const ScopedValue takes_output(cli::caller, &caller);
  words.emplace_back("--json");
  cli::run(std::move(words));
  return caller.json;
}

int tapeline_main(int argc, char** argv) {
  using namespace tapeline;
  cli::prepare_process();
  cli::Console::warnings.clear();
  try {
    return cli::run({argv + 1, argv + argc});
  } catch (const InputError& error) {
    return cli::report_failure(error.what(), cli::kWrongInput);
  } catch (const DivergenceError& error) {
    return cli::report_failure(error.what(), cli::kDiverged);
  } catch (const std::bad_alloc&) {
    return cli::report_failure("out of memory: try a smaller train.micro_batch_size, data.patch or --memory",
                               cli::kFailed);
  } catch (const std::exception& error) {
    return cli::report_failure(error.what(), cli::kFailed);
  }
}
