#include "train/loop/job.h"

#include <tapeline/check.h>
#include <tapeline/data.h>
#include <tapeline/ops.h>
#include <tapeline/plugin.h>
#include <tapeline/random.h>
#include <tapeline/schedule.h>
#include <tapeline/text.h>

#include <random>

#include "train/distributed/process_group.h"
#include "train/imaging/tasks/scorer.h"
#include "train/loop/parameter_groups.h"
#include "train/loop/starting_weights.h"

namespace tapeline {
namespace {

/// Gathers the InputErrors of independent steps, so that a user sees them all at once.
class Problems {
 public:
  void attempt(const std::string& where, const std::function<void()>& step) {
    try {
      step();
    } catch (const InputError& error) {
      lines_.push_back(where.empty() ? error.what() : where + ": " + error.what());
    }
  }
  void fail_if_any() const {
    if (!lines_.empty()) throw InputError(join(lines_, "\n"));
  }

 private:
  std::vector<std::string> lines_;
};

/// A scheduler may show each process only its own.
int own_gpu() {
  const int rank = Launch::from_environment().local_rank;
  for (const DeviceStatus& status : device_statuses()) {
    if (status.type == "cuda" && status.count > 0) return rank % status.count;
  }
  return rank;
}

}  // namespace

uint64_t choose_seed(const Config& config) {
  if (config.seed || config.deterministic) return config.seed.value_or(0);
  std::random_device entropy;
  const uint64_t high = entropy();
  return (high << 32 | entropy()) >> 11;  // Tools that read numbers as doubles keep 53 bits.
}

std::string bits_of(const Config& config) { return config.portable_bits ? "cpu" : Device::parse(config.device).type; }

int64_t micro_batch_count(const TrainConfig& train) {
  return train.batch_size / train.micro_batch_size.value_or(train.batch_size);
}

Job::Job(const Config& given, Monitor& monitor, int data_format, std::shared_ptr<const Dataset> dataset)
    : config_(validated(given)),
      settings_({config_.fusion.enabled, config_.fusion.emulate_precision_casts}, config_.deterministic,
                config_.portable_bits),
      dataset_(std::move(dataset)) {
  config_.seed = choose_seed(config_);
  provenance_.data_format = data_format;
  Problems problems;
  for (const std::filesystem::path& plugin : config_.plugins) {
    problems.attempt(config_.where("plugins"), [&] { provenance_.plugin_digests.push_back(load_plugin(plugin)); });
    description_.plugins.push_back(plugin.filename().string());
  }
  problems.fail_if_any();  // What they would have registered would all be reported as unknown.

  problems.attempt(config_.where("device"), [&] {
    device_ = Device::parse(config_.device);
    if (config_.device == "cuda") device_.index = own_gpu();
    require_device(device_);
    autocast_ = autocast_options(config_.precision, device_);
  });
  for (const auto& policy : autocast_.policies) {
    problems.attempt(config_.where("precision.policy." + policy.first),
                     [&] { const AutocastScope names_an_op(device_.type, {.policies = {policy}}); });
  }
  for (const LossTerm& term : config_.loss) {
    problems.attempt(config_.where("loss." + term.type),
                     [&] { losses_.emplace_back(term.weight, losses().at(term.type)(term.options)); });
  }
  problems.attempt(config_.where("scores.custom"), [&] { const CustomScores known(config_.scores.custom); });
  for (const Component& custom : config_.data.augment.custom)
    problems.attempt(config_.where("data.augment.custom"), [&] { augmentations().at(custom.type)(custom.options); });
  problems.attempt(config_.where("schedule"), [&] { learning_rate(1); });
  problems.attempt(config_.where("optimizer"), [&] { make_optimizer({zeros({1}).set_requires_grad()}); });
  problems.attempt("", [&] {
    if (dataset_) return;
    dataset_ = std::make_shared<Dataset>(config_, task_definition(config_.data.task), thread_count(), data_format);
  });

  // Without data, guessed channel counts still show the model's own problems.
  ModelConfig& model = config_.model;
  model.in_channels = dataset_ ? dataset_->spec().in_channels : model.in_channels.value_or(1);
  model.out_channels = dataset_ ? dataset_->spec().out_channels() : model.out_channels.value_or(2);
  std::unique_ptr<Model> network;
  problems.attempt(config_.where("model"), [&] { network = build_model(model_options(model)); });
  const Shape strides = network ? network->axis_strides(static_cast<int>(model.dims)) : Shape();
  if (network)
    problems.attempt(config_.where("optimizer.groups"),
                     [&] { const ParameterGroups checked(config_, *network, monitor); });
  network.reset();
  const Shape& patch = config_.data.patch;
  problems.attempt(config_.where("data.patch"), [&] {
    if (patch.empty() || strides.empty() || std::ranges::equal(patch, strides, std::greater_equal())) return;
    fail<InputError>("{} is too small for a model that shrinks its axes by {}", to_string(patch), to_string(strides));
  });
  problems.fail_if_any();

  resolve(strides);
  try {
    validated(config_);
  } catch (const InputError& error) {
    fail<InputError>("the run could not be resumed, because its config is not valid once each `auto` is resolved:\n{}",
                     error.what());
  }
  for (const std::string& note : dataset_->summary().notes) monitor.note(note);
  for (const std::string& warning : dataset_->summary().warnings) monitor.warning(warning);
}

void Job::resolve(const Shape& strides) {
  if (config_.data.patch.empty()) config_.data.patch = dataset_->auto_patch(strides);
  if (!config_.data.threshold && !task_rules(config_.data.task).has_objects)
    config_.data.classes = dataset_->spec().classes.classes;
  std::optional<bool>& scales = config_.precision.grad_scaler.enabled;
  scales = scales.value_or(autocast_.dtype == DType::Float16);

  TrainConfig& train = config_.train;
  if (train.epochs) {
    train.steps = (*train.epochs * dataset_->samples_per_epoch() + train.batch_size - 1) / train.batch_size;
    train.epochs.reset();
  }
  train.micro_batch_size = train.micro_batch_size.value_or(train.batch_size);
  train.validate_every = train.validate_every.value_or(std::max<int64_t>(100, train.steps / 20));

  description_.type = config_.model.type;
  description_.options = model_options(config_.model);
  description_.deterministic = config_.deterministic;
  description_.data = dataset_->spec();
  provenance_.data_digest = dataset_->summary().digest;
  digest_starting_weights(config_.model, provenance_);
  provenance_.version = version();
  provenance_.numerics_version = numerics_version();
}

std::vector<std::string> Job::val_cases() const {
  std::vector<std::string> names;
  for (const DataFile& file : dataset_->files(Split::Val)) names.push_back(file.name);
  return names;
}

std::unique_ptr<Model> Job::build_model(const Options& options) const {
  const RandomScope random(RandomStream(*config_.seed, "initialization"));
  return models().at(config_.model.type)(options);
}

std::unique_ptr<Model> Job::make_model() const {
  std::unique_ptr<Model> model = build_model(description_.options);
  model->to(device_);
  return model;
}

std::unique_ptr<Optimizer> Job::make_optimizer(std::vector<Tensor> parameters) const {
  return optimizers().at(config_.optimizer.type)(std::move(parameters), config_.optimizer.options);
}

Tensor Job::loss(const LossInput& input) const {
  Tensor total;
  for (const auto& [weight, term] : losses_) {
    const Tensor value = term(input).to(DType::Float32);
    TAPELINE_CHECK(value.numel() == 1, "a loss must be one number, not of shape {}", to_string(value.shape()));
    const Tensor weighted = value.reshape({}) * weight;
    total = total.defined() ? total + weighted : weighted;
  }
  return total;
}

double Job::learning_rate(int64_t step, const std::vector<EarlierSchedule>& earlier) const {
  const auto followed =
      std::find_if(earlier.begin(), earlier.end(), [&](const auto& e) { return step <= e.last_step; });
  const ScheduleConfig& schedule = config_.schedule;
  return Schedule{schedule.type,
                  config_.optimizer.options.number("lr"),
                  followed == earlier.end() ? config_.train.steps : followed->total_steps,
                  schedule.warmup_steps,
                  schedule.min_lr,
                  schedule.power,
                  schedule.options}
      .at(step);
}

}  // namespace tapeline
