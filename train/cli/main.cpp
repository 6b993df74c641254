#include <fmt/core.h>
#include <tapeline/execution.h>
#include <tapeline/grad_scaler.h>

#include <CLI/CLI.hpp>
#include <charconv>
#include <csignal>
#include <thread>

#include "train/cli/command.h"
#include "train/distributed/process_group.h"

namespace tapeline::cli {
namespace {

struct Entry {
  const char* name;
  const char* summary;
  std::unique_ptr<Command> (*make)();
};

constexpr std::array kCommands = {
    Entry{"train", "Train a model from a YAML config", make_train},
    Entry{"predict", "Apply a model to images", make_predict},
    Entry{"eval", "Score a model against targets, per class and per image", make_eval},
    Entry{"check", "Read a config and all its data, and report what training would see", make_check},
    Entry{"sample", "Write a small generated data set, with a config that trains on it", make_sample},
    Entry{"explain", "Show the kernels of one training step", make_explain},
    Entry{"verify", "Train a run again, and compare its fingerprints", make_verify},
    Entry{"diff", "Say whether two runs are identical, and if not, why", make_diff},
    Entry{"info", "Show versions, instruction set, devices and ops", make_info},
    Entry{"selftest", "Check a device's ops and short trainings against the CPU", make_selftest},
};

constexpr int64_t kMostThreads = 1024;

/// In decimal, where CLI11 would read 010 as 8.
int64_t parse_count(const std::string& name, const std::string& text, int64_t most) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error == std::errc() && end == text.data() + text.size() && value >= 1 && value <= most) return value;
  throw CLI::ValidationError(name, fmt::format("'{}' is not a whole number from 1 to {}", text, most));
}

/// Processes that the launcher did not bind to cores would otherwise each take all of the host's.
void share_cores(const Launch& launch) {
  const int share = static_cast<int>(std::thread::hardware_concurrency()) / std::max(1, launch.local_size);
  if (launch.local_size > 1) set_thread_count(std::clamp(share, 1, thread_count()));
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

int run(int argc, char** argv) {
  CLI::App app("Fast, reproducible training of UNet-like models.", "tapeline");
  app.set_version_flag("--version", "tapeline " + version());
  app.require_subcommand(0, 1);
  app.footer("Exit status: 0 done, 1 a difference or a system failure, 2 wrong input, 3 diverged, 128+N signal N.");
  std::vector<std::pair<CLI::App*, std::unique_ptr<Command>>> commands;
  for (const Entry& entry : kCommands) {
    commands.emplace_back(app.add_subcommand(entry.name, entry.summary), entry.make());
    Arguments arguments(*commands.back().first);
    commands.back().second->declare(arguments);
  }
  share_cores(Launch::from_environment());
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    const std::string command = app.get_subcommands().empty() ? "" : app.get_subcommands()[0]->get_name() + " ";
    throw InputError(fmt::format("{}\nSee `tapeline {}--help`.", error.what(), command));
  }
  for (const auto& [parser, command] : commands) {
    if (!parser->parsed()) continue;
    const int status = command->run();
    if (std::fflush(stdout) != 0 && status == kDone) throw SystemError("cannot write to standard output");
    return status;
  }
  std::fputs(app.help().c_str(), stderr);
  return kWrongInput;
}

}  // namespace

void Arguments::add(const std::string& name, const char* placeholder, std::string& value, const char* help, Need need) {
  app_->add_option(name, value, help)->type_name(placeholder)->required(need == kRequired);
}

void Arguments::add(const std::string& name, const char* placeholder, std::vector<std::string>& values,
                    const char* help, Need need) {
  app_->add_option(name, values, help)
      ->type_name(placeholder)
      ->required(need == kRequired)
      ->allow_extra_args(name[0] != '-');
}

void Arguments::add(const std::string& name, const char* placeholder, std::optional<int64_t>& value, const char* help) {
  const auto set = [name, &value](const std::string& text) { value = parse_count(name, text, INT32_MAX); };
  app_->add_option_function<std::string>(name, set, help)->type_name(placeholder);
}

void Arguments::flag(const std::string& name, bool& value, const char* help) { app_->add_flag(name, value, help); }

void Arguments::threads() {
  const auto set = [](const std::string& text) {
    set_thread_count(static_cast<int>(parse_count("--threads", text, kMostThreads)));
  };
  app_->add_option_function<std::string>("--threads", set, "Default: the cores that this process may use")
      ->type_name("N");
}

}  // namespace tapeline::cli

extern "C" [[gnu::visibility("default")]] int tapeline_main(int argc, char** argv) {
  using namespace tapeline;
  std::signal(SIGXFSZ, SIG_IGN);  // A file size limit then fails a write, as a full disk does.
  try {
    return cli::run(argc, argv);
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
