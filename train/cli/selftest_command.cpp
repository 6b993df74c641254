// `tapeline selftest`: holds a device to the CPU, so that anyone can confirm their GPU or XLA plugin.
#include <tapeline/check.h>
#include <tapeline/config.h>
#include <tapeline/execution.h>
#include <tapeline/grad_scaler.h>
#include <tapeline/losses.h>
#include <tapeline/op.h>
#include <tapeline/op_check.h>
#include <tapeline/ops.h>
#include <tapeline/random.h>
#include <tapeline/unet.h>

#include <bit>
#include <cmath>
#include <cstring>

#include "train/cli/command.h"
#include "train/cli/console.h"
#include "train/cli/json_output.h"

namespace tapeline::cli {
namespace {

using Failures = std::vector<std::string>;

/// A few steps of a small UNet on noise, whose sign is the label.
struct Training {
  const char* name;
  UNetOptions model;
  Shape batch;
  const char* precision;
  /// Of a loss, relative to the CPU's.
  double tolerance;

  struct Outcome {
    double loss;
    std::string fingerprint;
    bool operator==(const Outcome&) const = default;
  };

  std::vector<Outcome> run(const Device& device, FusionOptions fusion_options = {}, bool repeatable = true) const {
    const EngineSettings settings(fusion_options, repeatable);
    const RandomScope random(RandomStream(0, "selftest"));
    const AutocastOptions casts = autocast_options({.dtype = precision}, device);
    UNet net(model);
    net.to(device);
    Sgd optimizer(net.parameters(), {.lr = 0.05, .momentum = 0.9});
    GradScaler scaler({.enabled = casts.dtype == DType::Float16, .init_scale = 1024}, device);
    std::vector<Outcome> steps(4);
    for (Outcome& step : steps) {
      const Tensor x = randn(batch, DType::Float32, device);
      const Tensor labels = gt(x.select(1, 0), 0).to(DType::Int16);
      const Tensor loss = [&] {
        const AutocastScope autocast(device.type, casts);
        const Tensor logits = net(x);
        const Tensor entropy = cross_entropy(logits, labels);
        return entropy + dice_loss(logits, labels);
      }();
      scaler.scale(loss).backward();
      const GradientCheck gradients = check_gradients(net.parameters(), scaler.loss_scale());
      optimizer.record_step(gradients);
      optimizer.zero_grad();
      scaler.record_update(gradients.finite);
      const Fingerprint fingerprint(net.parameters());
      step = {loss.item(), fingerprint.read()};
    }
    return steps;
  }

  Failures check(const Device& device) const {
    Failures failures;
    const std::vector<Outcome> expected = run({}), found = run(device);
    const auto compare = [&](const std::vector<Outcome>& steps, double allowed, const char* how) {
      for (size_t i = 0; i < steps.size(); ++i) {
        if (std::abs(steps[i].loss - expected[i].loss) <= allowed * expected[i].loss) continue;
        failures.push_back(fmt::format("{}{}: the loss of step {} is {}, and {} on the CPU", name, how, i + 1,
                                       steps[i].loss, expected[i].loss));
      }
    };
    compare(found, tolerance, "");
    compare(run(device, {}, false), std::max(tolerance, 1e-2), ", not deterministic");
    if (run(device) != found) failures.push_back(fmt::format("{}: a second run has other bits", name));
    if (run(device, {.enabled = false}) != found)
      failures.push_back(fmt::format("{}: an unfused run has other bits", name));
    return failures;
  }

