#include <tapeline/files.h>
#include <tapeline/predictor.h>
#include <tapeline/text.h>

#include "train/imaging/images/reading.h"
#include "train/imaging/predict/case_loop.h"
#include "train/imaging/predict/evaluation.h"
#include "train/imaging/predict/object_table.h"
#include "train/imaging/predict/result_files.h"

namespace tapeline {
namespace {

namespace fs = std::filesystem;

constexpr const char* kProbabilitiesFolder = "probabilities";
/// Syncing a file to disk can take longer than the model does for a small image, so several wait at once.
constexpr size_t kMostPendingWrites = 8;

}  // namespace

struct Predictor::State {
  State(const fs::path& model, const PredictOptions& options)
      : options(options), models(model_files(model)), ensemble(models, options) {
    for (fs::path& file : models) file = fs::absolute(file);
    if (!options.objects.empty() && !task().has_objects)
      fail<InputError>("a {} model has no table of objects, which needs data.task: instances", task().name);
  }

  const DataSpec& spec() const { return ensemble.spec(); }
  const TaskDefinition& task() const { return task_definition(spec().task); }

  void warn_of_options(const std::function<void(const std::string&)>& warn) const {
    if (options.average_flips && spec().flips.size() == 1)
      warn("the model was trained without flips, so --average-flips has none to average");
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
    ModelInput input = ensemble.prepare(std::move(raw), files, &warnings);
    ModelOutput output = ensemble.run(input, files);
    ensemble.complete(output, input);
    Prediction prediction = finish(std::move(output), std::move(input.example));
    warn_of_options([&](const std::string& warning) { warnings.push_back(warning); });
    prediction.warnings = std::move(warnings);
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
  require_safe_outputs(loop.cases, folders, state_->models[0].parent_path());
  const fs::path& table = state_->options.objects;
  if (!table.empty()) {
    require_replaceable_table(table);
    create_folder(fs::absolute(table).parent_path());
  }
  create_folder(folders.back());
  state_->warn_of_options([&](const std::string& warning) { monitor.warning(warning); });

  std::vector<std::string> object_rows(loop.cases.size());
  std::vector<fs::path> written(loop.cases.size());
  const auto write = [&](size_t index, ModelInput input, ModelOutput output) {
    const std::string& name = loop.cases[index].name;
    input.original = {};
    const Prediction prediction = state_->finish(std::move(output), std::move(input.example));
    fs::path file = write_result(out, name, prediction.result);
    if (state_->options.probabilities) write_result(folders.back(), name, prediction.probabilities);
    if (!table.empty()) {
      // The model's copy is clipped and resampled, so intensities come from the file.
      Image image = state_->spec().read_case(loop.cases[index], Purpose::Prediction).image;
      fit_channels(image, state_->spec().in_channels);
      object_rows[index] = object_table_rows(name, prediction.result, image);
    }
    written[index] = std::move(file);
  };
  const auto read = [&](const CaseFiles& files, std::vector<std::string>* warnings) {
    return state_->ensemble.read(files, warnings);
  };
  loop.run(state_->ensemble, read, write, kMostPendingWrites);
  std::erase(written, fs::path());
  if (!table.empty()) replace_file(table, object_table_header(state_->spec().in_channels) + join(object_rows, ""));
  loop.fail_if_any({.written = written});
  return written;
}

Evaluation Predictor::evaluate(const Folders& folders, Monitor& monitor) {
  state_->warn_of_options([&](const std::string& warning) { monitor.warning(warning); });
  return evaluate_folders(state_->ensemble, state_->models, folders, state_->options.scores, monitor);
}

}  // namespace tapeline
