#include "train/loop/validation.h"

#include "train/inference/inference.h"

namespace tapeline {
namespace {

/// A pass without gradients holds a fraction of a training pass's memory, so twice its pixels fit in the same arena.
/// The limit depends on shapes alone, so that scores do not depend on fusion or threads.
int64_t max_tile_pixels(const Config& config) {
  constexpr int64_t kAlwaysWhole = 512 * 512;
  return std::max(kAlwaysWhole, 2 * config.data.patch.product() * config.train.micro_batch_size.value_or(1));
}

}  // namespace

Validation run_validation(const Job& job, const Learner& learner, Monitor& monitor) {
  const std::unique_ptr<Model> averaged = job.config().train.ema_decay ? job.make_model() : nullptr;
  if (averaged) averaged->load_state_dict(learner.published_weights());
  Model& model = averaged ? *averaged : learner.model();
  model.eval();

  const Dataset& dataset = job.dataset();
  const std::vector<DataFile>& files = dataset.files(Split::Val);
  const DataSpec& spec = dataset.spec();
  const TaskDefinition& task = task_definition(spec.task);
  Inference inference(model, spec, {.device = job.device()}, max_tile_pixels(job.config()));
  Validation validation;
  std::vector<ImageScore> scores;
  for (int64_t index = 0; index < std::ssize(files); ++index) {
    const std::shared_ptr<const Example> example = dataset.example(Split::Val, index);
    const ModelOutput output = inference.run(example->image, [&](double share) {
      monitor.progressed(static_cast<double>(index) + share, std::ssize(files));
    });
    validation.finite &= output.finite;
    scores.emplace_back(task.score(output, spec, *example)).name = files[index].name;
    validation.gallery.offer(scores.back(), [&] {
      return Scene{example->image, task.draw(example->labels, example->targets, spec, *example),
                   task.draw(output.labels, output.values, spec, *example)};
    });
  }
  model.train();
  if (!validation.finite) monitor.warning("the model's output is not finite for some validation images");
  validation.evaluation = {task.summarize(scores, spec), std::move(scores)};
  return validation;
}

}  // namespace tapeline
