// A tensor's storage: making it, reading it, copying and converting it.

#include <tapeline/tensor.h>

#include <numeric>

#include "framework/autograd/tape.h"
#include "framework/engine/engine.h"
#include "framework/engine/op_scope.h"
#include "framework/engine/record.h"

namespace tapeline {
namespace {

Shape order_of(MemoryFormat format, int rank) {
  return format == MemoryFormat::ChannelsLast ? channels_last_order(rank) : natural_order(rank);
}

Tensor taped_copy(std::string_view name, const Tensor& source, DType dtype, const Shape& order) {
  const OpScope scope(name);
  Tensor result = copy_as(source, Layout::dense(source.shape(), dtype, order));
  record_gradient(result, {source}, {}, pass_gradient);
  if (Capture* capture = current_capture)
    dtype == source.dtype() ? capture->tensor_copied(source, result) : capture->tensor_made("cast", source, result, {});
  return result;
}

Tensor filled(const Layout& layout, double value, Engine& engine) {
  const OpScope scope("fill");
  Tensor result = allocate_tensor(layout, engine);
  copy_into(result, value, Write::Fresh);
  if (Capture* capture = current_capture) capture->tensor_made("full", {}, result, {{"value", value}});
  return result;
}

const Tensor& overwrite(std::string_view name, const Tensor& target, const Operand& source) {
  const OpScope scope(name);
  TAPELINE_CHECK(!needs_tape({target, source.tensor}),
                 "{}: writing in place has no gradient; use a NoGradScope, or detach", name);
  if (Capture* capture = current_capture) capture->tensor_overwritten(name);
  copy_into(target, source, Write::InPlace);
  return target;
}

}  // namespace

Storage::Storage(Engine& engine, int64_t bytes) : buffer(new Buffer{engine, bytes}) {}

Storage::~Storage() { buffer->held = false; }

TensorState& TensorState::of(const Tensor& tensor) {
  const std::string_view op = tensor.state_ ? "" : OpScope::label().name;
  TAPELINE_CHECK(tensor.state_, "{}{}a tensor is undefined", op, op.empty() ? "" : ": ");
  return *tensor.state_;
}

Tensor TensorState::make(std::shared_ptr<Storage> storage, const Layout& layout) {
  Tensor tensor;
  tensor.state_ = std::make_shared<TensorState>(TensorState{std::move(storage), layout});
  return tensor;
}

const Layout& layout_of(const Tensor& tensor) { return TensorState::of(tensor).layout; }

Engine& engine_of(const Tensor& tensor) { return TensorState::of(tensor).storage->buffer->engine; }

Tensor allocate_tensor(const Layout& layout, Engine& engine) {
  return TensorState::make(std::make_shared<Storage>(engine, layout.shape.product() * size_of(layout.dtype)), layout);
}

Tensor restrided(const Tensor& tensor, const Layout& layout) {
  return TensorState::make(TensorState::of(tensor).storage, layout);
}

void rebind(const Tensor& tensor, const Tensor& source) {
  TensorState& state = TensorState::of(tensor);
  state.storage = TensorState::of(source).storage;
  state.layout = layout_of(source);
  state.grad = {};
}

Tensor Tensor::from_bytes(std::span<const std::byte> bytes, const Shape& shape, DType dtype, const Device& device) {
  Tensor result = allocate_tensor(Layout::dense(shape, dtype), Engine::of(device));
  Buffer& buffer = *result.state_->storage->buffer;
  TAPELINE_CHECK(bytes.size() == buffer.bytes, "from: {} values do not fill the shape {}",
                 bytes.size() / size_of(dtype), to_string(shape));
  buffer.engine.upload(buffer, bytes);
  return result;
}

const Shape& Tensor::shape() const { return layout_of(*this).shape; }
const Shape& Tensor::strides() const { return layout_of(*this).strides; }
int64_t Tensor::size(int dim) const { return shape()[normalize_dim("size", dim, this->dim())]; }
DType Tensor::dtype() const { return layout_of(*this).dtype; }
const Device& Tensor::device() const { return engine_of(*this).device(); }

bool Tensor::is_contiguous(MemoryFormat format) const {
  return layout_of(*this).permuted(order_of(format, dim())).is_contiguous();
}

bool Tensor::shares_storage(const Tensor& other) const {
  return TensorState::of(*this).storage == TensorState::of(other).storage;
}

double Tensor::item() const {
  TAPELINE_CHECK(numel() == 1, "item: the tensor has the shape {}, not one element", to_string(shape()));
  return dtype() == DType::Float32 ? to_vector<float>()[0] : to_vector<double>()[0];
}

void Tensor::read_bytes(std::span<std::byte> bytes) const {
  TAPELINE_CHECK(bytes.size() == numel() * size_of(dtype()), "read_bytes: {} bytes are not the size of {} {}",
                 bytes.size(), to_string(dtype()), to_string(shape()));
  const Tensor dense = detach().contiguous();
  engine_of(dense).download(bytes, *dense.state_->storage->buffer, layout_of(dense).offset * size_of(dtype()));
}

Tensor Tensor::to(DType dtype) const {
  return dtype == this->dtype() ? *this : taped_copy("cast", *this, dtype, layout_of(*this).memory_order());
}

Tensor Tensor::to(const Device& device) const {
  if (device == this->device()) return *this;
  const OpScope scope("to_device");
  const Shape order = layout_of(*this).memory_order();
  const Tensor in_memory_order = detach().permute(order);
  std::vector<std::byte> bytes(numel() * size_of(dtype()));
  in_memory_order.read_bytes(bytes);
  Tensor result = from_bytes(bytes, in_memory_order.shape(), dtype(), device).permute(inverse_order(order));
  record_gradient(result, {*this}, {}, [source = this->device()](const Tensor& gradient, const auto&, const auto&) {
    return std::vector{gradient.to(source)};
  });
  return result;
}

Tensor Tensor::contiguous(MemoryFormat format) const {
  return is_contiguous(format) ? *this : taped_copy("copy", *this, dtype(), order_of(format, dim()));
}

Tensor Tensor::clone() const { return taped_copy("copy", *this, dtype(), layout_of(*this).memory_order()); }

const Tensor& Tensor::copy_(const Tensor& source) const { return overwrite("copy", *this, source.to(device())); }

const Tensor& Tensor::fill_(double value) const { return overwrite("fill", *this, value); }

Tensor full(const Shape& shape, double value, DType dtype, const Device& device) {
  return filled(Layout::dense(shape, dtype), value, Engine::of(device));
}

Tensor zeros(const Shape& shape, DType dtype, const Device& device) { return full(shape, 0, dtype, device); }
Tensor ones(const Shape& shape, DType dtype, const Device& device) { return full(shape, 1, dtype, device); }

Tensor full_like(const Tensor& model, double value) {
  return filled(Layout::dense(model.shape(), model.dtype(), layout_of(model).memory_order()), value, engine_of(model));
}

Tensor zeros_like(const Tensor& model) { return full_like(model, 0); }
Tensor ones_like(const Tensor& model) { return full_like(model, 1); }

Tensor arange(int64_t count, DType dtype, const Device& device) {
  TAPELINE_CHECK(count >= 0, "arange: the count {} is negative", count);
  std::vector<int64_t> values(count);
  std::iota(values.begin(), values.end(), 0);
  const Tensor result = dtype == DType::Float32
                            ? Tensor::from(std::vector<float>(values.begin(), values.end()), {count}, device)
                            : Tensor::from(values, {count}, device);
  if (Capture* capture = current_capture) capture->tensor_made("arange", {}, result, {});
  return result.to(dtype);
}

}  // namespace tapeline
