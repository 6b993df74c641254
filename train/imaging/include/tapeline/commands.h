// The commands, for a program that runs them in its own process.
#pragma once

#include <tapeline/monitor.h>

#pragma GCC visibility push(default)

namespace tapeline {

/// Runs a command, as {"score", "--predictions=a", "--targets=b"}, and gives what its `--json` prints. It prints
/// nothing itself: progress and warnings go to the monitor, and errors are thrown.
std::string run_command(std::vector<std::string> words, Monitor& monitor = Monitor::silent());

}  // namespace tapeline

/// All that the `tapeline` executable does. It gives the exit status.
extern "C" int tapeline_main(int argc, char** argv);

#pragma GCC visibility pop
