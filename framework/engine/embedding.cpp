// Memory that the engine shares with other code.

#include <tapeline/check.h>
#include <tapeline/embedding.h>

#include "framework/engine/engine.h"
#include "framework/executor/memory.h"

namespace tapeline {

Tensor borrow_memory(std::shared_ptr<void> first_element, const Shape& shape, const Shape& strides, DType dtype) {
  const auto is_negative = [](int64_t value) { return value < 0; };
  TAPELINE_CHECK(shape.size() == strides.size() && std::ranges::none_of(strides, is_negative),
                 "borrow_memory: the shape {} cannot have the strides {}", to_string(shape), to_string(strides));
  if (Layout::dense(shape, dtype).shape.product() == 0) return zeros(shape, dtype);
  const Layout layout{shape, strides, 0, dtype};
  const auto storage =
      std::make_shared<Storage>(Engine::of({}), (layout.offset_of(shape.product() - 1) + 1) * size_of(dtype));
  Buffer& buffer = *storage->buffer;
  buffer.engine.upload(buffer, {});
  static_cast<MemoryPool::Block&>(*buffer.memory).borrow(std::move(first_element));
  buffer.sharers = 1;
  return TensorState::make(storage, layout);
}

std::shared_ptr<void> lend_memory(const Tensor& tensor) {
  TAPELINE_CHECK(tensor.device() == Device(), "only a tensor on the CPU can share its memory, and this one is on {}",
                 to_string(tensor.device()));
  const std::shared_ptr<Storage> storage = TensorState::of(tensor).storage;
  Buffer& buffer = *storage->buffer;
  buffer.engine.settle(buffer);
  ++buffer.sharers;
  std::byte* start = buffer.memory ? static_cast<MemoryPool::Block&>(*buffer.memory).address : nullptr;
  return {start ? start + layout_of(tensor).offset * size_of(tensor.dtype()) : nullptr,
          [storage](void* /*element*/) { --storage->buffer->sharers; }};
}

}  // namespace tapeline
