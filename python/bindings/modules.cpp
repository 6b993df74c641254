// Models, losses and optimizers: the registered ones for Python, and Python's for the registries.

#include <tapeline/ema.h>
#include <tapeline/grad_scaler.h>
#include <tapeline/losses.h>
#include <tapeline/model.h>
#include <tapeline/schedule.h>

#include "bindings.h"

namespace tapeline::python {

Peer made_by(const Peer& factory, const Options& options) { return factory.call<Peer>("__call__", options); }

Model* ModelRef::operator->() const {
  if (model.expired()) throw Error("this model is the trainer's, and was only lent for one call");
  return model.lock().get();
}

namespace {

using Outputs = std::vector<std::pair<Tensor, double>>;

/// A Python module, as a flat list of its tensors.
class PythonModel : public Model {
 public:
  explicit PythonModel(Peer module) : module_(std::move(module)) {
    for (const auto& [name, tensor, is_parameter] :
         module_.call<std::vector<std::tuple<std::string, Tensor, bool>>>("tensors")) {
      const bool learns = tensor.requires_grad();
      is_parameter ? void(register_parameter(name, tensor).set_requires_grad(learns))
                   : void(register_buffer(name, tensor));
    }
  }

  const Peer& code() const { return module_; }
  Tensor forward(const Tensor& x) override { return forward_with(x, {}); }
  Tensor forward_with(const Tensor& x, const std::vector<Tensor>& conditions) override {
    return module_.call<Tensor>("forward", x, conditions, is_training());
  }
  int64_t total_stride() const override { return module_.call<int64_t>("total_stride"); }
  Shape axis_strides(int dims) const override { return module_.call<Shape>("axis_strides", dims); }

  std::vector<WeightedOutput> training_outputs(const Tensor& x) override {
    std::vector<WeightedOutput> outputs;
    for (const auto& [prediction, weight] : module_.call<Outputs>("training_outputs", x, is_training()))
      outputs.push_back({prediction, weight});
    return outputs;
  }

 private:
  Peer module_;
};

ModelRef owning(const std::shared_ptr<Model>& model) { return {model, model}; }

Outputs training_outputs(const ModelRef& model, const Tensor& x) {
  Outputs outputs;
  for (const auto& [prediction, weight] : model->training_outputs(x)) outputs.emplace_back(prediction, weight);
  return outputs;
}

}  // namespace

// clang-format off
void bind_modules(nb::module_& core) {
  using Tensors = const std::vector<Tensor>&;
  nb::class_<ModelRef> model(core, "Model");
  def(core, "make_model", +[](Text type, const Options& options) { return owning(models().at(type)(options)); });
  def(core, "model_of", +[](const Peer& module) { return owning(std::make_shared<PythonModel>(module)); });
  model.def("code", [](const ModelRef& self) {
    const auto* own = dynamic_cast<const PythonModel*>(self.operator->());
    return nb::borrow(own != nullptr ? own->code().object() : nb::none());
  });
  def(model, "is_training", +[](const ModelRef& self) { return self->is_training(); });
  def(model, "forward", +[](const ModelRef& self, const Tensor& x, Tensors more) { return self->forward_with(x, more); });
  def(model, "training_outputs", training_outputs);
  def(model, "axis_strides", +[](const ModelRef& self, int dims) { return self->axis_strides(dims); });
  def(model, "total_stride", +[](const ModelRef& self) { return self->total_stride(); });
  def(model, "tensors", +[](const ModelRef& self) { return self->named_tensors(); });
  def(model, "parameters", +[](const ModelRef& self) { return self->named_parameters(); });
  def(model, "load", +[](const ModelRef& self, const NamedTensors& state) { self->load_state_dict(state); });
  def(model, "train", +[](const ModelRef& self, bool training) { self->train(training); });
  def(model, "freeze", +[](const ModelRef& self, Tensors some, bool frozen) { frozen ? self->freeze(some) : self->unfreeze(some); });
  def(model, "move", +[](const ModelRef& self, const Device& device) { self->to(device); });
  def(model, "cast", +[](const ModelRef& self, DType dtype) { self->to(dtype); });

  nb::class_<Optimizer> optimizer(core, "Optimizer");
  def(core, "make_optimizer", +[](Text type, Tensors all, const Options& options) { return optimizers().at(type)(all, options); });
  def(optimizer, "step", +[](Optimizer& self) { self.step(); });
  def(optimizer, "zero_grad", +[](Optimizer& self) { self.zero_grad(); });
  def(optimizer, "state", +[](Optimizer& self) { return self.state_dict(); });
  def(optimizer, "lr", +[](Optimizer& self) { return self.lr(); });
  def(optimizer, "set_lr", +[](Optimizer& self, double lr) { self.set_lr(lr); });
  def(optimizer, "add_group", +[](Optimizer& self, Tensors some, double lr_scale, std::optional<double> weight_decay) {
    self.add_group({some, lr_scale, weight_decay});
  });
  def(core, "clip_grad_norm", clip_grad_norm);
  def(core, "scheduled_lr", +[](Text type, double lr, int64_t total, int64_t warmup, double min_lr, const Options& options, int64_t step) {
    return Schedule{type, lr, total, warmup, min_lr, options}.at(step);
  });

  nb::class_<GradScaler> scaler(core, "GradScaler");
  def(core, "make_scaler", +[](bool enabled, double scale, double growth, double backoff, int64_t interval, double floor, const Device& device) {
    return std::make_unique<GradScaler>(GradScalerOptions{enabled, scale, growth, backoff, interval, floor}, device);
  });
  def(scaler, "scale", +[](GradScaler& self, const Tensor& loss) { return self.scale(loss); });
  def(scaler, "step", +[](GradScaler& self, Optimizer& stepped, std::optional<double> norm) { return self.step(stepped, norm); });
  def(scaler, "state", +[](GradScaler& self) { return self.state_dict(); });

  nb::class_<Ema> ema(core, "Ema");
  def(core, "make_ema", +[](const NamedTensors& followed, double decay) { return std::make_unique<Ema>(followed, decay); });
  def(ema, "update", +[](Ema& self) { self.update(); });
  def(ema, "state", +[](Ema& self) { return self.state_dict(); });

  def(core, "register_model", +[](Text name, const Peer& factory) {
    models().add(name, [factory](const Options& options) { return std::make_unique<PythonModel>(made_by(factory, options)); });
  });
  def(core, "register_loss", +[](Text name, const Peer& factory) {
    losses().add(name, [factory](const Options& options) -> Loss {
      return [loss = made_by(factory, options)](const LossInput& x) {
        return loss.call<Tensor>("__call__", x.prediction, x.target, x.scored);
      };
    });
  });
  def(core, "register_schedule", +[](Text name, const Peer& factory) {
    schedules().add(name, [factory](const Options& options) -> Decay {
      return [decay = made_by(factory, options)](int64_t done, int64_t total) { return decay.call<double>("__call__", done, total); };
    });
  });
}
// clang-format on

}  // namespace tapeline::python
