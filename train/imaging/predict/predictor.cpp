// Predictor: results for images in memory and for folders of files.
#include <tapeline/data.h>
#include <tapeline/files.h>
#include <tapeline/predictor.h>

#include <atomic>

#include "train/imaging/predict/case_loop.h"
#include "train/imaging/predict/evaluation.h"
#include "train/imaging/predict/regions.h"
#include "train/imaging/predict/result_files.h"

namespace tapeline {
namespace {

namespace fs = std::filesystem;

constexpr const char* kProbabilitiesFolder = "probabilities";
/// Syncing a file to disk can take longer than the model does for a small image, so several wait at once.
constexpr size_t kMostPendingWrites = 8;

void append_time_point(Image& series, Image part, const ModelCase& input) {
  if (series.values.empty()) {
    series = std::move(part);
    return;
  }
  series.values.insert(series.values.end(), part.values.begin(), part.values.end());
  series.size = input.size;
  series.source = input.source;
  series.type = std::max(series.type, part.type);
  if (part.nodata) series.nodata = part.nodata;
}

}  // namespace

struct Predictor::State {
  State(const fs::path& model, const PredictOptions& options)
      : options(options), models(model_files(model)), ensemble(models, options) {
    for (fs::path& file : models) file = fs::absolute(file);
  }

  const DataSpec& spec() const { return ensemble.spec(); }
  const TaskDefinition& task() const { return task_definition(spec().task); }

  Prediction finish(ModelPass& pass) const {
    if (pass.stored) return stored_prediction(pass, spec());
    Example& input = pass.example;
    input.image.values = std::vector<float>();
    pass.original = {};
    Image probabilities;
    if (options.probabilities) {
      probabilities = {
          input.applied.size,  spec().out_channels(), std::move(pass.output.values), SampleType::Float32, {},
          input.applied.source};
      if (!input.missing.empty()) probabilities.nodata = NAN;
    }
    return {task().result(std::move(pass.output), spec(), input), std::move(probabilities)};
  }

  Prediction finish(ModelCase& input) const {
    Prediction whole;
    for (ModelPass& pass : input.passes) {
      Prediction part = finish(pass);
      append_time_point(whole.result, std::move(part.result), input);
      append_time_point(whole.probabilities, std::move(part.probabilities), input);
    }
    return whole;
  }

  Prediction predict(ModelCase input, const CaseFiles& files) {
    ensemble.scratch_folder.clear();
    ensemble.run(input, files);
    ensemble.complete(input);
    Prediction prediction = finish(input);
    prediction.warnings.insert(prediction.warnings.begin(), ensemble.warnings().begin(), ensemble.warnings().end());
    prediction.warnings.insert(prediction.warnings.end(), input.warnings.begin(), input.warnings.end());
    return prediction;
  }

  PredictOptions options;
  std::vector<fs::path> models;
  Ensemble ensemble;
};

Predictor::Predictor(const fs::path& model, const PredictOptions& options)
    : state_(std::make_unique<State>(model, options)) {}
Predictor::~Predictor() = default;
Predictor::Predictor(Predictor&&) noexcept = default;
Predictor& Predictor::operator=(Predictor&&) noexcept = default;

Prediction Predictor::predict(Image image) {
  const DataSpec& spec = state_->spec();
  if (image.size.size() < spec.dims || image.size.size() > 3 || std::ranges::min(image.size) < 1 ||
      image.channels < 1 || (!image.regions && std::ssize(image.values) != image.pixels() * image.channels)) {
    fail<InputError>("an image of size {} with {} channels and {} values is no input for a {}-D model",
                     to_string(image.size), image.channels, image.values.size(), spec.dims);
  }
  CaseFiles files{"", {"the image"}};
  if (image.regions) {
    files.source = std::make_shared<DataSource>(DataSource{{""}, [image](size_t) { return CaseImages{image}; }});
    if (auto large = state_->ensemble.open_if_large(files)) return state_->predict(std::move(*large), files);
    naming(files.images[0], [&] { image = read_whole(std::move(image)); });
  }
  // The type of an image in memory may have been left at its default.
  if (image.type < SampleType::Float32 &&
      std::ranges::any_of(image.values, [](float value) { return std::fmod(value, 1.0F) != 0; }))
    image.type = SampleType::Float32;
  naming(files.images[0], [&] { interpret_values(image, spec.reading(Purpose::Prediction)); });
  naming(files.images[0], [&] { spec.pick_channels(image); });
  mark_nodata(image);
  state_->ensemble.enlarge(image);
  return state_->predict(state_->ensemble.prepare({std::move(image)}, files), files);
}

Prediction Predictor::predict(const fs::path& file) {
  const CaseFiles files{"", {file}};
  return state_->predict(state_->ensemble.read(files), files);
}

std::vector<fs::path> Predictor::predict_files(const std::vector<fs::path>& inputs, const fs::path& out,
                                               Monitor& monitor) {
  Findings findings;
  CaseLoop loop(find_inputs(inputs, state_->spec().channel_files, findings), findings, monitor);
  const Companions companions(state_->options, state_->spec(), loop.cases, out);
  // A new result removes its earlier outlines, which the run may have learnt from.
  std::vector<fs::path> folders = {out / "outlines", out};
  if (state_->options.overlays) folders.push_back(out / "overlays");
  if (state_->options.probabilities) folders.push_back(out / kProbabilitiesFolder);
  require_safe_outputs(loop.cases, folders, state_->models[0].parent_path());
  create_folder(folders.back());
  for (const std::string& warning : state_->ensemble.warnings()) monitor.warning(warning);
  if (const std::string rules = state_->ensemble.clean_up(); !rules.empty())
    monitor.note(fmt::format("Clean-up: {}. --clean-up none leaves the results as they are", rules));

  std::vector<Companions::Rows> table(loop.cases.size());
  std::vector<fs::path> written(loop.cases.size());
  std::atomic<int64_t> removed = 0;
  const auto write = [&](size_t index, ModelCase input) {
    const std::string& name = loop.cases[index].name;
    Companions::Made made;
    naming(loop.cases[index].images[0], [&] { made = companions.make(name, input); });
    const Prediction prediction = state_->finish(input);
    fs::path file = result_path(out, name, prediction.result);
    const Image maps{.size = input.size, .type = SampleType::Float32, .source = input.source};
    const fs::path maps_file = result_path(out / kProbabilitiesFolder, name, maps);
    const bool was_there = is_taken(file), replaced = write_result(file, prediction.result) && was_there;
    if (state_->options.probabilities) {
      write_result(maps_file, prediction.probabilities);
    } else if (replaced) {
      removed += remove_result(maps_file) ? 1 : 0;
    }
    companions.write(name, made, replaced);
    table[index] = std::move(made.rows);
    written[index] = std::move(file);
  };
  const auto read = [&](const CaseFiles& files) { return state_->ensemble.read(files, companions.any()); };
  state_->ensemble.scratch_folder = out;
  loop.run(state_->ensemble, read, write, kMostPendingWrites);
  std::erase(written, fs::path());
  if (removed > 0)
    monitor.note(fmt::format("The probabilities of {} replaced results are removed with them", removed.load()));
  if (!written.empty()) loop.attempt([&] { companions.write_table(table, monitor); });
  loop.fail_if_any({.written = written});
  return written;
}

Evaluation Predictor::evaluate(const Folders& folders, Monitor& monitor) {
  for (const std::string& warning : state_->ensemble.warnings()) monitor.warning(warning);
  state_->ensemble.scratch_folder.clear();
  return evaluate_folders(state_->ensemble, state_->models, folders, state_->options, monitor);
}

}  // namespace tapeline
