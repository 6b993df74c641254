// What the bindings share: how values cross between the languages, and who holds which lock meanwhile.
// They are the private module `tapeline._core`. Names, defaults and documentation are the Python package's.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>
#include <tapeline/model.h>
#include <tapeline/monitor.h>
#include <tapeline/options.h>
#include <tapeline/tensor.h>

#include <filesystem>
#include <functional>

namespace tapeline::python {

namespace nb = nanobind;
using Path = std::filesystem::path;
using Text = const std::string&;

void bind_engine(nb::module_& core);
void bind_ops(nb::module_& core);
void bind_modules(nb::module_& core);
void bind_trainer(nb::module_& core);
void bind_imaging(nb::module_& core);

/// Between a Tensor and Python's class of that name. None stands for an undefined one.
bool unwrap(nb::handle object, Tensor& tensor);
nb::handle wrap(const Tensor& tensor);

/// A Python object whose methods any thread may call, with or without the GIL.
class Peer {
 public:
  Peer() = default;
  explicit Peer(nb::handle object);
  nb::handle object() const { return object_.get(); }

  template <class Result = void, class... Args>
  Result call(const char* method, const Args&... args) const {
    std::optional<std::conditional_t<std::is_void_v<Result>, bool, Result>> result;
    with_gil([&] {
      const nb::object value = object().attr(method)(args...);
      if constexpr (!std::is_void_v<Result>) result.emplace(nb::cast<Result>(value));
    });
    if constexpr (!std::is_void_v<Result>) return std::move(*result);
  }

 private:
  /// A Python exception goes on as one that the engine may keep and throw again, and is itself again in Python.
  static void with_gil(const std::function<void()>& work);
  std::shared_ptr<PyObject> object_;
};

/// What the factory of a registry's entry gives: the Python object that does the work.
Peer made_by(const Peer& factory, const Options& options);

/// A model that Python owns, or that it is lent for the length of one call.
struct ModelRef {
  std::weak_ptr<Model> model;
  std::shared_ptr<Model> owner;

  Model* operator->() const;
};

/// Calls from Python take turns, because two threads must not write one tensor at once. Long calls that work on
/// tensors of their own do not. No thread waits for its turn, or for the engine, while it holds the GIL.
enum class Turn { kWait, kNone };
void without_gil(Turn turn, const std::function<void()>& work);

/// Whether this thread runs a kernel, for which the engine is waiting.
inline thread_local bool in_kernel = false;

/// Binds a function that runs without the GIL.
template <class Scope, class Result, class... Args>
void def(Scope& scope, const char* name, Result (*function)(Args...), Turn turn = Turn::kWait) {
  scope.def(name, [function, turn](Args... args) {
    if constexpr (std::is_void_v<Result>) {
      without_gil(turn, [&] { function(args...); });
    } else {
      std::optional<std::decay_t<Result>> result;
      without_gil(turn, [&] { result.emplace(function(args...)); });
      return std::move(*result);
    }
  });
}

/// The plainer form in which a T crosses. A specialisation has `Form`, `from` and `to`.
template <class T>
struct Plain;

template <>
struct Plain<Shape> {
  using Form = std::vector<int64_t>;
  static Shape from(const Form& sizes) { return sizes; }
  static Form to(const Shape& shape) { return {shape.begin(), shape.end()}; }
};

template <>
struct Plain<Device> {
  using Form = std::string;
  static Device from(const Form& text) { return Device::parse(text); }
  static Form to(const Device& device) { return to_string(device); }
};

template <>
struct Plain<Path> {
  using Form = std::string;
  static Path from(const Form& text) { return text; }
  static Form to(const Path& path) { return path; }
};

template <>
struct Plain<Options> {
  using Form = std::map<std::string, Options::Value::variant>;
  static Options from(const Form& values);
  static Form to(const Options& options);
};

template <>
struct Plain<Scores> {
  using Form = std::tuple<std::string, double, bool, NamedNumbers, std::string>;
  static Scores from(const Form& form) {
    return std::apply([](const auto&... part) { return Scores{part...}; }, form);
  }
  static Form to(const Scores& x) { return {x.metric, x.score, x.lower_is_better, x.others, x.details}; }
};

/// Passes what a long call tells on to a Python object with the same methods.
struct PythonMonitor : Monitor {
  explicit PythonMonitor(Peer listener) : peer(std::move(listener)) {}

