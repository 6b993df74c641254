#include "train/imaging/predict/ensemble.h"

#include <tapeline/execution.h>
#include <tapeline/math.h>
#include <tapeline/run_folder.h>

#include "train/imaging/data/rows.h"
#include "train/imaging/predict/inference.h"
#include "train/imaging/predict/model_file.h"

namespace tapeline {
namespace {

namespace fs = std::filesystem;

LoadedModel load_to_device(const fs::path& file, const Device& device) {
  require_device(device);
  LoadedModel loaded = load_model(file);
  loaded.model->to(device);
  return loaded;
}

/// What keeps two models from sharing one reading of a file and one result, or null.
const char* disagreement(const DataSpec& a, const DataSpec& b) {
  const auto same_number = [](double x, double y) { return x == y || (std::isnan(x) && std::isnan(y)); };
  if (a.task != b.task) return "tasks";
  if (a.dims != b.dims) return "dimensions";
  if (a.in_channels != b.in_channels || a.channel_files != b.channel_files) return "input channels";
  if (a.classes != b.classes) return "classes";
  if (a.target.channels != b.target.channels || a.target.type != b.target.type) return "targets";
  if (a.format != b.format || a.file_nodata != b.file_nodata || a.nodata.has_value() != b.nodata.has_value() ||
      !same_number(a.nodata.value_or(0), b.nodata.value_or(0)))
    return "no-data values or data formats";
  return nullptr;
}

}  // namespace

std::vector<fs::path> model_files(const fs::path& model) {
  if (!fs::is_directory(model)) return {model};
  std::vector<fs::path> files;
  for (const RunFolder& run : runs_in(model)) {
    if (run.path != model && (!run.holds_run() || run.read_record().status != RunStatus::Finished)) {
      fail<InputError>("{} is not finished: continue with `tapeline train {} --resume`, or give one fold's folder",
                       run.path.string(), model.string());
    }
    files.push_back(run.preferred_model());
  }
  return files;
}

struct Ensemble::Member {
  Member(const fs::path& file, PredictOptions options, bool is_averaged)
      : loaded(load_to_device(file, options.device)), inference(*loaded.model, spec(), [&] {
          options.probabilities = options.probabilities || (is_averaged && spec().learns_labels());
          return options;
        }()) {}

  const DataSpec& spec() const { return loaded.description.data; }

  LoadedModel loaded;
  Inference inference;
};

Ensemble::Ensemble(const std::vector<fs::path>& files, const PredictOptions& options) : options_(options) {
  if (options.portable_bits && options.device.type == "xla")
    fail<InputError>("portable bits are for the CPU and CUDA: XLA orders its sums itself");
  options_.portable_bits = options.portable_bits || portable_bits();
  const EngineSettings settings(fusion(), deterministic(), options_.portable_bits);
  for (const fs::path& file : files) {
    const DataSpec& own = members_.emplace_back(std::make_unique<Member>(file, options, files.size() > 1))->spec();
    if (members_.size() == 1) spec_ = own;
    if (const char* what = disagreement(spec_, own))
      fail<InputError>("{} and {} cannot be averaged, since their {} differ", files[0].string(), file.string(), what);
    spec_.target.peak = std::max(spec_.target.peak, own.target.peak);
    if (!spec_.target.nodata) spec_.target.nodata = own.target.nodata;
  }
}

Ensemble::~Ensemble() = default;

ModelInput Ensemble::prepare(RawCase raw, const CaseFiles& files, std::vector<std::string>* warnings,
                             bool keep_original) const {
  ModelInput input{.original = keep_original || members_.size() > 1 ? raw.image : Image()};
  const bool only_target_has_spacing = grid_of(raw.target).has_spacing() && !grid_of(raw.image).has_spacing();
  const ImageSource of_target = raw.target.source;
  input.example = spec_.make_example(std::move(raw), files, task_definition(spec_.task), warnings);
  if (only_target_has_spacing) input.example.route.source = of_target;  // So that scores have its unit.
  return input;
}

ModelInput Ensemble::read(const CaseFiles& files, std::vector<std::string>* warnings, bool keep_original) const {
  return prepare(spec_.read_case(files, Purpose::Prediction, warnings), files, warnings, keep_original);
}

EngineSettings Ensemble::settings_for(const Member& member) const {
  return {fusion(), deterministic() && member.loaded.description.deterministic, options_.portable_bits};
}

int64_t Ensemble::spare_bytes(const ModelInput& input) {
  const Route& route = input.example.route;
  int64_t values = std::ssize(input.original.values);
  // Further models have a copy of the image each in turn, and their answers a sum.
  if (members_.size() > 1)
    values += std::ssize(input.example.image.values) + route.size.product() * spec_.out_channels();
  const EngineSettings settings = settings_for(*members_[0]);
  return members_[0]->inference.spare_bytes(route) - values * int64_t{sizeof(float)};
}

void Ensemble::complete(ModelOutput& output, const ModelInput& input) const {
  task_definition(spec_.task).complete(output, spec_, input.example.route);
}

ModelOutput Ensemble::run(const ModelInput& input, const CaseFiles& files,
                          const std::function<void(double)>& progress) {
  const auto count = static_cast<double>(members_.size());
  const auto run_member = [&](size_t index, const Example& example) {
    Member& member = *members_[index];
    const EngineSettings settings = settings_for(member);
    ModelOutput output = member.inference.run(example, [&](double share) {
      if (progress) progress((static_cast<double>(index) + share) / count);
    });
    if (!output.finite) {
      fail<InputError>("{}: the model's output is not finite{}", files.images[0].string(),
                       options_.precision == "float32" ? "" : "; try the precision float32");
    }
    return output;
  };
  if (members_.size() == 1) return run_member(0, input.example);

  ModelOutput mean{.values = run_member(0, input.example).values};
  for (size_t index = 1; index < members_.size(); ++index) {
    const Example example =
        members_[index]->spec().make_example({input.original}, {files.name, files.images}, task_definition(spec_.task));
    const std::vector<float> values = run_member(index, example).values;
    const auto divisor = static_cast<float>(index + 1 == members_.size() ? count : 1);
    for_row_ranges(std::ssize(values), 1, [&](int64_t first, int64_t end) {
      for (int64_t i = first; i < end; ++i) mean.values[i] = (mean.values[i] + values[i]) / divisor;
    });
  }
  if (spec_.learns_labels()) decide(mean, input.example);
  return mean;
}

void Ensemble::decide(ModelOutput& mean, const Example& example) const {
  const TaskDefinition& task = task_definition(spec_.task);
  const int64_t pixels = example.route.size.product(), classes = spec_.out_channels();
  ModelOutput decided{.labels = std::vector<int16_t>(pixels, kIgnoredLabel)};
  for_row_ranges(pixels, classes, [&](int64_t first, int64_t end) {
    std::vector<float> logits(classes);
    for (int64_t pixel = first; pixel < end; ++pixel) {
      if (!example.missing.empty() && example.missing[pixel]) continue;
      for (int64_t c = 0; c < classes; ++c) logits[c] = static_cast<float>(math::log(mean.values[pixel * classes + c]));
      task.decode(logits, pixel, spec_, decided);
    }
  });
  if (options_.probabilities) decided.values = std::move(mean.values);
  mean = std::move(decided);
}

}  // namespace tapeline
