#include "train/cli/console.h"
#include "train/cli/json_output.h"
#include "train/cli/model_arguments.h"

namespace tapeline::cli {

int predict_command(Arguments& arguments) {
  Words inputs;
  std::string out;
  Predictor predictor = parse_predictor(arguments, [&](PredictOptions& options) {
    arguments.add("inputs", "PATH", inputs, "Image files, or folders of them", Arguments::kRequired);
    arguments.add("--out", "DIR", out, "Where the results go, each under its input's stem", Arguments::kRequired);
    arguments.flag("--probabilities", options.probabilities,
                   "Also write each class's probability to DIR/probabilities");
    arguments.add("--objects", "FILE", options.objects, "Instances: also write a CSV table with a row for each object");
  });
  if (out.empty()) fail<InputError>("--out must name a folder");
  Console console;
  const auto report = [&](const BatchError::Outcome& outcome) {
    const size_t count = outcome.written.size();
    if (arguments.json) return print_json({{"results", outcome.written}, {"failures", outcome.failures}});
    fmt::print("Wrote {} result{} to {}\n", count, count == 1 ? "" : "s", out);
    return int{kDone};
  };
  try {
    return report({.written = predictor.predict_files({inputs.begin(), inputs.end()}, out, console.monitor())});
  } catch (const BatchError& error) {
    report(error.outcome());
    throw;
  }
}

}  // namespace tapeline::cli
