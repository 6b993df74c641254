// The optimizers that a config can name, and their options.
#include <tapeline/optimizer.h>

namespace tapeline {
namespace {

using namespace option;

Table table_of(SgdOptions& o) {
  return {{"lr", &o.lr, number()},
          {"weight_decay", &o.weight_decay, number(), "adds this share of a weight to its gradient"},
          {"momentum", &o.momentum, number(), "the share of the last direction that is kept"},
          {"dampening", &o.dampening, number(kShare), "the share of a gradient that is kept out of the momentum"},
          {"nesterov", &o.nesterov, flag(), "needs momentum, and no dampening"}};
}

Table table_of(AdamOptions& o) {
  return {{"lr", &o.lr, number()},
          {"weight_decay", &o.weight_decay, number(), "0.01 for adamw and 0 for adam unless given"},
          {"betas", &o.betas, list_of(number(kBelowOne), 2, 2), "the decay rates of the two moments"},
          {"eps", &o.eps, number(), "is added to the root of the second moment"},
          {"amsgrad", &o.amsgrad, flag(), "divides by the largest second moment so far"}};
}

template <class Kind, class KindOptions>
void add_optimizer(Registry<OptimizerFactory>& registry, const char* name) {
  static KindOptions defaults;
  const auto make = [name](std::vector<Tensor> parameters, const Options& given) {
    KindOptions options;
    assign(table_of(options), given, name);
    auto optimizer = std::make_unique<Kind>(std::move(parameters), options);
    optimizer->replayable = true;
    return optimizer;
  };
  registry.add(name, make, table_of(defaults));
}

}  // namespace

Registry<OptimizerFactory>& optimizers() {
  static auto* registry = [] {
    auto* all = new Registry<OptimizerFactory>("optimizer");
    add_optimizer<AdamW, AdamOptions>(*all, "adamw");
    add_optimizer<Adam, AdamOptions>(*all, "adam");
    add_optimizer<Sgd, SgdOptions>(*all, "sgd");
    return all;
  }();
  return *registry;
}

}  // namespace tapeline
