#include "train/loop/memory_plan.h"

#include <tapeline/check.h>

#include "train/imaging/data/patch_axes.h"
#include "train/loop/validation.h"

namespace tapeline {
namespace {

// Measured: the code and the plans of training, those of validation with its report, and the most that a thread's
// kernels take for their own work.
constexpr int64_t kTrainingBytes = 16 << 20;
constexpr int64_t kValidationBytes = 16 << 20;
constexpr int64_t kThreadBytes = 6 << 20;

int64_t bytes_of(const NamedTensors& tensors) {
  int64_t bytes = 0;
  for (const auto& entry : tensors) bytes += entry.second.numel() * size_of(entry.second.dtype());
  return bytes;
}

/// Sizes a job with its own patch and micro-batch, or others. It lives inside a dry run.
class Planner {
 public:
  Planner(const Job& job, const ProcessGroup& group, int64_t bytes_at_start)
      : job_(&job),
        program_(bytes_at_start + kTrainingBytes),
        processes_(group.size()),
        limit_(memory_limit(group.size_on_host(), thread_count())) {}

  MemoryPlan plan(const Config& config) {
    const Dataset& dataset = job_->dataset();
    const int64_t micro_batch_size = config.train.micro_batch_size.value_or(1);
    const int64_t micro_batches = micro_batch_count(config.train);
    const int threads = loader_threads();
    const DataMemory data = dataset.memory(threads);
    const Inference::Memory validation = validation_memory(config, dataset, learner_.model(), job_->device());
    MemoryPlan plan{
        // Those after the first differ from it, but not from one another.
        .arena =
            learner_.dry_step(config.data.patch, micro_batch_size, std::min<int64_t>(micro_batches, 2)).arena_bytes,
        .state = bytes_of(learner_.state()),
        .cache = std::min(data.cache, bytes_ever_read(config.train)),
        .limit = limit_,
        .parameters = learner_.parameter_count()};
    const int64_t batch =
        micro_batch_size * config.data.patch.product() * 4 *
        (dataset.spec().in_channels + (dataset.spec().learns_labels() ? 1 : dataset.spec().out_channels()));
    plan.loader = data.reading + Loader::bytes(dataset.spec(), config.data.patch, micro_batch_size, threads);

    const int64_t weights = bytes_of(learner_.published_weights());
    const int64_t averaged_model = config.train.ema_decay && validation.arena > 0 ? weights : 0;
    const int64_t on_host = job_->device() == Device{} ? 1 : 0;
    plan.validation = (validation.answer > 0 ? kValidationBytes : 0) + validation.answer + validation.work +
                      on_host * (averaged_model + std::max<int64_t>(0, validation.arena - plan.arena));
    const int64_t gradients = 4 * learner_.trained_count();
    const int64_t summed_gradients = micro_batches > 1 ? gradients : 0, messages = processes_ > 1 ? 3 * gradients : 0;
    const int64_t training = on_host * (plan.arena + plan.state + summed_gradients + batch) + messages + plan.cache +
                             plan.loader + plan.validation + std::min(kThreadBytes, plan.arena / 16) * thread_count();
    plan.peak = program_ + std::max(training, data.survey);
    // A resume holds the checkpoint's file and its tensors, and then those tensors and the state.
    plan.required = std::max(plan.peak, program_ + 2 * plan.state);
    return plan;
  }

  /// The largest micro-batch that fits, and if none does, a smaller patch too.
  std::string advice() {
    Config config = job_->config();
    std::vector<int64_t> sizes;
    for (int64_t size = 1; size <= config.train.micro_batch_size; ++size) {
      if (config.train.batch_size % size == 0) sizes.push_back(size);
    }
    const auto fits = [&](int64_t size) {
      config.train.micro_batch_size = size;
      return plan(config).required <= limit_.bytes;
    };
    Shape& patch = config.data.patch;
    const Shape strides = learner_.model().axis_strides(patch.size());
    while (!fits(1)) {
      const std::optional<int> axis = longest_axis_to_shrink(patch, strides);
      if (!axis) {
        return "No train.micro_batch_size or data.patch fits: it needs fewer model.channels, smaller files or more "
               "memory";
      }
      patch[*axis] = std::max<int64_t>(2, patch[*axis] / 2 / strides[*axis]) * strides[*axis];
    }
    const int64_t size = *(std::partition_point(sizes.begin() + 1, sizes.end(), fits) - 1);
    const bool keeps_patch = config.data.patch == job_->config().data.patch;
    return fmt::format("It would fit with train.micro_batch_size={}{}", size,
                       keeps_patch ? "" : " 'data.patch=" + to_string(config.data.patch) + "'");
  }

 private:
  /// A short run does not come to every training file.
  int64_t bytes_ever_read(const TrainConfig& train) const {
    const std::vector<DataFile>& files = job_->dataset().files(Split::Train);
    const double samples = static_cast<double>(train.steps) * static_cast<double>(train.batch_size) / processes_;
    const double unread = std::max(0.0, 1 - samples / static_cast<double>(files.size()));
    int64_t bytes = job_->dataset().summary().bytes;
    for (const DataFile& file : files) bytes -= static_cast<int64_t>(unread * static_cast<double>(file.bytes));
    return bytes;
  }

  const Job* job_;
  int64_t program_;
  int processes_;
  MemoryLimit limit_;
  ProcessGroup alone_;
  Learner learner_{*job_, alone_};
};

}  // namespace

MemoryPlan plan_memory(const Job& job, const ProcessGroup& group, Monitor& monitor, int64_t bytes_at_start) {
  MemoryPlan plan;
  dry_run([&] {
    Planner planner(job, group, bytes_at_start);
    plan = planner.plan(job.config());
    // A tenth stays free for what the plan misses. A smaller cache makes the loader hold more, hence the loop.
    const int64_t wanted_cache = plan.cache, room = plan.limit.bytes - plan.limit.bytes / 10;
    while (plan.peak > room && plan.cache > 0) {
      job.dataset().limit_cache(
          std::max<int64_t>(0, plan.cache - std::max<int64_t>(plan.peak - room, 1 + plan.cache / 16)));
      plan = planner.plan(job.config());
    }
    const std::string limit = fmt::format("{} is {}", plan.limit.source, format_bytes(plan.limit.bytes));
    if (plan.required > plan.limit.bytes) {
      fail<InputError>("training needs {} of memory, but {}. {}", format_bytes(plan.required), limit, planner.advice());
    }
    if (plan.cache < wanted_cache) {
      monitor.note(fmt::format("The cache keeps {} of {}, since {}", format_bytes(plan.cache),
                               format_bytes(wanted_cache), limit));
    }
  });
  return plan;
}

}  // namespace tapeline
