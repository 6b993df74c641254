#pragma once

#include <tapeline/device.h>
#include <tapeline/dtype.h>
#include <tapeline/error.h>
#include <tapeline/shape.h>

#include <memory>
#include <span>
#include <vector>

#pragma GCC visibility push(default)

namespace tapeline {

enum class MemoryFormat { Contiguous, ChannelsLast };

struct TensorState;

/// A handle to a strided view of shared storage; copies of a handle are the same tensor. Shapes are NC(D)HW, and
/// negative dimensions count from the end. Ops are recorded, and run when a value is read: see <tapeline/execution.h>.
class Tensor {
 public:
  /// An undefined tensor, which stands for "none".
  Tensor() = default;

  /// Copies row-major values.
  template <class T>
  static Tensor from(const std::vector<T>& values, const Shape& shape, const Device& device = {}) {
    return from_bytes(std::as_bytes(std::span(values)), shape, dtype_of<T>(), device);
  }
  static Tensor from_bytes(std::span<const std::byte> bytes, const Shape& shape, DType dtype,
                           const Device& device = {});

  bool defined() const { return state_ != nullptr; }
  const Shape& shape() const;
  /// In elements.
  const Shape& strides() const;
  int dim() const { return shape().size(); }
  int64_t size(int dim) const;
  int64_t numel() const { return shape().product(); }
  DType dtype() const;
  const Device& device() const;
  bool is_contiguous(MemoryFormat format = MemoryFormat::Contiguous) const;
  bool shares_storage(const Tensor& other) const;
  /// Equal for the copies of one handle, and for no other while they live.
  const void* identity() const { return state_.get(); }

  /// The values in row-major order, converted to T.
  template <class T = float>
  std::vector<T> to_vector() const {
    std::vector<T> values(numel());
    detach().to(dtype_of<T>()).read_bytes(std::as_writable_bytes(std::span(values)));
    return values;
  }
  /// The value of a tensor of one element.
  double item() const;
  /// Fills `bytes` with the values in row-major order, in the tensor's own dtype.
  void read_bytes(std::span<std::byte> bytes) const;

  // Views share storage. `reshape` and `flatten` copy where no view can do; one size may be -1.
  Tensor reshape(Shape shape) const;
  Tensor flatten(int first = 0, int last = -1) const;
  Tensor permute(const Shape& order) const;
  Tensor transpose(int first, int second) const;
  Tensor movedim(int source, int destination) const;
  Tensor unsqueeze(int dim) const;
  Tensor squeeze(int dim) const;
  Tensor expand(const Shape& shape) const;
  /// As Python's [start:end:step].
  Tensor slice(int dim, int64_t start, int64_t end, int64_t step = 1) const;
  Tensor select(int dim, int64_t index) const;
  Tensor detach() const;

  // These return the tensor itself where there is nothing to change.
  Tensor to(DType dtype) const;
  Tensor to(const Device& device) const;
  Tensor contiguous(MemoryFormat format = MemoryFormat::Contiguous) const;
  Tensor clone() const;

  /// Writes `source`, broadcast and converted, into this tensor's storage.
  const Tensor& copy_(const Tensor& source) const;
  const Tensor& fill_(double value) const;

  bool requires_grad() const;
  /// Whether the tape knows of no op that made it.
  bool is_leaf() const;
  const Tensor& set_requires_grad(bool required = true) const;
  /// What `backward` has added up for this leaf; undefined before that.
  Tensor grad() const;
  void set_grad(const Tensor& gradient) const;
  /// Adds to the gradient of every leaf behind this tensor, and frees the tape as it goes.
  /// A tensor of more than one element needs an upstream `gradient`.
  void backward(const Tensor& gradient = {}) const;

 private:
  friend struct TensorState;
  std::shared_ptr<TensorState> state_;
};

Tensor full(const Shape& shape, double value, DType dtype = DType::Float32, const Device& device = {});
Tensor zeros(const Shape& shape, DType dtype = DType::Float32, const Device& device = {});
Tensor ones(const Shape& shape, DType dtype = DType::Float32, const Device& device = {});
/// With the shape, dtype, device and memory format of `model`.
Tensor full_like(const Tensor& model, double value);
Tensor zeros_like(const Tensor& model);
Tensor ones_like(const Tensor& model);
/// 0, 1, ..., count - 1.
Tensor arange(int64_t count, DType dtype = DType::Float32, const Device& device = {});

/// A tensor or a number. A number takes the dtype of the tensors beside it, and changing it needs no new plan.
struct Operand {
  Operand(Tensor value) : tensor(std::move(value)) {}
  Operand(double value) : number(value), is_number(true) {}
  Operand(int value) : Operand(static_cast<int64_t>(value)) {}
  Operand(int64_t value) : number(static_cast<double>(value)), is_number(true), is_whole(true) {}

  Tensor tensor;
  double number = 0;
  bool is_number = false;
  bool is_whole = false;
};

}  // namespace tapeline

#pragma GCC visibility pop
