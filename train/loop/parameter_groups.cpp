#include "train/loop/parameter_groups.h"

#include <tapeline/check.h>
#include <tapeline/layout.h>

namespace tapeline {

bool is_among(const Tensor& tensor, const std::vector<Tensor>& tensors) {
  return std::ranges::any_of(tensors, [&](const Tensor& other) {
    return other.shares_storage(tensor) && layout_of(other) == layout_of(tensor);
  });
}

int64_t count_values(const std::vector<Tensor>& tensors) {
  int64_t count = 0;
  for (const Tensor& tensor : tensors) count += tensor.numel();
  return count;
}

ParameterGroups::ParameterGroups(const RunConfig& config, Module& model, Monitor& monitor)
    : trained(model.parameters()) {
  std::vector<Tensor> taken;
  for (const OptimizerGroup& group : config.optimizer.groups) {
    std::vector<Tensor> members = model.parameters_matching(group.match);
    std::erase_if(members, [&](const Tensor& parameter) { return is_among(parameter, taken); });
    if (members.empty()) {
      monitor.warning(fmt::format("{}: '{}' has no effect, because earlier groups take all that it matches",
                                  config.where("optimizer.groups"), group.match));
    }
    taken.insert(taken.end(), members.begin(), members.end());
    if (group.frozen) {
      frozen.insert(frozen.end(), members.begin(), members.end());
    } else {
      groups.push_back({members, group.lr_scale, group.weight_decay});
    }
  }
  if (frozen.empty()) return;
  std::erase_if(trained, [&](const Tensor& parameter) { return is_among(parameter, frozen); });
  if (trained.empty()) fail<InputError>("every parameter is frozen, so there is nothing to train");
  model.freeze(frozen);
  monitor.note(fmt::format("{} of {} parameters are frozen", count_values(frozen), count_values(model.parameters())));
}

}  // namespace tapeline
