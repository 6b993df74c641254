// Autocast: each thread's scopes, each device type's rules, and the casts of an op's inputs.

#include <tapeline/autocast.h>
#include <tapeline/backend.h>
#include <tapeline/execution.h>
#include <tapeline/op.h>
#include <tapeline/registry.h>

#include <array>

#include "framework/autograd/tape.h"
#include "framework/engine/engine.h"
#include "framework/engine/op_scope.h"
#include "framework/engine/record.h"

namespace tapeline {
namespace {

constexpr std::array<std::string_view, 4> kPolicyNames{"fallthrough", "lower", "float32", "promote"};

struct ActiveScope {
  std::string device_type;
  bool enabled;
  DType dtype;
  CastPolicies policies;
};

/// A weight's cast value, good until the weight is written or the outermost scope ends.
struct CastWeight {
  Tensor weight;
  uint64_t version;
  Tensor value;
};

thread_local std::vector<ActiveScope> scopes;
thread_local std::vector<CastWeight> cast_weights;

Registry<AutocastRules>& rules_by_device_type() {
  static Registry<AutocastRules> registry("autocast device type",
                                          {{"cpu", {DType::BFloat16}}, {"cuda", {DType::Float16}}});
  return registry;
}

const AutocastRules& rules_of(std::string_view device_type) {
  if (device_type == "cuda" && portable_bits()) device_type = "cpu";
  const bool brings_its_own = !rules_by_device_type().has(device_type) && device_types().has(device_type);
  return brings_its_own ? device_types().at(device_type).autocast : rules_by_device_type().at(device_type);
}

const ActiveScope* innermost_scope(std::string_view device_type) {
  const auto found = std::find_if(scopes.rbegin(), scopes.rend(),
                                  [&](const ActiveScope& scope) { return scope.device_type == device_type; });
  return found == scopes.rend() ? nullptr : &*found;
}

CastPolicy policy_of(const Op& op, std::string_view device_type) {
  const ActiveScope* scope = innermost_scope(device_type);
  if (scope != nullptr && scope->policies.contains(op.name())) return scope->policies.at(op.name());
  const AutocastRules& rules = rules_of(device_type);
  if (rules.policies.contains(op.name())) return rules.policies.at(op.name());
  return rules.otherwise.value_or(op.definition().cast_policy);
}

Tensor cast_weight(const Tensor& weight, DType dtype) {
  const TensorState& state = TensorState::of(weight);
  const uint64_t version = state.storage->buffer->version;
  auto cached = std::ranges::find_if(cast_weights, [&](const CastWeight& entry) {
    return entry.weight.shares_storage(weight) && layout_of(entry.weight) == state.layout &&
           entry.value.dtype() == dtype;
  });
  if (cached == cast_weights.end()) {
    cached = cast_weights.insert(cached, {weight.detach(), version, weight.detach().to(dtype)});
  } else if (cached->version != version) {
    *cached = {weight.detach(), version, weight.detach().to(dtype)};
  }
  // Only the value is shared. Each use has its own tape entry, so gradients meet in the weight's own dtype.
  Tensor use = cached->value.detach();
  const OpScope scope("cast");
  record_gradient(use, {weight}, {}, pass_gradient);
  return use;
}

}  // namespace

std::string to_string(CastPolicy policy) { return std::string(kPolicyNames[static_cast<int>(policy)]); }

CastPolicy parse_cast_policy(std::string_view text) {
  const auto* found = std::ranges::find(kPolicyNames, text);
  if (found == kPolicyNames.end()) {
    fail<InputError>("'{}' is not a cast policy: write lower, float32, promote or fallthrough", text);
  }
  return static_cast<CastPolicy>(found - kPolicyNames.begin());
}

void register_autocast_rules(const std::string& device_type, AutocastRules rules) {
  rules_by_device_type().add(device_type, std::move(rules));
}

AutocastRules autocast_rules(std::string_view device_type) { return rules_of(device_type); }

AutocastScope::AutocastScope(std::string_view device_type, const AutocastOptions& options) {
  const ActiveScope* outer = innermost_scope(device_type);
  ActiveScope scope = outer != nullptr
                          ? *outer
                          : ActiveScope{std::string(device_type), true, autocast_rules(device_type).default_dtype};
  scope.enabled = options.enabled;
  scope.dtype = options.dtype.value_or(scope.dtype);
  TAPELINE_CHECK(!scope.enabled || is_low_precision(scope.dtype),
                 "autocast: the dtype must be float16 or bfloat16, not {}", to_string(scope.dtype));
  for (const auto& [name, policy] : options.policies) scope.policies[find_op(name).name()] = policy;
  scopes.push_back(std::move(scope));
}

AutocastScope::~AutocastScope() {
  scopes.pop_back();
  if (scopes.empty()) cast_weights.clear();
}

std::optional<DType> autocast_dtype(std::string_view device_type) {
  const ActiveScope* scope = innermost_scope(device_type);
  return scope != nullptr && scope->enabled ? std::optional(scope->dtype) : std::nullopt;
}

CastPolicy cast_policy(std::string_view op, std::string_view device_type) {
  return policy_of(find_op(op), device_type);
}

std::function<void()> under_present_autocast(std::function<void()> function) {
  return [function = std::move(function), present = scopes, casts = casts_next_op] {
    const ScopedValue same_scopes(scopes, present);
    const ScopedValue same_casts(casts_next_op, casts);
    const ScopedValue own_weights(cast_weights, {});
    function();
  };
}

std::optional<CastPolicy> apply_autocast(const Op& op, const std::vector<Tensor*>& inputs) {
  if (scopes.empty()) return std::nullopt;
  std::vector<Tensor*> eligible;
  for (Tensor* input : inputs) {
    if (input->defined() && is_floating(input->dtype()) && input->dtype() != DType::Float64) eligible.push_back(input);
  }
  if (eligible.empty()) return std::nullopt;
  const std::string device_type = eligible[0]->device().type;
  const std::optional<DType> lower = autocast_dtype(device_type);
  if (!lower) return std::nullopt;

  const CastPolicy policy = policy_of(op, device_type);
  if (policy == CastPolicy::Fallthrough) return policy;
  DType dtype = policy == CastPolicy::Lower ? *lower : DType::Float32;
  if (policy == CastPolicy::Promote) {
    dtype = eligible[0]->dtype();
    for (const Tensor* input : eligible) dtype = promote(dtype, input->dtype());
  }
  for (Tensor* input : eligible) {
    if (input->dtype() == dtype) continue;
    const bool is_weight = input->requires_grad() && !TensorState::of(*input).origin;
    *input = is_weight ? cast_weight(*input, dtype) : input->to(dtype);
  }
  return policy;
}

}  // namespace tapeline