  Failures check_portable(const Device& device) const {
    const std::vector<Outcome> expected = run({}), found = run(device);
    const auto step = std::ranges::mismatch(found, expected).in1 - found.begin();
    if (step == std::ssize(found)) return {};
    return {fmt::format("{} with portable bits: step {} has the fingerprint {}, and {} on the CPU", name, step + 1,
                        found[step].fingerprint, expected[step].fingerprint)};
  }
};

/// Larger than the op table's samples, so that sums have several parts, and products take large tiles.
Failures check_large_products(const Device& device) {
  struct Case {
    const char* op;
    Shape x, weight;
    Options options;
  };
  Failures failures;
  for (const Case& each :
       {Case{"conv", {2, 8, 64, 64}, {128, 8, 3, 3}, {{"padding", Shape{1}}}},
        Case{"conv", {1, 16, 7, 21, 26}, {20, 16, 3, 3, 3}, {{"padding", Shape{1}}}},
        Case{"conv", {2, 12, 41, 38}, {40, 12, 3, 3}, {{"stride", Shape{2}}}},
        Case{"conv", {2, 12, 31, 30}, {12, 1, 7, 7}, {{"groups", 12}}}, Case{"matmul", {2, 130, 700}, {2, 700, 41}}}) {
    const auto fingerprint_on = [&](const Device& used) {
      const RandomScope random(RandomStream(0, "selftest"));
      const Tensor x = randn(each.x, DType::Float32, used).set_requires_grad();
      const Tensor weight = randn(each.weight, DType::Float32, used).set_requires_grad();
      const Tensor y = find_op(each.op)({x, weight}, each.options);
      sum(square(y)).backward();
      return Fingerprint({y, x.grad(), weight.grad()}).read();
    };
    if (fingerprint_on(device) == fingerprint_on({})) continue;
    failures.push_back(fmt::format("{} of {} by {} with portable bits: it has other bits than on the CPU", each.op,
                                   to_string(each.x), to_string(each.weight)));
  }
  return failures;
}

/// A GPU converts with instructions of its own. These values have every tie of both formats, and its upper neighbour.
Failures check_rounding(const Device& device) {
  std::vector<float> values(size_t{1} << 21);
  for (uint32_t i = 0; i < values.size(); ++i) values[i] = std::bit_cast<float>(i / 2 << 12 | i % 2);
  Failures failures;
  for (const DType dtype : {DType::Float16, DType::BFloat16}) {
    const auto fingerprint_on = [&](const Device& used) {
      const Tensor rounded = Tensor::from(values, {std::ssize(values)}, used).to(dtype);
      evaluate();
      return Fingerprint({rounded.to(DType::Float32)}).read();
    };
    if (fingerprint_on(device) != fingerprint_on({}))
      failures.push_back(fmt::format("rounding to {} gives other bits than on the CPU", to_string(dtype)));
  }
  return failures;
}

struct Check {
  std::string name;
  std::function<Failures(const Device&)> run;
};

/// Each sample in one dtype, and the dtypes in turn. Every op has at least as many checks as dtypes.
Failures check_in_turn(const OpCase& op, const Device& device) {
  Failures failures;
  OpCase one = op;
  for (size_t turn = 0; turn < std::max(op.samples.size(), op.dtypes.size()); ++turn) {
    one.samples = {op.samples[turn % op.samples.size()]};
    one.dtypes = {op.dtypes[(turn + 1) % op.dtypes.size()]};
    std::ranges::move(check_op(one, device), std::back_inserter(failures));
  }
  return failures;
}

std::vector<Check> all_checks(bool exhaustive, bool with_portable_bits) {
  std::vector<Check> checks;
  const auto add_portable = [&](std::string_view name, const std::function<Failures(const Device&)>& run) {
    if (!with_portable_bits) return;
    checks.push_back({fmt::format("portable bits {}", name), [run](const Device& device) {
                        const EngineSettings settings(fusion(), true, true);
                        return run(device);
                      }});
  };
  add_portable("rounding", check_rounding);
  add_portable("large products", check_large_products);
  for (const OpCase& op : op_table()) {
    checks.push_back({"op " + op.name, [&op, exhaustive](const Device& device) {
                        return exhaustive ? check_op(op, device) : check_in_turn(op, device);
                      }});
    if (op.library_kernels) add_portable(op.name, [&op](const Device& device) { return check_in_turn(op, device); });
  }
  const UNetOptions flat{.channels = {8, 16}};
  const UNetOptions deep{.dims = 3, .channels = {8, 16}, .norm = "instance"};
  for (const Training& training : {Training{"training 2-D float32", flat, {2, 1, 16, 16}, "float32", 1e-3},
                                   Training{"training 2-D float16", flat, {2, 1, 16, 16}, "float16", 1e-2},
                                   Training{"training 2-D bfloat16", flat, {2, 1, 16, 16}, "bfloat16", 5e-2},
                                   Training{"training 3-D float32", deep, {1, 1, 8, 8, 8}, "float32", 1e-3},
                                   Training{"training 3-D float16", deep, {1, 1, 8, 8, 8}, "float16", 1e-2}}) {
    checks.push_back({training.name, [training](const Device& device) { return training.check(device); }});
    add_portable(std::strchr(training.name, ' ') + 1,
                 [training](const Device& device) { return training.check_portable(device); });
  }
  return checks;
}

Failures failures_of(const Check& check, const Device& device) try {
  return check.run(device);
} catch (const Error& error) {
  return {check.name + ": " + error.what()};
}

}  // namespace

int selftest_command(Arguments& arguments) {
  std::string device_name = "cpu";
  Words only;
  bool exhaustive = false;
  arguments.add("--device", "DEVICE", device_name, "cpu, cuda, cuda:N, xla or xla:N. Default: cpu");
  arguments.add("--only", "WORDS", only, "Runs only the checks whose names hold this; may be repeated");
  arguments.flag("--exhaustive", exhaustive,
                 "Runs each sample in every dtype on XLA too, where each costs a compilation");
  arguments.parse();
  const Device device = Device::parse(device_name);
  require_device(device);
  std::vector<Check> checks = all_checks(exhaustive || device.type != "xla", device.type == "cuda");
  std::erase_if(checks, [&](const Check& check) {
    const auto matches = [&](const std::string& words) { return check.name.find(words) != std::string::npos; };
    return !only.empty() && std::ranges::none_of(only, matches);
  });
  if (checks.empty()) fail<InputError>("no check has such a name; they are named like 'op conv' and 'training 2-D'");

  fmt::print(stderr, "Running {} checks on {}\n", checks.size(), to_string(device));
  const Console shows_compiling;
  if (device != Device{}) {
    // Planning everything first lets the device compile its kernels together, on all cores.
    const Trace rehearsal(Trace::Mode::PlanOnly);
    for (const Check& check : checks) failures_of(check, device);
  }
  Failures failures;
  size_t passed = 0;
  for (const Check& check : checks) {
    const Failures own = failures_of(check, device);
    passed += own.empty() ? 1 : 0;
    failures.insert(failures.end(), own.begin(), own.end());
  }
  if (arguments.json) {
    print_json({{"device", to_string(device)}, {"checks", checks.size()}, {"passed", passed}, {"failures", failures}});
  } else {
    for (const std::string& failure : failures) fmt::print("{}\n", failure);
    fmt::print("{} of {} checks passed on {}\n", passed, checks.size(), to_string(device));
  }
  return failures.empty() ? kDone : kFailed;
}

}  // namespace tapeline::cli
