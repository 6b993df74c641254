#include "train/loop/starting_weights.h"

#include <tapeline/text.h>
#include <tapeline/unet.h>

#include <tapeline/layers.h>
#include "train/config/task_rules.h"
#include "train/imaging/weights/hub.h"
#include "train/run/file_digest.h"
#include "train/run/folder.h"

namespace tapeline {
namespace {

namespace fs = std::filesystem;
using Shapes = std::map<std::string, Shape>;
using Weights = std::map<std::string, Tensor>;

bool wants_imagenet(const ModelConfig& model) { return model.encoder_weights == "imagenet"; }

/// Of the job's model with another number of `in_channels` or `out_channels`. The tensors whose shapes then change are
/// its first convolution or its head, so a plugin's model need not name them.
Shapes shapes_with(const Job& job, const char* channels, int64_t count) {
  Options options = job.description().options;
  options.set(channels, count);
  if (job.description().type == "unet") options.set("add_input", false);  // It wants both counts equal.
  Shapes shapes;
  for (const auto& [name, tensor] : job.build_model(options)->state_dict()) shapes[name] = tensor.shape();
  return shapes;
}

bool has_shape(const Shapes& shapes, const std::string& name, const Tensor& tensor) {
  return shapes.contains(name) && tensor.defined() && shapes.at(name) == tensor.shape();
}

/// Classes that have names on both sides go by those, and others by their values in the masks.
bool has_same_outputs(const DataSpec& first, const DataSpec& second) {
  const auto is_same = [](const ClassEntry& a, const ClassEntry& b) {
    return a.name.empty() || b.name.empty() ? a.value == b.value : lower_case(a.name) == lower_case(b.name);
  };
  return first.task == second.task && first.out_channels() == second.out_channels() &&
         std::ranges::equal(first.classes.classes, second.classes.classes, is_same);
}

std::string describe_outputs(const DataSpec& data) {
  if (data.task != Task::Segmentation)
    return fmt::format("{} outputs for {}", data.out_channels(), task_rules(data.task).name);
  std::vector<std::string> names;
  for (const ClassEntry& entry : data.classes.classes)
    names.push_back(entry.name.empty() ? to_string(entry.value) : entry.name);
  return fmt::format("the classes {}", join(names, ", ", 8));
}

void note_adapted(const std::string& name, int64_t from, int64_t to, Monitor& monitor) {
  monitor.note(fmt::format("The first convolution, {}, is adapted from {} to {} input channels", name, from, to));
}

void adapt_to_inputs(const Job& job, const TensorFile& own, int64_t source_channels, Weights& weights,
                     Monitor& monitor) {
  const Shapes before = shapes_with(job, "in_channels", source_channels);
  const int64_t channels = job.description().data.in_channels;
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

void start_head_fresh(const Job& job, const TensorFile& own, const DataSpec& source, Weights& weights,
                      Monitor& monitor) {
  const Shapes wider = shapes_with(job, "out_channels", job.description().data.out_channels() + 1);
  std::vector<std::string> head;
  for (const auto& [name, tensor] : own.tensors) {
    if (has_shape(wider, name, tensor)) continue;
    weights[name] = tensor;
    head.push_back(name);
  }
  monitor.note(
      fmt::format("The head ({}) starts fresh, because the run had {}", join(head, ", "), describe_outputs(source)));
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

/// The numbers that a method fits to each data set may differ, and given ones may not.
bool normalizes_alike(const Normalizer& first, const Normalizer& second) {
  for (size_t channel = 0; channel < std::min(first.channels.size(), second.channels.size()); ++channel) {
    const ChannelNormalization &a = first.channels[channel], &b = second.channels[channel];
    if (a.method != b.method || (a.method == Normalization::Fixed && a != b)) return false;
  }
  return true;
}

void load_from_run(const Job& job, Model& model, Monitor& monitor) {
  const fs::path file = RunFolder(job.config().model.init_from).preferred_model();
  const LoadedModel source = load_model(file);
  const DataSpec &theirs = source.description.data, &ours = job.description().data;
  monitor.note(fmt::format("Starting from {}", file.string()));
  const TensorFile own{model.state_dict()};
  Weights weights;
  for (const auto& [name, tensor] : source.model->state_dict()) weights[name] = tensor;
  if (theirs.in_channels != ours.in_channels) adapt_to_inputs(job, own, theirs.in_channels, weights, monitor);
  if (!has_same_outputs(theirs, ours)) start_head_fresh(job, own, theirs, weights, monitor);
  model.load_state_dict({weights.begin(), weights.end()});
  note_other_settings(source.description.options, job.description().options, monitor);
  if (!normalizes_alike(theirs.steps.normalizer, ours.steps.normalizer))
    monitor.note("That run had another data.normalize, so its weights now see values of another scale");
}

/// segmentation_models.pytorch's binary models have one output, for a sigmoid. Its softmax beside a 0 is the same.
void widen_binary_head(NamedTensors& weights, Monitor& monitor) {
  for (auto& [name, tensor] : weights) {
    if (!name.starts_with("segmentation_head.") || tensor.dim() == 0 || tensor.size(0) != 1) continue;
    tensor = cat({zeros_like(tensor), tensor});
    if (name.ends_with("weight"))
      monitor.note("The head's one output becomes that of class 1, with the same probability");
  }
}

void load_from_file(const Job& job, Model& model, Monitor& monitor) {
  NamedTensors weights = load_safetensors(job.config().model.init_from).tensors;
  const ModelDescription& ours = job.description();
  if (ours.type == "resnet_unet" && ours.data.task == Task::Segmentation && ours.data.out_channels() == 2)
    widen_binary_head(weights, monitor);
  model.load_state_dict(weights);
}

void load_encoder(const Job& job, ResNetUNet& model, Monitor& monitor) {
  const ModelConfig& config = job.config().model;
  const fs::path file = wants_imagenet(config) ? fetch(imagenet_file(config.encoder), monitor) : config.encoder_weights;
  const int64_t made_for = model.load_encoder(load_safetensors(file).tensors);
  const DataSpec& data = job.description().data;
  if (made_for != data.in_channels) note_adapted("encoder.conv1.weight", made_for, data.in_channels, monitor);
  if (wants_imagenet(config) && (data.in_channels == 1 || data.in_channels == 3) &&
      data.steps.normalizer.channels[0].method != Normalization::ImageNet) {
    monitor.note("The encoder learnt from photos under data.normalize: imagenet, which this run does not use");
  }
}

}  // namespace

bool has_starting_weights(const ModelConfig& model) {
  return !model.init_from.empty() || !model.encoder_weights.empty();
}

void digest_starting_weights(const ModelConfig& model, Provenance& provenance) {
  const auto digest = [](const fs::path& file) { return fs::is_regular_file(file) ? file_digest(file) : ""; };
  if (model.init_from.empty()) {
    provenance.encoder_weights_digest =
        wants_imagenet(model) ? imagenet_file(model.encoder).sha256 : digest(model.encoder_weights);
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
    if (config.init_from.empty()) return load_encoder(job, dynamic_cast<ResNetUNet&>(model), monitor);
    if (!config.encoder_weights.empty())
      monitor.note("model.encoder_weights is not read, since model.init_from gives all weights");
    if (fs::is_directory(config.init_from)) return load_from_run(job, model, monitor);
    load_from_file(job, model, monitor);
  } catch (const InputError& error) {
    fail<InputError>("{}: {}",
                     job.config().where(config.init_from.empty() ? "model.encoder_weights" : "model.init_from"),
                     error.what());
  }
}

}  // namespace tapeline
