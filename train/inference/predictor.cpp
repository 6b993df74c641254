#include <tapeline/predictor.h>

#include <deque>
#include <future>
#include <sstream>
#include <utility>

#include "framework/base/check.h"
#include "framework/base/files.h"
#include "framework/base/text.h"
#include "train/config/engine_settings.h"
#include "train/images/reading.h"
#include "train/inference/inference.h"
#include "train/inference/model_file.h"
#include "train/inference/result_files.h"
#include "train/run/folder.h"

namespace tapeline {
namespace {

namespace fs = std::filesystem;

constexpr const char* kProbabilitiesFolder = "probabilities";
/// Up to this many values, an image's neighbours are read and written while it runs. Larger ones need the memory.
constexpr int64_t kOverlappedValues = 1 << 22;
/// Syncing a file to disk can take longer than the model does for a small image, so several wait at once.
constexpr int64_t kMostPendingWrites = 8;
/// What is true of one file is often true of a thousand.
constexpr size_t kMostWarnings = 20;

LoadedModel load_to_device(const fs::path& model, const Device& device) {
  require_device(device);
  LoadedModel loaded = load_model(fs::is_directory(model) ? RunFolder(model).preferred_model() : model);
  loaded.model->to(device);
  return loaded;
}

/// Takes many cases through a model, past those that are bad.
class CaseLoop {
 public:
  using Read = std::function<Example(const CaseFiles&, std::vector<std::string>*)>;

  /// Throws if nothing was found.
  CaseLoop(std::vector<CaseFiles> found, const Findings& findings, Monitor& monitor)
      : cases(std::move(found)), monitor_(&monitor), failures_(findings.problems) {
    if (cases.empty()) findings.fail_on_problems();
    for (const std::string& note : findings.notes) monitor.note(note);
    for (const std::string& warning : findings.warnings) monitor.warning(warning);
  }

  /// Notes an InputError instead of passing it on.
  void attempt(const std::function<void()>& work) {
    try {
      work();
    } catch (const InputError& error) {
      std::istringstream lines(error.what());
      for (std::string line; std::getline(lines, line);) failures_.push_back(line);
    }
  }

  /// Calls `use` for each example in turn, while the next one is read.
  void for_each(const Read& read, const std::function<void(size_t, Example&, bool is_small)>& use) {
    std::vector<std::string> warnings;
    size_t warned = 0;
    std::future<Example> next;
    for (size_t index = 0; index < cases.size(); ++index) {
      attempt([&] {
        Example example = next.valid() ? next.get() : read(cases[index], &warnings);
        for (const std::string& warning : std::exchange(warnings, {})) {
          if (warned++ < kMostWarnings) monitor_->warning(warning);
        }
        const bool is_small = std::ssize(example.image.values) <= kOverlappedValues;
        if (is_small && index + 1 < cases.size())
          next = std::async(std::launch::async, read, cases[index + 1], &warnings);
        use(index, example, is_small);
      });
    }
    if (warned > kMostWarnings)
      monitor_->warning(fmt::format("{} more warnings of these kinds", warned - kMostWarnings));
  }

  std::function<void(double)> progress(size_t index) const {
    return [this, index](double share) { monitor_->progressed(static_cast<double>(index) + share, std::ssize(cases)); };
  }

  void fail_if_any(BatchError::Outcome outcome) {
    if (failures_.empty()) return;
    std::ranges::sort(failures_);
    outcome.failures = failures_;
    throw BatchError(failures_.size() == 1
                         ? failures_[0]
                         : fmt::format("the files have {} problems:\n  {}", failures_.size(), join(failures_, "\n  ")),
                     std::move(outcome));
  }

  const std::vector<CaseFiles> cases;

 private:
  Monitor* monitor_;
  std::vector<std::string> failures_;
};

}  // namespace

struct Predictor::State {
  State(const fs::path& model, const PredictOptions& options)
      : options(options),
        run_folder(fs::is_directory(model) ? fs::absolute(model) : fs::absolute(model).parent_path()),
        loaded(load_to_device(model, options.device)),
        inference(*loaded.model, loaded.description.data, options) {}

  const DataSpec& spec() const { return loaded.description.data; }
  const TaskDefinition& task() const { return task_definition(spec().task); }

  CaseLoop::Read reader() const {
    return [this](const CaseFiles& files, std::vector<std::string>* warnings) {
      return spec().make_example(spec().read_case(files, Purpose::Prediction, warnings), files, task(), warnings);
    };
  }

  void warn_of_options(const std::function<void(const std::string&)>& warn) const {
    if (options.average_flips && spec().flips.size() == 1)
      warn("the model was trained without flips, so --average-flips has none to average");
  }

  ModelOutput run(const Example& input, const fs::path& file, const std::function<void(double)>& progress = {}) {
    const EngineSettings settings(fusion(), deterministic() && loaded.description.deterministic);
    ModelOutput output = inference.run(input, progress);
    if (!output.finite) {
      fail<InputError>("{}: the model's output is not finite{}", file.string(),
                       options.precision == "float32" ? "" : "; try the precision float32");
    }
    return output;
  }

