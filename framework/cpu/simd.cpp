#include "framework/cpu/simd.h"

#include <tapeline/check.h>
#include <tapeline/execution.h>
#include <tapeline/text.h>

#include <cstdlib>

namespace tapeline {
namespace {

std::string name_of(int64_t target) {
  return target == HWY_AVX3 ? "avx512" : target == HWY_AVX2 ? "avx2" : target == HWY_NEON ? "neon" : "portable";
}

/// Asking Highway resets its choice, so it is asked once.
const std::vector<int64_t>& targets() {
  static const std::vector<int64_t> kTargets = hwy::SupportedAndGeneratedTargets();
  return kTargets;
}

void choose(std::string_view name) {
  for (const int64_t target : targets()) {
    if (name_of(target) == name) return hwy::GetChosenTarget().Update(target);
  }
  fail<InputError>("this CPU has no instruction set '{}' (it has: {})", name, join(instruction_sets(), ", "));
}

std::string& chosen_name() {
  static std::string name = [] {
    const char* wanted = std::getenv("TAPELINE_ISA");
    std::string first = wanted != nullptr ? wanted : instruction_sets().front();
    choose(first);
    return first;
  }();
  return name;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const int64_t target : targets()) names.push_back(name_of(target));
  return names;
}

std::string instruction_set() { return chosen_name(); }

void set_instruction_set(std::string_view name) {
  evaluate();
  std::string& chosen = chosen_name();
  choose(name);
  chosen = name;
}

}  // namespace tapeline
