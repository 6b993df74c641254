// The module's entry point, and what every call passes through: locks, exceptions and the handles of tensors.

#include <tapeline/embedding.h>
#include <tapeline/execution.h>
#include <tapeline/grad_scaler.h>
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <set>

#include "bindings.h"

namespace tapeline::python {
namespace {

/// What a Python tensor holds. The GIL guards the set of all.
struct Handle {
  explicit Handle(Tensor held) : tensor(std::move(held)) { all().insert(this); }
  Handle(const Handle& other) : Handle(other.tensor) {}
  ~Handle() { all().erase(this); }

  static std::set<const Handle*>& all() {
    static auto* handles = new std::set<const Handle*>;
    return *handles;
  }

  Tensor tensor;
};

struct Raised {
  Peer exception;
};

/// An exception of Python's, on its way through the engine.
template <class Base>
struct PythonError : Base, Raised {
  PythonError(const char* message, nb::handle raised) : Base(message), Raised{Peer(raised)} {}
};

/// The package's function that makes a Tensor of a Handle.
nb::handle make_tensor;
std::recursive_mutex turns;
std::atomic<bool> is_eager = false;
/// Set by code that lets nothing else touch shared memory until it has evaluated.
thread_local bool holds_shared = false;

nb::object error_type(const char* name) { return nb::module_::import_("tapeline.errors").attr(name); }

void raise_as(const char* type, const std::exception& error) {
  PyErr_SetObject(error_type(type).ptr(), nb::cast(std::string(error.what())).ptr());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) try {
  std::rethrow_exception(thrown);
} catch (const Raised& error) {
  PyErr_SetObject(error.exception.object().type().ptr(), error.exception.object().ptr());
} catch (const InputError& error) {
  raise_as("InputError", error);
} catch (const SystemError& error) {
  raise_as("SystemError", error);
} catch (const DivergenceError& error) {
  raise_as("DivergenceError", error);
} catch (const Error& error) {
  raise_as("Error", error);
}

// An interpreter that is shutting down unwinds a daemon thread that asks for the GIL, which nanobind would not survive.
void take_gil(PyThreadState* state) try { PyEval_RestoreThread(state); } catch (...) {
  while (true) ::pause();
}

void hold_for_fork() {
  turns.lock();
  before_fork();
}

void release_after_fork(bool is_child) {
  after_fork(is_child);
  is_child ? void(std::construct_at(&turns)) : turns.unlock();
}

}  // namespace

bool unwrap(nb::handle object, Tensor& tensor) {
  static const nb::handle name = nb::str("_handle").release();
  const Handle* handle = nullptr;
  if (nb::try_cast(nb::getattr(object, name, nb::none()), handle) && handle != nullptr) tensor = handle->tensor;
  return handle != nullptr || object.is_none();
}

nb::handle wrap(const Tensor& tensor) {
  if (!tensor.defined()) return nb::none().release();
  return PyObject_CallOneArg(make_tensor.ptr(), nb::cast(Handle(tensor)).ptr());
}

Peer::Peer(nb::handle object)
    : object_(object.inc_ref().ptr(), [](PyObject* held) {
        if (!Py_IsInitialized()) return;  // A static registry may outlive the interpreter.
        if (const nb::gil_scoped_acquire gil; gil) Py_DECREF(held);
      }) {}

void Peer::with_gil(const std::function<void()>& work) {
  const nb::gil_scoped_acquire gil;
  if (!gil) throw Error("Python has ended");
  try {
    work();
  } catch (const nb::python_error& error) {
    if (error.matches(error_type("InputError")))
      throw PythonError<InputError>(nb::cast<std::string>(nb::str(error.value())).c_str(), error.value());
    throw PythonError<std::runtime_error>(error.what(), error.value());
  }
}

void without_gil(Turn turn, const std::function<void()>& work) {
  if (in_kernel) throw Error("a kernel may not call ops or read tensors: it works on the arrays that it is given");
  const std::unique_ptr<PyThreadState, void (*)(PyThreadState*)> state(PyEval_SaveThread(), take_gil);
  const auto lock = turn == Turn::kWait ? std::unique_lock(turns) : std::unique_lock<std::recursive_mutex>();
  work();
  // Python may write to shared memory as soon as this call returns.
  if (turn == Turn::kWait && is_eager) evaluate();
  if (turn == Turn::kWait && !holds_shared) evaluate_shared();
}

Options Plain<Options>::from(const Form& values) {
  Options options;
  for (const auto& entry : values)
    std::visit([&](const auto& value) { options.set(entry.first, value); }, entry.second);
  return options;
}

Plain<Options>::Form Plain<Options>::to(const Options& options) {
  return {options.values().begin(), options.values().end()};
}

NB_MODULE(_core, core) {
  // The engine's registries keep Python functions until the process ends.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  core.def("set_tensor_maker", [](nb::object function) { make_tensor = function.release(); });
  core.def("set_eager", [](bool eager) { is_eager = eager; });
  core.def("eager", [] { return is_eager.load(); });
  core.def("hold_shared", [](bool holds) { return std::exchange(holds_shared, holds); });
  def(core, "before_fork", hold_for_fork, Turn::kNone);
  core.def("after_fork", release_after_fork);

  nb::enum_<DType> dtypes(core, "DType", "The type of a tensor's elements.");
  for (const char* name : {"bool", "uint8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"})
    dtypes.value(name, static_cast<DType>(nb::len(dtypes)));

  nb::class_<Handle>(core, "Handle")
      .def_prop_ro("shape", [](const Handle& self) { return self.tensor.shape(); })
      .def_prop_ro("strides", [](const Handle& self) { return self.tensor.strides(); })
      .def_prop_ro("dtype", [](const Handle& self) { return self.tensor.dtype(); })
      .def_prop_ro("requires_grad", [](const Handle& self) { return self.tensor.requires_grad(); })
      .def_prop_ro("is_leaf", [](const Handle& self) { return self.tensor.is_leaf(); })
      .def("shares_storage",
           [](const Handle& self, const Handle& other) { return self.tensor.shares_storage(other.tensor); })
      .def("has_aliases", [](const Handle& self) {
        return std::ranges::any_of(Handle::all(), [&](const Handle* other) {
          return other != &self && other->tensor.shares_storage(self.tensor);
        });
      });

  bind_engine(core);
  bind_ops(core);
  bind_modules(core);
  bind_trainer(core);
  bind_imaging(core);
}

}  // namespace tapeline::python
