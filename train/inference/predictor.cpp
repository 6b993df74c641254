#include <tapeline/predictor.h>

#include <deque>
#include <future>

#include "framework/base/check.h"
#include "framework/base/files.h"
#include "train/config/engine_settings.h"
#include "train/inference/inference.h"
#include "train/inference/model_file.h"
#include "train/run/folder.h"

namespace tapeline {
namespace {

namespace fs = std::filesystem;

constexpr const char* kProbabilitiesFolder = "probabilities";
/// Up to this many values, an image's neighbours are read and written while it runs. Larger ones need the memory.
constexpr int64_t kOverlappedValues = 1 << 22;
/// Syncing a file to disk can take longer than the model does for a small image, so several wait at once.
constexpr int64_t kMostPendingWrites = 8;

LoadedModel load_to_device(const fs::path& model, const Device& device) {
  require_device(device);
  LoadedModel loaded = load_model(fs::is_directory(model) ? RunFolder(model).preferred_model() : model);
  loaded.model->to(device);
  return loaded;
}

/// A result's extension is known only once it is made, so no input may lie in a folder that results go to.
void require_separate_outputs(const std::vector<fs::path>& files, const std::vector<fs::path>& folders) {
  std::map<std::string, fs::path> by_stem;
  for (const fs::path& file : files) {
    const auto [other, is_new] = by_stem.emplace(image_stem(file), file);
    if (!is_new) {
      fail<InputError>("{} and {} would have the same result file", other->second.string(), file.string());
    }
    for (const fs::path& folder : folders) {
      for (const fs::path& location : {fs::absolute(file), fs::canonical(file)}) {
        std::error_code missing;
        if (!fs::equivalent(location.parent_path(), fs::weakly_canonical(folder), missing)) continue;
        fail<InputError>("{} holds the input {}, which a result could overwrite: choose another folder for --out",
                         folder.string(), file.string());
      }
    }
  }
}

fs::path write_result(const fs::path& folder, const fs::path& input, const Image& result) {
  fs::path file = folder / (image_stem(input) + result_extension(result));
  write_image(file, result);
  return file;
}

/// Calls `use` for each example in turn, while the next one is read.
void for_each_example(size_t count, const std::function<Example(size_t, std::vector<std::string>*)>& read,
                      const std::function<void(size_t, Example&, bool is_small)>& use, Monitor& monitor) {
  std::vector<std::string> warnings;
  std::future<Example> next;
  for (size_t index = 0; index < count; ++index) {
    Example example = next.valid() ? next.get() : read(index, &warnings);
    for (const std::string& warning : warnings) monitor.warning(warning);
    warnings.clear();
    const bool is_small = std::ssize(example.image.values) <= kOverlappedValues;
    if (is_small && index + 1 < count) next = std::async(std::launch::async, read, index + 1, &warnings);
    use(index, example, is_small);
  }
}

}  // namespace

struct Predictor::State {
  State(const fs::path& model, const PredictOptions& options)
      : options(options),
        loaded(load_to_device(model, options.device)),
        inference(*loaded.model, loaded.description.data, options) {}

  const DataSpec& spec() const { return loaded.description.data; }
  const TaskDefinition& task() const { return task_definition(spec().task); }

  Example read(const CaseFiles& files, std::vector<std::string>* warnings = nullptr) const {
    return spec().make_example(spec().read_case(files, warnings), files, task());
  }

  ModelOutput run(const Example& input, const std::string& name, Monitor& monitor = Monitor::silent(), size_t index = 0,
                  size_t count = 1) {
    const EngineSettings settings(fusion(), deterministic() && loaded.description.deterministic);
    ModelOutput output = inference.run(input.image, [&](double share) {
      monitor.progressed(static_cast<double>(index) + share, static_cast<int64_t>(count));
    });
    if (!output.finite) {
      fail<InputError>("{}: the model's output is not finite{}", name,
                       options.precision == "float32" ? "" : "; try the precision float32");
    }
    return output;
  }

