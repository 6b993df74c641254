// A program that follows the manual of version 0.1.0. It has to compile, and print answers.txt.

#include <tapeline/op_check.h>
#include <tapeline/tapeline.h>

#include <cstdio>

using namespace tapeline;

namespace {

void say(const std::string& name, double value) { std::printf("%s %.9g\n", name.c_str(), value); }

/// One number that depends on each element and its place.
void say(const std::string& name, const Tensor& tensor) {
  double total = 0, place = 0;
  for (const double value : tensor.to_vector<double>()) total += (value + 3) * (value + 3) * (2 + math::sin(++place));
  say(name, total);
}

void tensors_and_ops() {
  const Tensor x = randn({2, 4, 6, 5}), y = rand({4, 1, 1}) + 0.5, matrix = randn({3, 5});
  const Tensor labels = argmax(x.slice(1, 0, 3), 1), weight = randn({4, 2, 3, 3}), gain = y.flatten();
  say("views", x.permute({0, 2, 3, 1}).select(0, 1).slice(0, 1, 6, 2).transpose(0, 2).reshape({-1, 3}));
  say("arithmetic", lerp(x * y - 1, pow(y, x), 0.3) / y + clamp(x, -1, 1) + where(gt(x, 0), minimum(x, y), -x));
  say("functions", exp(x) + log(y) + erf(x) + sin(x) * cos(x) + sqrt(y) + floor(x) + abs(x) + square(x));
  say("activations", relu(x) + leaky_relu(x, 0.2) + sigmoid(x) + tanh(x) + silu(x) + gelu(x));
  say("reductions", sum(x, {1}) + mean(x, {1}) + var(x, {1}, 0) + amax(x, {1}) - amin(x, {1}));
  say("softmax", softmax(x, 1) + log_softmax(x, -1));
  say("joins", flip(pad(cat({x, stack({x.select(0, 0)})}), {1, -1, 2, 0}, 7), {0, 3}));
  say("products", linear(x, matrix, ones({3})) + matmul(x, matrix.transpose(0, 1)));
  say("conv", conv(x, weight, gain, {{2}, {1}, {1}, 2}));
  say("conv_transpose", conv_transpose(x, weight, {}, {{2}, {1}, {1}, 1, {1}}));
  say("pools", max_pool(x, {2}) + avg_pool(x, {3}, {2}, {1}).slice(3, 0, 2));
  say("upsample", upsample(x, {{9, 7}, {}, UpsampleMode::Cubic, true}));
  say("batch_norm", batch_norm(x, zeros({4}), ones({4}), gain, gain, true) + batch_norm(x, gain, gain));
  say("other_norms", instance_norm(x, gain) + group_norm(x, 2, {}, gain) + layer_norm(x, {6, 5}));
  say("cross_entropy", cross_entropy(x, labels, gain, 2).item());
  say("focal", focal_loss(x, labels, 1.5).item());
  say("dice", dice_loss(x, labels).item());
  say("bce", binary_cross_entropy_with_logits(x, sigmoid(x * y)).item());
  say("mse", mse_loss(x, x * y, gt(y, 1)).item());
  say("l1", losses().at("l1")({})({x, x * y, {}}).item());
  say("by_name", find_op("leaky_relu")({x}, {{"negative_slope", 0.5}}));
  say("matmul_by_name", find_op("matmul")({x.select(0, 0), x.select(0, 1).transpose(1, 2)}));
  say("out", mul(x, 2, zeros({2, 4, 6, 5}).fill_(1)));
  say("fingerprint", static_cast<double>(Fingerprint({x}).read().size()));
  say("stream", RandomStream(3, "purpose", 4).normal());
}

void custom_ops() {
  const Op& cube = register_op(
      {"cube",
       1,
       CastPolicy::Float32,
       true,
       {{"gain", 2}},
       [](const Exprs& x, const Options& o) { return x[0] * x[0] * x[0] * o.number("gain"); },
       [](const Exprs& x, const Expr& g, const Options& o) { return Exprs{3 * x[0] * x[0] * g * o.number("gain")}; }});
  OpDefinition reverse{"reverse"};
  reverse.deterministic = true;
  reverse.shape_rule = [](const std::vector<TensorSpec>& inputs, const Options&) { return inputs; };
  reverse.kernels["cpu"] = [](const KernelCall& call) {
    const float* values = call.inputs[0].as<float>();
    std::reverse_copy(values, values + call.inputs[0].shape.product(), call.outputs[0].as<float>());
  };
  reverse.gradient = [](const GradientCall& call) { return find_op("reverse").call({call.gradient}); };
  const Tensor x = randn({7}).set_requires_grad();
  sum(register_op(reverse)({cube({x})}) * arange(7)).backward();
  say("custom_gradient", x.grad());
  const auto call = [&](const std::vector<Tensor>& inputs) { return cube({inputs[0]}); };
  const auto reference = [](const std::vector<double>& v) { return 2 * v[0] * v[0] * v[0]; };
  say("check_op", static_cast<double>(check_op(pointwise_case("cube", 1, call, reference)).size()));
  const AutocastScope autocast("cpu", {true, DType::BFloat16, {{"cube", CastPolicy::Lower}}});
  say("autocast", size_of(cube({x}).dtype()));
  for (const char* op : {"conv", "conv_backward", "digest", "max_pool_backward", "resample", "uniform", "upsample"}) {
    say(std::string("policy_of_") + op, static_cast<int>(cast_policy(op, "cpu")));
  }
}

struct Network : Module {
  Tensor forward(const Tensor& x) override { return head(mean(relu(norm(filter(x))), {2, 3})) * gain + shift; }

