#include <tapeline/check.h>
#include <tapeline/options.h>

#include <cmath>

namespace tapeline {
namespace {

template <class Kind>
const Kind& get(const Options& options, std::string_view name, const char* kind) {
  const auto found = options.values().find(name);
  if (found == options.values().end()) fail<InputError>("the option '{}' is missing", name);
  const Kind* value = std::get_if<Kind>(&found->second);
  if (value == nullptr) fail<InputError>("the option '{}' must be {}", name, kind);
  return *value;
}

}  // namespace

double Options::number(std::string_view name) const { return get<double>(*this, name, "a number"); }

std::vector<double> Options::numbers(std::string_view name) const {
  return get<std::vector<double>>(*this, name, "a list of numbers");
}

Shape Options::integers(std::string_view name) const {
  Shape result;
  for (const double value : get<std::vector<double>>(*this, name, "a list of whole numbers")) {
    if (value != std::floor(value) || std::abs(value) > 0x1p53) {
      fail<InputError>("the option '{}' must hold whole numbers, not {}", name, value);
    }
    result.push_back(static_cast<int64_t>(value));
  }
  return result;
}

std::string Options::text(std::string_view name) const { return get<std::string>(*this, name, "text"); }

Options Options::over(const Options& defaults, std::string_view owner) const {
  Options result = defaults;
  for (const auto& [name, value] : values_) {
    if (!defaults.has(name)) {
      std::string known;
      for (const auto& entry : defaults.values_) known += (known.empty() ? "" : ", ") + entry.first;
      fail<InputError>("{} has no option '{}' (it has: {})", owner, name, known.empty() ? "none" : known);
    }
    result.set(name, value);
  }
  return result;
}

}  // namespace tapeline
