// The trainer: configs, runs, and tasks and plugins that are written in Python.

#include <nanobind/stl/function.h>
#include <tapeline/config_table.h>
#include <tapeline/plugin.h>
#include <tapeline/task.h>
#include <tapeline/trainer.h>

#include "bindings.h"

namespace tapeline::python {
namespace {

using Words = std::vector<std::string>;

class PythonTask : public Task {
 public:
  /// `paths` names the options that are paths.
  PythonTask(Peer factory, Options defaults, Words paths)
      : factory_(std::move(factory)), options_(std::move(defaults)), paths_(std::move(paths)) {}

  option::Table options() override {
    option::Table table;
    for (const auto& [name, value] : options_.values()) {
      const option::Type number = option::number(option::kAnyNumber);
      const std::array types{number, option::list_of(number), option::text(), option::list_of(option::text())};
      table.push_back(
          {name, {&options_, name}, std::ranges::count(paths_, name) > 0 ? option::path() : types[value.index()]});
    }
    return table;
  }

  /// Nothing is held out unless the config asks for that.
  void declare(config::Table& table, const config::YamlNode& written) override {
    holds_out_ = holds_out_ || written.at("data.val") != nullptr;
    holds_out_ ? Task::declare(table, written) : table.add(options());
  }

  TaskData open(RunConfig& config, Monitor& /*monitor*/) override {
    code_ = made_by(factory_, options_);
    const auto names = code_.call<Words>("names");
    const auto [digest, count, val_cases, description] =
        code_.call<std::tuple<std::string, int64_t, Words, std::string>>(
            "open", holds_out_ ? held_out(names) : std::vector<bool>(names.size()),
            config.train.micro_batch_size.value_or(config.train.batch_size), config.deterministic, device());
    count_ = count;
    return {digest, count, val_cases, description};
  }

  void sample(int64_t position, SampleWriter& sample) const override {
    const std::function add = [&](Text name, DType dtype, const std::vector<int64_t>& shape) {
      return sample.add_bytes({name, dtype, shape});
    };
    code_.call("sample", case_at(position, count_), add);
  }

  Losses loss(const AutocastModel& network, const SampleBatch& batch, int64_t step) const override {
    std::map<std::string, std::string> policies;
    for (const auto& [op, policy] : network.precision.policies) policies[op] = to_string(policy);
    const std::shared_ptr<Model> loan(&network.model, [](Model* /*lent*/) {});
    Losses losses;
    for (const auto& [name, term] :
         code_.call<NamedTensors>("loss", ModelRef{loan}, batch.tensors, step, network.device.type,
                                  network.precision.enabled, network.precision.dtype, policies))
      losses.add(name, term);
    return losses;
  }

  Validation validate(Model& model, Monitor& /*monitor*/, bool /*is_last*/) const override {
    const std::shared_ptr<Model> loan(&model, [](Model* /*lent*/) {});
    const auto scores = code_.call<Scores>("validate", ModelRef{loan}, training_step());
    return {scores, !std::isnan(scores.score)};
  }

 private:
  Peer factory_, code_;
  Options options_;
  Words paths_;
  bool holds_out_ = false;
  int64_t count_ = 0;
};

auto outcome(const TrainResult& run) {
  const auto plain = [](const std::optional<ValidationRecord>& record) {
    return record ? std::optional(std::pair(Plain<Scores>::to(*record), record->step)) : std::nullopt;
  };
  return std::tuple(run.folder.string(), to_string(run.status), run.step, run.fingerprint, plain(run.best),
                    plain(run.last), run.warnings);
}

// Python's own handlers take the signals, and the monitor tells of them.
auto train_run(const RunConfig& config, const Path& out, bool resume, std::optional<int64_t> stop_after,
               bool accept_plugins, const Peer& listener) {
  PythonMonitor monitor(listener);
  return outcome(train(config, {out, resume, stop_after, false, accept_plugins}, monitor));
}

auto train_study(const RunConfig& config, int64_t folds, const Path& out, std::optional<int64_t> stop_after,
                 bool accept_plugins, const Peer& listener) {
  PythonMonitor monitor(listener);
  const StudyResult study = train_folds(config, folds, {out, true, stop_after, false, accept_plugins}, monitor);
  std::vector<decltype(outcome({}))> runs;
  std::ranges::transform(study.folds, std::back_inserter(runs), outcome);
  return std::tuple(study.folder.string(), runs,
                    study.scores ? std::optional(Plain<Scores>::to(*study.scores)) : std::nullopt);
}

auto verify(const Path& run, std::optional<int64_t> steps, const Words& overrides, const Peer& listener) {
  PythonMonitor monitor(listener);
  const Verification result = verify_run(run, {steps, overrides}, monitor);
  return std::tuple(result.difference, result.equal_steps, result.first_differing_step);
}

/// Lists, dicts, and for a scalar its text and whether that was quoted.
nb::object tree_of(const config::YamlNode& node) {
  if (node.kind == node.Null) return nb::none();
  if (node.kind == node.Scalar) return nb::make_tuple(node.text, node.quoted);
  nb::list entries;
  for (const config::YamlNode& child : node.children)
    entries.append(node.kind == node.Map ? nb::make_tuple(child.key, tree_of(child)) : tree_of(child));
  return node.kind == node.Map ? nb::handle(nb::dict().type())(entries) : nb::object(entries);
}

}  // namespace

// clang-format off
void bind_trainer(nb::module_& core) {
  nb::class_<RunConfig>(core, "Config").def("tree", [](const RunConfig& self) {
    return tree_of(config::parse_document(to_yaml(self), "config", "."));
  });
  def(core, "load_config", load_config, Turn::kNone);
  def(core, "parse_config", +[](Text text, const Path& file, const Words& overrides) {
    return parse_config(text, file, overrides);
  }, Turn::kNone);
  def(core, "train", train_run, Turn::kNone);
  def(core, "train_folds", train_study, Turn::kNone);
  def(core, "verify", verify, Turn::kNone);
  core.def("training_step", training_step).def("describe_score", describe_score);

  def(core, "load_plugin", load_plugin, Turn::kNone);
  def(core, "register_plugin_loader", +[](Text extension, const Peer& loader) {
    plugin_loaders().add(extension, [loader](const Path& file) { loader.call("__call__", file); });
  });
  def(core, "register_task", +[](Text name, const Peer& factory, const Options& defaults, const Words& paths) {
    tasks().add(name, [=] { return std::make_unique<PythonTask>(factory, defaults, paths); });
  });
}
// clang-format on

}  // namespace tapeline::python
