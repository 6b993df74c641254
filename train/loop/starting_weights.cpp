#include "train/loop/starting_weights.h"

#include <tapeline/check.h>
#include <tapeline/layers.h>
#include <tapeline/text.h>

namespace tapeline {
namespace {

namespace fs = std::filesystem;
using Shapes = std::map<std::string, Shape>;
using Weights = std::map<std::string, Tensor>;

const PretrainedEncoder* pretrained(const ModelConfig& model) {
  const std::string name = model.encoder_weights.string();
  return pretrained_encoders().has(name) ? &pretrained_encoders().at(name) : nullptr;
}

/// Of the job's model with another number of `in_channels` or `out_channels`. The tensors whose shapes then change are
/// its first convolution or its head, so a plugin's model need not name them.
Shapes shapes_with(const Job& job, const char* channels, int64_t count) {
  Options options = job.description().options;
  options.set(channels, count);
  if (options.has("add_input")) options.set("add_input", false);  // It wants both counts equal.
  Shapes shapes;
  for (const auto& [name, tensor] : job.build_model(options)->state_dict()) shapes[name] = tensor.shape();
  return shapes;
}

bool has_shape(const Shapes& shapes, const std::string& name, const Tensor& tensor) {
  return shapes.contains(name) && tensor.defined() && shapes.at(name) == tensor.shape();
}

void note_adapted(const std::string& name, int64_t from, int64_t to, Monitor& monitor) {
  monitor.note(fmt::format("The first convolution, {}, is adapted from {} to {} input channels", name, from, to));
}

void adapt_to_inputs(const Job& job, const TensorFile& own, int64_t source_channels, Weights& weights,
                     Monitor& monitor) {
  const Shapes before = shapes_with(job, "in_channels", source_channels);
  const int64_t channels = *job.config().model.in_channels;
  // A residual block has a shortcut only if its inputs are not as many as its outputs.
  std::erase_if(weights,
                [&](const auto& entry) { return before.contains(entry.first) && !own.find(entry.first).defined(); });
  for (const auto& [name, tensor] : own.tensors) {
    if (has_shape(before, name, tensor)) continue;
    Tensor& weight = weights[name];
    if (before.contains(name) && !has_shape(before, name, weight)) continue;  // It is refused with the other misfits.
    if (weight.defined() && weight.dim() > 1 && weight.size(0) == tensor.size(0) && tensor.size(1) == channels) {
      weight = adapt_input_channels(weight, channels);
      note_adapted(name, source_channels, channels, monitor);
    } else {
      weight = tensor;
      monitor.note(fmt::format("{} starts fresh, because the run had {} input channels", name, source_channels));
    }
  }
}

void start_head_fresh(const Job& job, const TensorFile& own, const std::string& outputs_before, Weights& weights,
                      Monitor& monitor) {
  const Shapes wider = shapes_with(job, "out_channels", job.config().model.out_channels.value_or(1) + 1);
  std::vector<std::string> head;
  for (const auto& [name, tensor] : own.tensors) {
    if (has_shape(wider, name, tensor)) continue;
    weights[name] = tensor;
    head.push_back(name);
  }
  monitor.note(fmt::format("The head ({}) starts fresh, because the run had {}", join(head, ", "), outputs_before));
}

/// Settings such as the activation have no weights, so the weights fit although the network is another.
void note_other_settings(const Options& theirs, const Options& ours, Monitor& monitor) {
  std::vector<std::string> names;
  for (const auto& [name, value] : ours.values()) {
    if (name == "in_channels" || name == "out_channels" || name == "dropout") continue;
    if (theirs.has(name) && theirs.values().at(name) != value) names.push_back(fmt::format("model.{}", name));
  }
  if (!names.empty()) monitor.note(fmt::format("Those weights were learnt under another {}", join(names, ", ")));
}

/// A run's weights follow the new data's channels and outputs.
void load_from_run(const Job& job, Model& model, TensorFile source, Monitor& monitor) {
  const Options theirs = SavedModel::of(source).options, ours = job.description().options;
  const auto differs = [&](const char* name) {
    return theirs.has(name) && ours.has(name) && theirs.number(name) != ours.number(name);
  };
  std::string outputs_before = job.task().adapt_weights(source, monitor);
  if (outputs_before.empty() && differs("out_channels"))
    outputs_before = fmt::format("{} outputs", theirs.number("out_channels"));
  const TensorFile own{model.state_dict()};
  Weights weights(source.tensors.begin(), source.tensors.end());
  if (differs("in_channels"))
    adapt_to_inputs(job, own, static_cast<int64_t>(theirs.number("in_channels")), weights, monitor);
  if (!outputs_before.empty()) start_head_fresh(job, own, outputs_before, weights, monitor);
  model.load_state_dict({weights.begin(), weights.end()});
  note_other_settings(theirs, ours, monitor);
}

void load_init_from(const Job& job, Model& model, Monitor& monitor) {
  const ModelConfig& config = job.config().model;
  const bool is_run = fs::is_directory(config.init_from);
  const fs::path file = is_run ? RunFolder(config.init_from).preferred_model() : config.init_from;
  if (is_run) monitor.note(fmt::format("Starting from {}", file.string()));
  TensorFile source = load_safetensors(file);
  for (const auto& [own, in_file] : config.init_parts) model.load_subtree(own, source.tensors, in_file);
  if (!config.init_parts.empty()) return;
  if (is_run) return load_from_run(job, model, std::move(source), monitor);
  const std::string outputs_before = job.task().adapt_weights(source, monitor);
  model.load_state_dict(source.tensors);
  if (!outputs_before.empty())
    monitor.warning(fmt::format("the head of {} was learnt for {}; give its run's folder to start the head afresh",
                                file.string(), outputs_before));
}

void load_encoder(const Job& job, Model& model, Monitor& monitor) {
  const ModelConfig& config = job.config().model;
  const PretrainedEncoder* named = pretrained(config);
  const fs::path file = named != nullptr ? named->fetch(job.description().options, monitor) : config.encoder_weights;
  const int64_t made_for = model.load_encoder(load_safetensors(file).tensors);
  if (made_for != 0 && made_for != config.in_channels)
    note_adapted("in the encoder", made_for, config.in_channels.value_or(0), monitor);
}

}  // namespace

bool has_starting_weights(const ModelConfig& model) {
  return !model.init_from.empty() || !model.encoder_weights.empty();
}

void digest_starting_weights(const ModelConfig& model, Provenance& provenance) {
  const auto digest = [](const fs::path& file) { return fs::is_regular_file(file) ? file_digest(file) : ""; };
  if (model.init_from.empty()) {
    provenance.encoder_weights_digest =
        pretrained(model) != nullptr ? pretrained(model)->digest(model_options(model)) : digest(model.encoder_weights);
  } else if (const RunFolder run(model.init_from); fs::is_directory(run.path)) {
    provenance.starting_weights_digest = digest(fs::exists(run.best) ? run.best : run.model);
  } else {
    provenance.starting_weights_digest = digest(model.init_from);
  }
}

void load_starting_weights(const Job& job, Model& model, Monitor& monitor) {
  const ModelConfig& config = job.config().model;
  if (!has_starting_weights(config)) return;
  try {
    if (config.init_from.empty()) return load_encoder(job, model, monitor);
    if (!config.encoder_weights.empty())
      monitor.note("model.encoder_weights is not read, since model.init_from gives all weights");
    load_init_from(job, model, monitor);
  } catch (const InputError& error) {
    fail<InputError>("{}: {}",
                     job.config().where(config.init_from.empty() ? "model.encoder_weights" : "model.init_from"),
                     error.what());
  }
}

}  // namespace tapeline
