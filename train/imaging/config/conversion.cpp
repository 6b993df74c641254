// Between the trainer's config and the one with the imaging sections as members.
#include <tapeline/image_task.h>

#include "train/imaging/config/task_rules.h"

namespace tapeline {

Config::Config(const RunConfig& config) : TrainerConfig(config) {
  if (std::ranges::count(task_names(), config.task) == 0) {
    own_task_ = config.task;
    own_settings_ = config.task_settings;
  }
  const std::unique_ptr<Task> task = tasks().has(config.task) ? read_task(config) : nullptr;
  if (auto* images = dynamic_cast<ImageTask*>(task.get())) {
    std::vector<std::string> already_known;
    images->check(config, already_known);
    data = images->data;
    scores = images->scores;
  }
}

Config::operator RunConfig() const {
  RunConfig config{*this, own_task_.empty() ? task_rules(data.task).name : own_task_};
  if (!own_task_.empty()) config.task_settings = own_settings_;
  const std::unique_ptr<Task> task = tasks().has(config.task) ? read_task(config) : nullptr;
  if (auto* images = dynamic_cast<ImageTask*>(task.get())) {
    images->data = data;
    images->scores = scores;
    config.task_settings = settings_of(*images);
  }
  return config;
}

}  // namespace tapeline
