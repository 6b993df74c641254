#pragma once

#include <tapeline/tensor.h>

#include <memory>

#pragma GCC visibility push(default)

/// For a program in which other code has a say in the engine's memory and process, as in Python.
namespace tapeline {

/// A CPU tensor over the caller's memory, which it keeps alive. Strides count elements, and are not negative.
Tensor borrow_memory(std::shared_ptr<void> first_element, const Shape& shape, const Shape& strides, DType dtype);
/// Runs the ops that are pending on a CPU tensor, and gives its first element. The memory is shared while that lives.
std::shared_ptr<void> lend_memory(const Tensor& tensor);
/// Runs this thread's pending ops, if one of them reads or writes borrowed or lent memory. Call it before the other
/// side may touch that memory.
void evaluate_shared();

/// Around fork(). The first waits for the graphs that are running, and the second gives a child threads of its own.
void before_fork();
void after_fork(bool is_child);

}  // namespace tapeline

#pragma GCC visibility pop