  Prediction finish(ModelOutput output, Example input) const {
    input.image.values = std::vector<float>();
    Image probabilities;
    if (options.probabilities) {
      probabilities = {input.route.size,  spec().out_channels(), std::move(output.values), SampleType::Float32, {},
                       input.route.source};
      if (!input.missing.empty()) probabilities.nodata = NAN;
    }
    return {task().result(std::move(output), spec(), input), std::move(probabilities)};
  }

  Prediction predict(RawCase raw, const CaseFiles& files, std::vector<std::string> warnings) {
    Example input = spec().make_example(std::move(raw), files, task(), &warnings);
    ModelOutput output = run(input, files.images[0]);
    Prediction prediction = finish(std::move(output), std::move(input));
    warn_of_options([&](const std::string& warning) { warnings.push_back(warning); });
    prediction.warnings = std::move(warnings);
    return prediction;
  }

  PredictOptions options;
  /// Where the model file lies, which may be a run's folder.
  fs::path run_folder;
  LoadedModel loaded;
  Inference inference;
};

Predictor::Predictor(const fs::path& model, const PredictOptions& options)
    : state_(std::make_unique<State>(model, options)) {}
Predictor::~Predictor() = default;
Predictor::Predictor(Predictor&&) noexcept = default;
Predictor& Predictor::operator=(Predictor&&) noexcept = default;

Prediction Predictor::predict(Image image) {
  const DataSpec& spec = state_->spec();
  if (image.size.size() < spec.dims || image.size.size() > 3 || std::ranges::min(image.size) < 1 ||
      image.channels < 1 || std::ssize(image.values) != image.pixels() * image.channels) {
    fail<InputError>("an image of size {} with {} channels and {} values is no input for a {}-D model",
                     to_string(image.size), image.channels, image.values.size(), spec.dims);
  }
  if (spec.nodata) image.nodata = static_cast<float>(*spec.nodata);
  if (spec.format == 1 || (!spec.nodata && !spec.file_nodata)) image.nodata.reset();
  if (std::ranges::any_of(image.values, [&](float value) { return !std::isfinite(value) && !is_nodata(image, value); }))
    fail<InputError>("the image has a value that is not finite; if it means no data, set Image::nodata");
  mark_nodata(image);
  return state_->predict({std::move(image)}, {"", {"the image"}}, {});
}

Prediction Predictor::predict(const fs::path& file) {
  const CaseFiles files{"", {file}};
  std::vector<std::string> warnings;
  RawCase raw = state_->spec().read_case(files, Purpose::Prediction, &warnings);
  return state_->predict(std::move(raw), files, std::move(warnings));
}

std::vector<fs::path> Predictor::predict_files(const std::vector<fs::path>& inputs, const fs::path& out,
                                               Monitor& monitor) {
  Findings findings;
  CaseLoop loop(find_inputs(inputs, state_->spec().channel_files, findings), findings, monitor);
  std::vector<fs::path> folders = {out};
  if (state_->options.probabilities) folders.push_back(out / kProbabilitiesFolder);
  require_safe_outputs(loop.cases, folders, state_->run_folder);
  create_folder(folders.back());
  state_->warn_of_options([&](const std::string& warning) { monitor.warning(warning); });

  const auto write = [&](const std::string& name, ModelOutput output, Example input) {
    const Prediction prediction = state_->finish(std::move(output), std::move(input));
    fs::path file = write_result(out, name, prediction.result);
    if (state_->options.probabilities) write_result(folders.back(), name, prediction.probabilities);
    return file;
  };
  std::vector<fs::path> written;
  std::deque<std::future<fs::path>> pending;
  const auto wait_until_pending = [&](int64_t most) {
    for (; std::ssize(pending) > most; pending.pop_front())
      loop.attempt([&] { written.push_back(pending.front().get()); });
  };
  loop.for_each(state_->reader(), [&](size_t index, Example& input, bool is_small) {
    ModelOutput output = state_->run(input, loop.cases[index].images[0], loop.progress(index));
    const int64_t values = input.route.size.product() * std::max(input.image.channels, state_->spec().out_channels());
    wait_until_pending(std::min(kOverlappedValues / values, kMostPendingWrites - 1));
    pending.push_back(
        std::async(std::launch::async, write, loop.cases[index].name, std::move(output), std::move(input)));
    if (!is_small) wait_until_pending(0);
  });
  wait_until_pending(0);
  loop.fail_if_any({.written = written});
  return written;
}

Evaluation Predictor::evaluate(const Folders& folders, Monitor& monitor) {
  Findings findings;
  CaseLoop loop(find_cases(folders, findings, state_->spec().learns_labels()), findings, monitor);
  state_->warn_of_options([&](const std::string& warning) { monitor.warning(warning); });
  std::vector<ImageScore> scores;
  loop.for_each(state_->reader(), [&](size_t index, Example& example, bool) {
    const ModelOutput output = state_->run(example, loop.cases[index].images[0], loop.progress(index));
    scores.emplace_back(state_->task().score(output, state_->spec(), example)).name = loop.cases[index].name;
  });
  Evaluation evaluation;
  if (!scores.empty()) evaluation = {state_->task().summarize(scores, state_->spec()), std::move(scores)};
  loop.fail_if_any({.evaluation = evaluation});
  return evaluation;
}

}  // namespace tapeline
