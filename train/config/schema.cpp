#include "train/config/schema.h"

#include <fmt/format.h>
#include <tapeline/optimizer.h>
#include <tapeline/schedule.h>

namespace tapeline::config {
namespace {

using namespace option;

/// The options that a registry's types declare; those of one meaning share a row. Then the component's others: those
/// of a type without a table, or wrong ones set in C++, which reading refuses.
void add_options(Table& t, Component& component, const Tables& registry, const std::vector<std::string>& types) {
  std::vector<std::pair<const Row*, std::vector<std::string>>> rows;
  for (const std::string& type : types) {
    const option::Table* table = registry.table(type);
    for (size_t index = 0; table != nullptr && index < table->size(); ++index) {
      const Row& row = (*table)[index];
      const auto same = std::ranges::find_if(rows, [&](const auto& other) {
        return other.first->name == row.name && *row.meaning != '\0' &&
               std::string(row.meaning) == other.first->meaning;
      });
      (same != rows.end() ? *same : rows.emplace_back(&row, std::vector<std::string>())).second.push_back(type);
    }
  }
  std::erase_if(rows, [&](const auto& entry) { return t.has(entry.first->name); });
  for (const auto& [row, owners] : rows) {
    t.add(row->name, typed_option(component.options, row->name, row->type),
          fmt::format("{}: {}", fmt::join(owners, ", "), row->meaning), std::ranges::count(owners, component.type) > 0)
        .declared_default = typed(row->variable, row->type).write();
  }
  for (const auto& option : component.options.values()) {
    const std::string name = option.first.substr(0, option.first.find('.'));
    if (!t.has(name)) t.add(name, untyped_option(component.options, name), "");
  }
}

void fill_defaults(Component& component, const option::Tables& registry) {
  const option::Table* table = registry.table(component.type);
  for (size_t index = 0; table != nullptr && index < table->size(); ++index) {
    const option::Row& row = (*table)[index];
    const bool is_common = row.name == "dims" || row.name == "in_channels" || row.name == "out_channels";
    if (const auto value = row.variable.get(); value && !is_common && !component.options.has(row.name))
      component.options.set(row.name, *value);
  }
}

void add_run(Table& t, RunConfig& c) {
  t.add("seed", or_unset(c.seed, "auto", seed(c.seed)),
        "Fixes every random choice. auto: 0, or a fresh seed if not `deterministic`");
  t.add("device", device(c.device), "Where to train").on_resume = OnResume::Allowed;
  t.add("deterministic", &c.deterministic, flag(),
        "The same bits on every run; ops that cannot promise it are refused");
  t.add("portable_bits", &c.portable_bits, flag(),
        "CUDA gives the CPU's very bits, by generated convolutions and products")
      .on_resume = OnResume::Allowed;
  t.add("plugins", paths(c.plugins), "Files that register ops, losses, models, tasks and the like").on_resume =
      OnResume::MayMove;

  t.section("precision");
  t.add("dtype", precision(c.precision.dtype),
        "What autocast lowers to. float32: no autocast; mixed: the device's own choice");
  t.add("policy", policies(c.precision.policy), "Replaces the device's cast policy for these ops");

  GradScalerConfig& scaler = c.precision.grad_scaler;
  t.section("precision.grad_scaler");
  t.add("enabled", &scaler.enabled, flag(), "auto", "auto: on for float16");
  t.add("init_scale", &scaler.init_scale, number({0, 1e38, true}), "The first loss scale");
  t.add("growth_factor", &scaler.growth_factor, number({.low = 1, .excludes_low = true}),
        "Multiplies the scale after `growth_interval` clean steps");
  t.add("backoff_factor", &scaler.backoff_factor, number({0, 1, true, true}),
        "Multiplies the scale when a gradient is not finite");
  t.add("growth_interval", &scaler.growth_interval, whole(1), "Clean steps before the scale grows");
  t.add("min_scale", &scaler.min_scale, number(kPositive),
        "The run stops as diverged when the scale would fall below this");

  t.section("fusion");
  t.add("enabled", &c.fusion.enabled, flag(), "Runs neighbouring ops as one kernel");
  t.add("emulate_precision_casts", &c.fusion.emulate_precision_casts, flag(),
        "Keeps each 16-bit rounding inside fused kernels, so that fused equals unfused");
}

void add_model(Table& t, ModelConfig& m) {
  t.section("model");
  t.add("type", &m.type, registered(models().names()), "The network");
  t.add("dims", &m.dims, whole(2, 3), "2 for pictures, 3 for volumes");
  t.add("in_channels", &m.in_channels, whole(1, 1 << 20), "auto", "auto: what the task's inputs have");
  t.add("out_channels", &m.out_channels, whole(1, 1 << 20), "auto",
        "auto: what the task needs, such as the number of classes");
  t.add("init_from", or_unset(m.init_from, "null", path(m.init_from)),
        "A safetensors file of starting weights, or a run folder, whose model settings become the defaults")
      .on_resume = OnResume::MayMove;
  t.add("init_parts", or_unset(m.init_parts, "null", init_parts(m.init_parts)),
        "Only these parts start from `init_from`: `[encoder]`, or `{encoder: backbone}` under another name");
  t.add("encoder_weights", or_unset(m.encoder_weights, "null", encoder_weights(m.encoder_weights)),
        "The encoder's starting weights. imagenet: timm's for resnet_unet, downloaded once")
      .on_resume = OnResume::MayMove;
  add_options(t, m, models(), models().names());
}

void add_loss(Table& t, LossTerm& term) {
  t.section("loss." + term.type);
  t.add("weight", &term.weight, number(), "The term's factor in the loss");
  add_options(t, term, losses(), {term.type});
}

void add_optimizer(Table& t, OptimizerConfig& optimizer) {
  t.section("optimizer");
  t.add("type", &optimizer.type, registered(optimizers().names()), "With PyTorch's options, defaults and formulas");
  t.add("lr", typed_option(optimizer.options, "lr", number()), "The learning rate, before the schedule");
  t.add("groups", optimizer_groups(optimizer.groups),
        "Settings of their own for the parameters whose names match; the first match counts");
  add_options(t, optimizer, optimizers(), optimizers().names());
}

void add_training(Table& t, ScheduleConfig& s, TrainConfig& r) {
  t.section("schedule");
  t.add("type", &s.type, registered(schedules().names()), "How the learning rate falls to `min_lr` over the run");
  t.add("warmup_steps", &s.warmup_steps, whole(0), "Steps over which it first rises linearly");
  t.add("min_lr", &s.min_lr, number(), "Where it ends, unless it is constant");
  add_options(t, s, schedules(), schedules().names());

  t.section("train");
  t.add("steps", typed(&r.steps, whole(1)), "Optimizer steps", !r.epochs);
  t.add("epochs", &r.epochs, whole(1, 10'000'000), "null",
        "In place of `steps`: passes over the training cases, one sample from each");
  t.add("batch_size", &r.batch_size, whole(1, 1 << 20), "Samples in one step, over all processes");
  t.add("micro_batch_size", &r.micro_batch_size, whole(1, 1 << 20), "auto",
        "Samples that the loss and batch norm see at once; it divides `batch_size`. auto: all");
  t.add("clip_grad_norm", &r.clip_grad_norm, number(kPositive), "null", "Scales gradients down to this joint norm");
  t.add("ema_decay", &r.ema_decay, number(kBelowOne), "null",
        "Validation and the model files use this moving average of the weights");
  t.add("validate_every", &r.validate_every, whole(1), "auto",
        "In steps, and always after the last. auto: max(100, steps / 20)")
      .on_resume = OnResume::Allowed;
  t.add("checkpoint_every", &r.checkpoint_every, whole(1), "In steps").on_resume = OnResume::Allowed;
  t.add("patience", &r.patience, whole(1), "null", "Stops after this many validations without a better score")
      .on_resume = OnResume::Allowed;
}

}  // namespace

Setting& Table::add(const std::string& name, Field field, std::string meaning, bool applies) {
  return settings.emplace_back(Setting{prefix_ + name, std::move(field), std::move(meaning), applies});
}

void Table::add(const option::Table& options) {
  for (const Row& row : options) {
    add(row.name, row.variable, row.type, row.meaning).on_resume =
        row.type.kind == Type::Path ? OnResume::MayMove : OnResume::Refused;
  }
}

bool Table::has(const std::string& name) const {
  return std::ranges::any_of(settings, [&](const Setting& row) { return row.applies && row.key == prefix_ + name; });
}

std::vector<Setting> schema(RunConfig& config, Task* task, const YamlNode& written) {
  Table table;
  add_run(table, config);
  add_model(table, config.model);
  table.section("data");
  table.add("task", &config.task, registered(tasks().names()), "The job, which decides the other keys of `data`");
  if (task != nullptr) task->declare(table, written);
  for (LossTerm& term : config.loss) add_loss(table, term);
  add_optimizer(table, config.optimizer);
  add_training(table, config.schedule, config.train);
  return std::move(table.settings);
}

RunConfig with_defaults(RunConfig config) {
  fill_defaults(config.model, models());
  fill_defaults(config.schedule, schedules());
  return config;
}

BoundConfig::BoundConfig(RunConfig given)
    : config(with_defaults(std::move(given))),
      task(tasks().has(config.task) ? read_task(config) : nullptr),
      settings(schema(config, task.get(), config.task_settings)) {}

YamlNode tree_of(const std::vector<Setting>& settings) {
  YamlNode root{.kind = YamlNode::Map};
  for (const Setting& setting : settings) {
    if (const auto node = setting.applies ? setting.field.write() : std::nullopt)
      merge(root, node->wrapped(setting.key));
  }
  return root;
}

Options* open_options(RunConfig& config, const std::string& key) {
  const auto unless_declared = [](Component& component, const Tables& registry) {
    return registry.table(component.type) == nullptr ? &component.options : nullptr;
  };
  if (key == "model") return unless_declared(config.model, models());
  if (key == "optimizer") return unless_declared(config.optimizer, optimizers());
  if (key == "schedule") return unless_declared(config.schedule, schedules());
  for (LossTerm& term : config.loss) {
    if (key == "loss." + term.type) return unless_declared(term, losses());
  }
  return nullptr;
}

std::string short_form_key(const std::string& section) {
  for (const char* component : {"model", "model.activation", "optimizer", "schedule"}) {
    if (section == component) return "type";
  }
  return section.starts_with("loss.") && section.rfind('.') == 4 ? "weight" : "";
}

}  // namespace tapeline::config

tapeline::Options tapeline::model_options(const ModelConfig& model) {
  Component filled = model;
  config::fill_defaults(filled, models());
  Options& options = filled.options;
  options.set("dims", model.dims);
  if (model.in_channels) options.set("in_channels", *model.in_channels);
  if (model.out_channels) options.set("out_channels", *model.out_channels);
  return options;
}
