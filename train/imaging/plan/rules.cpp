// Divides the time: tries a config, sizes the real one by its speed, and fills the minutes with steps.
#include "train/imaging/plan/rules.h"

#include <fmt/format.h>
#include <tapeline/check.h>
#include <tapeline/text.h>

#include <cmath>

namespace tapeline::plan {
namespace {

/// The config that is timed first is the one for this much work, whose width is 16.
constexpr double kTrialWork = 6e7;
constexpr double kLeastWork = 1e5;
/// Of the time, at most.
constexpr double kValidationShare = 0.1;
/// A ResNet's pretrained features beat a small UNet's speed once there is time to train its decoder.
constexpr double kLeastPretrainedWork = 1.2e8;
constexpr int64_t kFewestSteps = 20;

double train_cases(const Facts& facts, const Config& config) {
  const auto* share = std::get_if<double>(&config.data.val);
  return static_cast<double>(facts.cases) * (1 - (share != nullptr ? *share : 0));
}

/// The loader reads cases beside the steps, which slows them, and they wait for it if it is slower.
double seconds_for(double steps, const Costs& costs, double batch, double cases) {
  const auto phase = [&](double count, double share_read) {
    const double reading = batch * share_read * costs.reading;
    return count * std::max(costs.step + reading / costs.threads, reading / costs.loader_threads);
  };
  const double first_pass = std::min(steps, cases / batch);
  return phase(first_pass, 1) + phase(steps - first_pass, 1 - costs.cached_share);
}

/// `seconds_per_case` is for a validation.
void choose_split(const Facts& facts, double seconds, double seconds_per_case, Draft& draft) {
  if (facts.val_cases > 0) return;
  const auto cases = static_cast<double>(facts.cases);
  if (cases < 5 && draft.given("train.patience") == nullptr)
    return draft.choose("data.val", "0", "so few cases are all needed to learn; `train --folds` gives a score");
  const double affordable = std::max(1.0, std::floor(kValidationShare * seconds / seconds_per_case));
  const double tenth = std::max(1.0, std::round(cases / 10));
  const double held = std::min(affordable, tenth);
  draft.choose("data.val", fmt::format("{:.3g}", std::min(held / cases, 0.5)),
               fmt::format("scores {:.0f} of {:.0f} cases; {}", held, cases,
                           held == tenth ? "the rest teach" : "more would take too long"));
}

void choose_encoder(const Facts& facts, double work, const std::string& obstacle, Draft& draft) {
  const Config config = draft.config();
  if (config.model.type == "resnet_unet" && config.model.init_from.empty())
    draft.choose("model.encoder_weights", "imagenet", "a ResNet learns slowly from random weights");
  const config::YamlNode* model = draft.given("model");
  // Any other setting is a UNet's.
  const auto suits_any = [](const config::YamlNode& node) {
    return node.key == "dims" || node.key.ends_with("_channels");
  };
  if (model != nullptr && !std::ranges::all_of(model->children, suits_any)) return;
  const bool suits = facts.is_photo && config.model.dims == 2 && config.data.task != ImageTaskKind::Regression &&
                     std::min(facts.size[1], facts.size[2]) >= 96;
  if (suits && work >= kLeastPretrainedWork && obstacle.empty()) {
    draft.choose("model.type", "resnet_unet",
                 "these are colour pictures, and there is time to adapt a pretrained encoder");
    draft.choose("model.encoder_weights", "imagenet", "downloaded once");
    return;
  }
  if (suits && work >= kLeastPretrainedWork)
    draft.warnings.push_back("a pretrained encoder would suit these photos, but the plan has none, since " + obstacle);
  draft.choose("model.type", "unet",
               !suits             ? "encoders are pretrained for classes in colour photos, which this is not"
               : obstacle.empty() ? "a pretrained encoder would get too few steps in this time"
                                  : fmt::format("no pretrained encoder, since {:.160}", obstacle));
}

/// In a short run the Dice loss alone does not lift a tiny class above its neighbours.
void choose_cross_entropy(const Facts& facts, Draft& draft) {
  std::vector<std::string> weights;
  for (const double share : facts.class_shares)
    weights.push_back(about(share > 0 && !weights.empty() ? std::clamp(0.01 / share, 1.0, 100.0) : 1));
  if (std::ranges::count(weights, "1") == std::ssize(weights))
    return draft.choose("loss.cross_entropy", "1", "gives every pixel a gradient from the start");
  draft.choose("loss.cross_entropy", fmt::format("{{class_weights: [{}]}}", join(weights, ", ")),
               "classes with under 1% of the pixels count as if they had that many");
}

void choose_optimizer(const Facts& facts, Draft& draft) {
  const Config config = draft.config();
  const config::YamlNode* loss = draft.given("loss");
  const auto is_term = [](const config::YamlNode& node) { return node.kind != config::YamlNode::Null; };
  if (loss == nullptr || std::ranges::none_of(loss->children, is_term)) {
    if (config.data.task == ImageTaskKind::Regression) {
      draft.choose("loss.l1", "1", "keeps edges sharper than mse");
    } else {
      choose_cross_entropy(facts, draft);
      draft.choose("loss.dice", "1", "makes a rare class count as much as a common one");
    }
  }
  const bool is_trained = !config.model.init_from.empty() || !config.model.encoder_weights.empty();
  draft.choose("optimizer.type", "adamw", "needs far fewer steps than SGD");
  if (config.optimizer.type == "sgd") {
    draft.choose("optimizer.lr", "0.01", "as in nnU-Net");
    draft.choose("optimizer.momentum", "0.9", "SGD is slow without it");
  } else if (config.optimizer.type == "adamw" || config.optimizer.type == "adam") {
    // Adam's steps add up over a unit's inputs, so wider models need smaller ones.
    const double lr = is_trained ? 1e-3 : std::min(6e-3, 0.064 / static_cast<double>(unet_of(config).channels[0]));
    draft.choose(
        "optimizer.lr", fmt::format("{:.2g}", lr),
        is_trained ? "low, so that trained weights keep what they know" : "high, as suits a short run of this width");
    if (config.optimizer.type == "adamw") draft.choose("optimizer.weight_decay", "0.05", "against learning by heart");
  }
  if (config.optimizer.type == "adamw" && !config.model.encoder_weights.empty())
    draft.choose("optimizer.groups",
                 fmt::format("[{{match: 'encoder.*', lr_scale: 0.3, weight_decay: {}}}]",
                             draft.config().optimizer.options.number("weight_decay", 0)),
                 "the encoder is nearly right already");
  draft.choose("schedule.type", "cosine", "the rate falls to 0, which settles the weights");
}

/// Gives the run's seconds.
double choose_length(const Facts& facts, double seconds, const Costs& costs, Draft& draft) {
  const Config config = draft.config();
  const double cases = train_cases(facts, config), batch = static_cast<double>(config.train.batch_size);
  const double scored = static_cast<double>(facts.cases + facts.val_cases) - cases;
  // Few cases would pick a checkpoint by chance. A long run shows its progress all the same.
  const double wanted = scored >= 20 || seconds > 1200 ? 5 : 1;
  const double rounds = std::clamp(std::floor(kValidationShare * seconds / (costs.validation + 1e-3)), 1.0, wanted);
  const auto total = [&](double steps) {
    const double every = static_cast<double>(config.train.validate_every.value_or(0));
    return costs.start + (every > 0 ? std::ceil(steps / every) : rounds) * costs.validation +
           seconds_for(steps, costs, batch, cases);
  };

  double steps = kFewestSteps;
  for (int more = 1 << 30; more >= 1; more /= 2) steps += total(steps + more) <= seconds ? more : 0;
  const double unit = steps >= 500 ? 10 : 1;
  steps = std::floor(steps / unit) * unit;
  if (config.train.epochs) {
    const double per_case = config.data.slices ? facts.size[0] : 1;
    steps = std::ceil(static_cast<double>(*config.train.epochs) * cases * per_case / batch);
  } else {
    draft.choose("train.steps", fmt::format("{:.0f}", steps),
                 fmt::format("a step takes {} ms here, on {} thread{}", about(1e3 * costs.step), costs.threads,
                             costs.threads == 1 ? "" : "s"));
    steps = static_cast<double>(draft.config().train.steps);
  }
  draft.choose("schedule.warmup_steps", fmt::format("{:.0f}", std::min(std::floor(steps / 20), 500.0)),
               "Adam's first estimates are too rough for the full rate");
  draft.choose("train.validate_every", fmt::format("{:.0f}", std::ceil(steps / rounds)),
               scored == 0   ? "only the report is written, at the end"
               : wanted == 1 ? "only at the end: so few cases would pick a checkpoint by chance"
                             : fmt::format("a validation takes {} s", about(costs.validation)));
  draft.choose("train.checkpoint_every", fmt::format("{:.0f}", std::ceil(std::min(steps, 60 / costs.step))),
               "at least once a minute");
  return total(steps);
}

/// Times the plan for `work`, or the largest smaller one that can be trained. `design` fills a draft.
Costs fit(const std::function<Draft(double, const std::string&)>& design, double work, const CostFunction& cost,
          bool rough, Draft& draft) {
  std::string no_encoder, tried;
  for (Costs costs; true;) {
    draft = design(work, no_encoder);
    const Config config = draft.config();
    if (to_yaml(config) != tried) costs = cost(config, rough);
    tried = to_yaml(config);
    if (costs.obstacle.empty()) return costs;
    if (config.model.type == "resnet_unet" && no_encoder.empty()) {
      no_encoder = costs.obstacle;
      continue;
    }
    work /= 3;
    if (work < kLeastWork) throw InputError(costs.obstacle);
  }
}

}  // namespace

std::string about(double value) { return fmt::format("{:g}", std::stod(fmt::format("{:.2g}", value))); }

double choose_settings(const Facts& facts, const Budget& budget, const CostFunction& cost, Draft& draft) {
  const Draft open = draft;
  const double seconds = 60 * budget.minutes;
  // The trial keeps the data as it was surveyed, so that it need not be read again.
  const Costs trial = fit(
      [&](double work, const std::string&) {
        Draft next = open;
        choose_network(facts, work, next);
        return next;
      },
      kTrialWork, cost, true, draft);
  const Config tried = draft.config();
  const double width = tried.model.type == "unet" ? static_cast<double>(unet_of(tried).channels[0]) / 16 : 2;
  const double seconds_per_pixel = trial.step /
                                   static_cast<double>(tried.train.batch_size * tried.data.patch.product()) /
                                   std::pow(width, width < 1 ? 0.75 : 1.5);
  const double work = std::max(kLeastWork, std::max(0.92 * seconds - trial.start, seconds / 4) / seconds_per_pixel);

  const Costs costs = fit(
      [&](double own_work, const std::string& no_encoder) {
        Draft next = open;
        choose_encoder(facts, own_work, no_encoder, next);
        const Facts resampled = choose_data(facts, work, budget, next);
        choose_network(resampled, own_work, next);
        choose_sampling(resampled, work, next);
        // A pass without gradients takes a third of a step's time.
        choose_split(facts, seconds, trial.reading + product(resampled.size) * seconds_per_pixel / 3, next);
        choose_optimizer(facts, next);
        return next;
      },
      work, cost, false, draft);
  return choose_length(facts, seconds, costs, draft) / 60;
}

}  // namespace tapeline::plan
