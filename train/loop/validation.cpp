#include "train/loop/validation.h"

#include "train/imaging/tasks/scorer.h"

namespace tapeline {
namespace {

/// A pass without gradients holds a fraction of a training pass's memory, so twice its pixels fit in the same arena.
/// The limit depends on shapes alone, so that scores do not depend on fusion or threads.
int64_t max_tile_pixels(const Config& config, const DataSpec& spec) {
  // Small images run whole, unless their outputs alone would be large.
  constexpr int64_t kWholePixels = 512 * 512, kWholeOutputs = 1 << 25;
  return std::max(std::min(kWholePixels, kWholeOutputs / spec.out_channels()),
                  2 * config.data.patch.product() * config.train.micro_batch_size.value_or(1));
}

}  // namespace

Validation run_validation(const Job& job, const Learner& learner, Monitor& monitor, bool with_slow_scores) {
  const std::unique_ptr<Model> averaged = job.config().train.ema_decay ? job.make_model() : nullptr;
  if (averaged) averaged->load_state_dict(learner.published_weights());
  Model& model = averaged ? *averaged : learner.model();
  model.eval();

  const Dataset& dataset = job.dataset();
  const std::vector<DataFile>& files = dataset.files(Split::Val);
  const DataSpec& spec = dataset.spec();
  Inference inference(model, spec, {.device = job.device()}, max_tile_pixels(job.config(), spec));
  Validation validation;
  Scorer scorer(spec, job.config().scores, with_slow_scores);
  for (int64_t index = 0; index < std::ssize(files); ++index) {
    const std::shared_ptr<const Example> example = dataset.example(Split::Val, index);
    ModelOutput output = inference.run(
        *example, [&](double share) { monitor.progressed(static_cast<double>(index) + share, std::ssize(files)); });
    task_definition(spec.task).complete(output, spec, example->route);
    validation.finite &= output.finite;
    const Image input = scorer.wants_input() ? spec.read_case(files[index]).image : Image();
    validation.gallery.offer(scorer.add(files[index].name, output, *example, &input),
                             [&] { return scene_of(spec, *example, &output); });
  }
  model.train();
  if (!validation.finite) monitor.warning("the model's output is not finite for some validation images");
  validation.evaluation = scorer.finish(monitor);
  return validation;
}

Inference::Memory validation_memory(const Config& config, const Dataset& dataset, Model& model, const Device& device) {
  const DataSpec& spec = dataset.spec();
  const bool was_training = model.is_training();
  model.eval();
  Inference inference(model, spec, {.device = device}, max_tile_pixels(config, spec));
  // Planning takes a few milliseconds for each size, and the peak is among the largest.
  constexpr int kSizesPlanned = 8;
  std::map<std::pair<int64_t, Extents>, const Route*, std::greater<>> by_size;
  for (const DataFile& file : dataset.files(Split::Val))
    by_size.emplace(std::pair(pixels_of(file.route.resampled) + pixels_of(file.route.turned), file.route.resampled),
                    &file.route);
  Inference::Memory most;
  int planned = 0;
  for (auto entry = by_size.begin(); entry != by_size.end() && planned++ < kSizesPlanned; ++entry) {
    const Inference::Memory own = inference.memory(*entry->second);
    // The report's pictures take a copy of the image, the target and the answer, and a byte for errors, once the tiles
    // are done.
    const int64_t scene = pixels_of(entry->second->turned) *
                          (4 * spec.in_channels + (spec.learns_labels() ? 5 : 8 * spec.target.channels));
    most = {std::max(most.arena, own.arena), std::max(most.answer, own.answer), std::max({most.work, own.work, scene})};
  }
  if (was_training) model.train();
  return most;
}

}  // namespace tapeline
