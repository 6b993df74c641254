// What the trainer does for every task: holding out and shuffling cases, and adding up losses.
#include <tapeline/check.h>
#include <tapeline/config_table.h>
#include <tapeline/ops.h>
#include <tapeline/task.h>
#include <xxhash.h>

#include <cmath>
#include <numeric>

#include "train/loop/loader.h"

namespace tapeline {
namespace {

using Groups = std::vector<std::pair<std::string, int64_t>>;

/// So a split is the same for every seed, and nearly the same after cases are added.
std::vector<size_t> in_order_of_hashes(const Groups& groups) {
  std::vector<size_t> order(groups.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {},
                           [&](size_t i) { return XXH64(groups[i].first.data(), groups[i].first.size(), 0); });
  return order;
}

std::vector<bool> hold_out_share(const Groups& groups, double share) {
  std::vector<bool> is_held(groups.size());
  if (share == 0 || groups.size() < 2) return is_held;
  int64_t cases = 0, held = 0;
  for (const auto& group : groups) cases += group.second;
  const auto wanted = static_cast<int64_t>(std::floor(share * static_cast<double>(cases) + 0.5));
  std::vector<size_t> order = in_order_of_hashes(groups);
  order.pop_back();
  for (const size_t index : order) {
    if (held > 0 && 2 * held + groups[index].second >= 2 * wanted) break;
    is_held[index] = true;
    held += groups[index].second;
  }
  return is_held;
}

/// The largest groups come first, and each joins the fold that has the fewest cases so far.
std::vector<bool> hold_out_fold(const Groups& groups, const Fold& wanted) {
  if (std::ssize(groups) < wanted.folds)
    fail<InputError>("{} folds need as many cases, but there are only {}", wanted.folds, groups.size());
  if (wanted.fold >= wanted.folds)
    fail<InputError>("data.val.fold counts from 0, so it must be below {}", wanted.folds);
  std::vector<size_t> order = in_order_of_hashes(groups);
  std::ranges::stable_sort(order, std::greater(), [&](size_t index) { return groups[index].second; });
  std::vector<bool> is_held(groups.size());
  std::vector<int64_t> sizes(wanted.folds);
  for (const size_t index : order) {
    const auto smallest = std::ranges::min_element(sizes);
    *smallest += groups[index].second;
    is_held[index] = smallest - sizes.begin() == wanted.fold;
  }
  return is_held;
}

void add_term(NamedTensors& terms, const std::string& name, const Tensor& value) {
  const auto known = std::ranges::find(terms, name, &NamedTensors::value_type::first);
  known == terms.end() ? void(terms.emplace_back(name, value)) : void(known->second = known->second + value);
}

}  // namespace

std::vector<bool> held_out_groups(const Groups& groups, const HoldOut& rule) {
  return rule.fold ? hold_out_fold(groups, *rule.fold) : hold_out_share(groups, rule.share);
}

// One entry of a random permutation, without making the rest: Hoang, Morris and Rogaway's swap-or-not shuffle.
int64_t shuffled_case(uint64_t seed, int64_t position, int64_t count) {
  TAPELINE_CHECK(count > 0, "there is no case to train on");
  constexpr int kRounds = 48;
  RandomStream random(seed, "shuffle", position / count);
  int64_t index = position % count;
  for (int round = 0; round < kRounds; ++round) {
    const int64_t other = (random.below(count) + count - index) % count;
    if (RandomStream(random.bits64(), "swap", std::max(index, other)).bits32() % 2 == 1) index = other;
  }
  return index;
}

std::string digest_of(std::span<const std::byte> bytes, const std::string& before) {
  return fmt::format("{:016x}", XXH64(bytes.data(), bytes.size(), XXH64(before.data(), before.size(), 0)));
}

const Tensor& SampleBatch::operator[](std::string_view name) const {
  const auto found = std::ranges::find(tensors, name, &NamedTensors::value_type::first);
  TAPELINE_CHECK(found != tensors.end(), "the samples have no tensor '{}'", name);
  return found->second;
}

Tensor AutocastModel::operator()(const Tensor& x, const std::vector<Tensor>& conditions) const {
  const AutocastScope scope = autocast();
  const Tensor output = model.forward_with(x, conditions);
  return is_low_precision(output.dtype()) ? output.to(DType::Float32) : output;
}

void Losses::add(const std::string& name, const Tensor& value, double weight) {
  TAPELINE_CHECK(value.numel() == 1, "a loss must be one number, but '{}' has the shape {}", name,
                 to_string(value.shape()));
  const Tensor weighted = value.to(DType::Float32).reshape({}) * weight;
  total = total.defined() ? total + weighted : weighted;
  add_term(terms, name, weighted.detach());
}

void Losses::add(const Losses& more, double weight) {
  const Tensor weighted = more.total * weight;
  total = total.defined() ? total + weighted : weighted;
  for (const auto& [name, value] : more.terms) add_term(terms, name, value * weight);
}

Registry<TaskFactory>& tasks() {
  static auto* registry = new Registry<TaskFactory>("task");
  return *registry;
}

Validation Task::validate(Model& /*model*/, Monitor& /*monitor*/, bool /*is_last*/) const {
  fail("the task '{}' names validation cases, but has no `validate`", config_->task);
}

void Task::declare(config::Table& table, const config::YamlNode& written) {
  table.add(options());
  if (config::names_fold(written.at("data.val"))) hold_out_.fold = hold_out_.fold.value_or(Fold());
  if (!hold_out_.fold) {
    table.add("val", config::share(hold_out_.share), "The share of the cases that is held out for validation");
    return;
  }
  table.add("val.folds", &hold_out_.fold->folds, option::whole(2, kMaxFolds), "Divides the cases into so many parts");
  table.add("val.fold", &hold_out_.fold->fold, option::whole(0, kMaxFolds - 1), "The part that is held out, from 0");
}

bool Task::has_metadata(const std::map<std::string, std::string>& found) const { return found == metadata(); }

std::vector<SampleField> Task::fields() const {
  HostBatch batch;
  batch.fill(*this, *config_->seed, 0, 1);
  return batch.fields();
}

std::vector<bool> Task::held_out(const std::vector<std::string>& names) const {
  Groups groups;
  for (const std::string& name : names) groups.emplace_back(name, 1);
  return held_out_groups(groups, hold_out_);
}

int64_t Task::case_at(int64_t position, int64_t count) const { return shuffled_case(*config_->seed, position, count); }

Losses Task::config_losses(const LossInput& input) const {
  TAPELINE_CHECK(!losses_.empty(), "the config has no loss, since the task has no `default_loss`");
  Losses all;
  for (size_t index = 0; index < losses_.size(); ++index) {
    const bool asks_for_autocast = losses_[index].under_autocast;
    const AutocastScope scope(device_.type, asks_for_autocast ? autocast_ : AutocastOptions{.enabled = false});
    LossInput own = input;
    if (!asks_for_autocast && is_low_precision(own.prediction.dtype()))
      own.prediction = own.prediction.to(DType::Float32);
    all.add(config_->loss[index].type, losses_[index](own), config_->loss[index].weight);
  }
  return all;
}

Losses Task::config_losses(const AutocastModel& network, const Tensor& input, const Tensor& target,
                           const Tensor& scored) const {
  const AutocastScope scope = network.autocast();
  Losses all;
  for (const Model::WeightedOutput& output : network.model.training_outputs(input))
    all.add(config_losses({output.prediction, target, scored}), output.weight);
  TAPELINE_CHECK(all.total.defined(), "the model gave no output");
  return all;
}

}  // namespace tapeline