  void note(Text text) override { peer.call("note", text); }
  void warning(Text text) override { peer.call("warning", text); }
  void stepped(const StepRecord& x, int64_t total) override {
    peer.call("stepped", x.step, x.loss, x.lr, x.loss_scale, x.skipped, x.fingerprint, x.terms, total);
  }
  void validated(int64_t step, const Scores& x, bool is_best) override { peer.call("validated", step, x, is_best); }
  void progressed(double done, int64_t total) override { peer.call("progressed", done, total); }
  void downloaded(int64_t done, int64_t total) override { peer.call("downloaded", done, total); }
  int stop_signal() override { return peer.call<int>("stop_signal"); }

  Peer peer;
};

}  // namespace tapeline::python

namespace nanobind::detail {

/// A conversion that throws gives the engine's own message. So these must not be the elements of an argument.
template <class T>
requires requires { typename tapeline::python::Plain<T>::Form; }
struct type_caster<T> {
  using Plain = tapeline::python::Plain<T>;
  using Inner = make_caster<typename Plain::Form>;
  template <class>
  using Cast = T;
  static constexpr auto Name = Inner::Name;
  template <class>
  static constexpr bool can_cast() {
    return true;
  }
  bool from_python(handle source, uint32_t flags, cleanup_list* cleanup) noexcept {
    return inner.from_python(source, flags, cleanup);
  }
  static handle from_cpp(const T& value, rv_policy policy, cleanup_list* cleanup) {
    return Inner::from_cpp(Plain::to(value), policy, cleanup);
  }
  explicit operator T() { return Plain::from(inner.operator cast_t<typename Plain::Form>()); }
  Inner inner;
};

/// Messages and paths hold file names, which need not be UTF-8. Python's `os` carries those in the same way.
template <>
struct type_caster<std::string> {
  NB_TYPE_CASTER(std::string, const_name("str"))
  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) {
    const auto encoded = steal<bytes>(PyUnicode_AsEncodedString(source.ptr(), "utf-8", "surrogateescape"));
    encoded.is_valid() ? void(value.assign(encoded.c_str(), encoded.size())) : PyErr_Clear();
    return encoded.is_valid();
  }
  static handle from_cpp(const std::string& text, rv_policy /*policy*/, cleanup_list* /*cleanup*/) {
    return PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "surrogateescape");
  }
};

template <>
struct type_caster<tapeline::Tensor> {
  NB_TYPE_CASTER(tapeline::Tensor, const_name("tapeline.Tensor"))
  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) {
    return tapeline::python::unwrap(source, value);
  }
  static handle from_cpp(const Value& tensor, rv_policy /*policy*/, cleanup_list* /*cleanup*/) {
    return tapeline::python::wrap(tensor);
  }
};

template <>
struct type_caster<tapeline::python::Peer> {
  NB_TYPE_CASTER(tapeline::python::Peer, const_name("object"))
  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) {
    value = Value(source);
    return true;
  }
};

/// Memory that is good for the length of one call. Python's side copies from it or into it, and keeps no view.
template <class T>
struct type_caster<std::span<T>> {
  NB_TYPE_CASTER(std::span<T>, const_name("memoryview"))
  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) {
    const Py_buffer* view = PyMemoryView_Check(source.ptr()) ? PyMemoryView_GET_BUFFER(source.ptr()) : nullptr;
    if (view == nullptr || !PyBuffer_IsContiguous(view, 'C') || (view->readonly && !std::is_const_v<T>)) return false;
    value = {static_cast<T*>(view->buf), view->len / sizeof(T)};
    return true;
  }
  static handle from_cpp(Value memory, rv_policy /*policy*/, cleanup_list* /*cleanup*/) {
    static char nothing = 0;
    char* start = memory.empty() ? &nothing : const_cast<char*>(reinterpret_cast<const char*>(memory.data()));
    return PyMemoryView_FromMemory(start, memory.size_bytes(), std::is_const_v<T> ? PyBUF_READ : PyBUF_WRITE);
  }
};

}  // namespace nanobind::detail
