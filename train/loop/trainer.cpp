#include <tapeline/check.h>
#include <tapeline/trainer.h>

#include <utility>

#include "train/loop/memory_plan.h"
#include "train/loop/run_writer.h"
#include "train/loop/stop_signals.h"

namespace tapeline {
namespace {

/// Each process reads its own config and data. Rank 0's state is shared, so only these could differ.
void require_same_job(const Job& job, const ProcessGroup& group) {
  std::string own = fmt::format("{} {}", job.provenance().data_digest, job.provenance().numerics_version);
  for (const std::string& digest : job.provenance().plugin_digests) own += digest;
  for (const auto& [key, value] : flatten(job.config())) {
    if (!is_path_setting(key)) own += fmt::format("\n{}={}", key, value);
  }
  if (group.share(own) != own) fail<InputError>("its config, data, plugins or numerics version differ from rank 0's");
}

std::string describe(const Job& job, const Learner& learner, const ProcessGroup& group) {
  const Config& config = job.config();
  return fmt::format(
      "Training {} parameters on {} images ({} for validation): {} steps of {} patches of {}, {} on {}{}",
      learner.trained_count(), job.dataset().files(Split::Train).size(), job.dataset().files(Split::Val).size(),
      config.train.steps, config.train.batch_size, to_string(config.data.patch),
      to_string(job.autocast().dtype.value_or(DType::Float32)), to_string(job.device()),
      group.size() > 1 ? fmt::format(" in {} processes", group.size()) : "");
}

/// `writer` is null on all ranks but 0. All take each decision together, so that they stop at the same step.
/// Gives the signal that stopped them, or 0.
int run_steps(const Job& job, Learner& learner, const ProcessGroup& group, RunWriter* writer,
              const TrainOptions& options, const std::optional<StopSignals>& signals) {
  const auto is_done = [&] { return group.largest(writer != nullptr && writer->is_done() ? 1 : 0) != 0; };
  int64_t step = group.largest(writer != nullptr ? writer->record().step : 0);
  const int64_t last = std::min(job.config().train.steps, options.stop_after.value_or(INT64_MAX));
  group.share(learner.state());
  learner.prefetch(step, last);

  const auto signal = [&] { return static_cast<int>(group.largest(signals ? signals->received() : 0)); };
  const auto finish = [&](const std::optional<StartedStep>& started) {
    if (!started) return;
    const StepRecord record = started->read();
    if (learner.has_diverged(record)) {
      throw DivergenceError(group.share(
          writer != nullptr ? writer->record_divergence(record.step, learner.explain_divergence(record)) : ""));
    }
    if (writer != nullptr) writer->add_step(record);
  };
  std::optional<StartedStep> running;
  while (!is_done() && step < last && signal() == 0) {
    const std::optional<StartedStep> previous = std::exchange(running, {});
    try {
      running = learner.start_step(job.learning_rate(++step));
    } catch (...) {
      // Its line and its divergence come first, unless other processes would have to take part.
      if (group.size() == 1) finish(previous);
      throw;
    }
    finish(previous);
    if (!learner.runs_ahead() || RunWriter::saves_after(job.config().train, step)) finish(std::exchange(running, {}));
  }
  finish(running);
  if (writer != nullptr) writer->close();
  // Rank 0 has saved before any rank can exit, at which the launcher may end the others.
  return signal();
}

}  // namespace

TrainResult train(const Config& config, const TrainOptions& options, Monitor& monitor) {
  if (options.stop_after.value_or(1) < 1)
    fail<InputError>("--stop-after must be at least 1, not {}", *options.stop_after);
  Config seeded = validated(config);
  ProcessGroup group(micro_batch_count(seeded.train));
  TrainResult result;
  result.rank = group.rank();
  if (!group.includes_this_process()) return result;

  const int64_t bytes_at_start = resident_bytes();
  std::optional<RunWriter> writer;
  if (group.rank() == 0) {
    if (group.launched() > group.size()) {
      monitor.warning(fmt::format("only {} of {} processes have a micro-batch: lower train.micro_batch_size",
                                  group.size(), group.launched()));
    }
    if (const int tasks = Launch::from_environment().unconnected_tasks; tasks > 1) {
      monitor.warning(fmt::format("each of srun's {} tasks trains alone: to share one run, add --mpi=pmix", tasks));
    }
    writer.emplace(options, monitor);
    if (!seeded.seed && !seeded.deterministic) seeded.seed = writer->drawn_seed();
  }
  seeded.seed = std::stoull(group.share(std::to_string(choose_seed(seeded))));

  Monitor& told = writer ? monitor : Monitor::silent();
  const Job job(seeded, told, static_cast<int>(group.largest(writer ? writer->data_format() : 0)));
  require_same_job(job, group);
  if (const std::string route = group.connect(job.device()); !route.empty()) told.note(route);
  plan_memory(job, group, told, bytes_at_start);
  Learner learner(job, group);
  // Before signals are put off until the end of a step, so that Ctrl-C ends a download.
  if (writer) writer->restore(job, learner);
  std::optional<StopSignals> signals;
  if (options.handle_signals) signals.emplace();
  if (writer) {
    writer->start(group.size(), signals ? &*signals : nullptr);
    if (!writer->is_done()) monitor.note(describe(job, learner, group));
    if (job.config().train.patience && job.dataset().files(Split::Val).empty()) {
      monitor.warning("train.patience has no effect without validation data");
    }
  }
  result.signal = run_steps(job, learner, group, writer ? &*writer : nullptr, options, signals);
  if (writer) {
    static_cast<RunProgress&>(result) = writer->record();
    result.folder = writer->path();
  }
  return result;
}

}  // namespace tapeline