  Conv& filter = add_module<Conv>("filter", 1, 3, Shape{3, 3}, ConvOptions(), false);
  BatchNorm& norm = add_module<BatchNorm>("norm", 3);
  Linear& head = add_module<Linear>("head", 3, 2);
  Tensor gain = register_parameter("gain", ones({2}));
  Tensor shift = register_buffer("shift", arange(2));
};

class Fading : public Optimizer {
 public:
  explicit Fading(std::vector<Tensor> parameters) : Optimizer(std::move(parameters), 0.1, {"total"}) {}

 private:
  void begin_step(const Tensor& number) override { rate_ = (lr() / number).to(DType::Float32); }
  Tensor update(const Tensor& parameter, const Tensor& gradient, std::vector<Tensor>& slots) override {
    slots[0] = slots[0] + gradient;
    return parameter - slots[0] * rate_;
  }

  Tensor rate_;
};

void training_by_hand() {
  optimizers().add("fading", [](std::vector<Tensor> parameters, const Options&) {
    return std::make_unique<Fading>(std::move(parameters));
  });
  for (const std::string name : {"sgd", "adam", "adamw", "fading"}) {
    Network network;
    const auto optimizer = optimizers().at(name)(network.parameters(), {});
    GradScaler scaler({true, 1024, 2, 0.5, 2});
    Ema ema(network.state_dict(), 0.5);
    const Schedule schedule{"cosine", 0.05, 5, 1};
    const Tensor images = randn({4, 1, 6, 6});
    for (int step = 1; step <= 5; ++step) {
      optimizer->set_lr(schedule.at(step));
      optimizer->zero_grad();
      scaler.scale(mean(square(network(images)))).backward();
      scaler.step(*optimizer, 1.0);
      ema.update();
    }
    save_safetensors("weights.safetensors", {ema.state_dict(), {{"by", name}}});
    network.load_state_dict(load_safetensors("weights.safetensors").tensors);
    network.eval();
    say(name + "_output", network(images));
    say(name + "_scale", scaler.loss_scale().item());
    say(name + "_steps", TensorFile{optimizer->state_dict()}.find("steps").item());
  }
  UNet unet({2, 1, 3, {4, 6}, "group", "gelu", {}, "transposed", false, "residual", "strided", true});
  const Tensor images = randn({1, 1, 8, 8});
  Trace trace(Trace::Mode::Profile);
  say("unet", unet(images));
  say("traced", trace.report().kernels.empty() ? 0 : 1);
}

void trainer_and_predictor(const std::filesystem::path& pictures) {
  Config config;
  config.model.options.set("channels", Shape{3, 4});
  config.data.train = {pictures / "images", pictures / "masks"};
  config.data.val = 0.25;
  config.data.normalize = {{Normalization::Percentile}};
  config.data.classes = {{0, "ground"}, {100, "disc"}, {200, "bar"}};
  config.train = {3, {}, 2};
  struct : Monitor {
    void stepped(const StepRecord& record, int64_t) override {
      say("loss_" + std::to_string(record.step), record.loss);
    }
  } monitor;
  say("trained_steps", static_cast<double>(train(config, {"run"}, monitor).step));
  say("verified_steps", static_cast<double>(verify_run("run").equal_steps));
  say("identical", diff_runs("run", "run").identical ? 1 : 0);
  say("differences",
      static_cast<double>(differences(validated(config), parse_config(to_yaml(validated(config)), "a")).size()));

  Predictor predictor(pictures / "run", {{}, "float32", {}, 64, false, true});
  const Prediction prediction = predictor.predict(read_image(list_images(pictures / "images")[1], {2}));
  say("probabilities", Tensor::from(prediction.probabilities.values, {14, 18, 3}));
  write_image("mask" + result_extension(prediction.result), prediction.result);
  say("mask", Tensor::from(read_image("mask.png").values, {14, 18}));
  say("score", predictor.evaluate({pictures / "images", pictures / "masks"}).score);
}

}  // namespace

int main(int, char** arguments) try {
  manual_seed(5);
  tensors_and_ops();
  custom_ops();
  training_by_hand();
  trainer_and_predictor(std::filesystem::path(arguments[1]) / "pictures");
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