  Prediction finish(ModelOutput output, Example input) const {
    input.image.values = std::vector<float>();
    Image probabilities;
    if (options.probabilities) {
      probabilities = {input.image.size,  spec().out_channels(), std::move(output.values), SampleType::Float32, {},
                       input.image.source};
    }
    return {task().result(std::move(output), spec(), input), std::move(probabilities)};
  }

  Prediction predict(Example input, const std::string& name) {
    ModelOutput output = run(input, name);
    return finish(std::move(output), std::move(input));
  }

  PredictOptions options;
  LoadedModel loaded;
  Inference inference;
};

Predictor::Predictor(const fs::path& model, const PredictOptions& options)
    : state_(std::make_unique<State>(model, options)) {}
Predictor::~Predictor() = default;
Predictor::Predictor(Predictor&&) noexcept = default;
Predictor& Predictor::operator=(Predictor&&) noexcept = default;

Prediction Predictor::predict(Image image) {
  const std::string name = "the image";
  if (image.size.size() != state_->spec().dims || image.pixels() < 1 ||
      std::ssize(image.values) != image.pixels() * image.channels) {
    fail<InputError>("an image of size {} with {} channels and {} values is no input for a {}-D model",
                     to_string(image.size), image.channels, image.values.size(), state_->spec().dims);
  }
  return state_->predict(state_->spec().make_input(std::move(image), name), name);
}

Prediction Predictor::predict(const fs::path& file) {
  return state_->predict(state_->read({"", {file}}), file.string());
}

std::vector<fs::path> Predictor::predict_files(const std::vector<fs::path>& inputs, const fs::path& out,
                                               Monitor& monitor) {
  Findings findings;
  const std::vector<CaseFiles> cases = find_inputs(inputs, state_->spec().channel_files, findings);
  findings.fail_on_problems();
  std::vector<fs::path> files(cases.size());
  std::ranges::transform(cases, files.begin(), [](const CaseFiles& each) { return each.images[0]; });
  std::vector<fs::path> folders = {out};
  if (state_->options.probabilities) folders.push_back(out / kProbabilitiesFolder);
  require_separate_outputs(files, folders);
  create_folder(folders.back());

  const auto write = [&](size_t index, ModelOutput output, Example input) {
    const Prediction prediction = state_->finish(std::move(output), std::move(input));
    if (state_->options.probabilities) write_result(folders.back(), files[index], prediction.probabilities);
    return write_result(out, files[index], prediction.result);
  };
  std::vector<fs::path> written;
  std::deque<std::future<fs::path>> pending;
  const auto wait_until_pending = [&](int64_t most) {
    for (; std::ssize(pending) > most; pending.pop_front()) written.push_back(pending.front().get());
  };
  for_each_example(
      files.size(), [&](size_t index, auto* warnings) { return state_->read(cases[index], warnings); },
      [&](size_t index, Example& input, bool is_small) {
        ModelOutput output = state_->run(input, files[index].string(), monitor, index, files.size());
        const int64_t values = input.image.pixels() * std::max(input.image.channels, state_->spec().out_channels());
        wait_until_pending(std::min(kOverlappedValues / values, kMostPendingWrites - 1));
        pending.push_back(std::async(std::launch::async, write, index, std::move(output), std::move(input)));
        if (!is_small) wait_until_pending(0);
      },
      monitor);
  wait_until_pending(0);
  return written;
}

Evaluation Predictor::evaluate(const Folders& folders, Monitor& monitor) {
  Findings findings;
  const std::vector<CaseFiles> pairs = find_cases(folders, findings);
  findings.fail_on_problems();
  for (const std::string& note : findings.notes) monitor.note(note);
  for (const std::string& warning : findings.warnings) monitor.warning(warning);

  std::vector<ImageScore> scores;
  for_each_example(
      pairs.size(), [&](size_t index, auto* warnings) { return state_->read(pairs[index], warnings); },
      [&](size_t index, Example& example, bool) {
        const ModelOutput output = state_->run(example, pairs[index].images[0].string(), monitor, index, pairs.size());
        scores.emplace_back(state_->task().score(output, state_->spec(), example)).name = pairs[index].name;
      },
      monitor);
  return {state_->task().summarize(scores, state_->spec()), std::move(scores)};
}

}  // namespace tapeline
