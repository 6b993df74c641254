"""The scopes and switches of the engine. Scopes and the random stream belong to a thread, switches to the process."""

import os
import random
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import numpy as np

from . import _core
from ._core import DType
from .errors import Error, InputError


@contextmanager
def _taping(enabled: bool) -> Iterator[None]:
    outer = _core.grad_enabled()
    _core.set_grad_enabled(enabled)
    try:
        if _core.grad_enabled() != enabled:
            raise Error("gradients cannot be switched on inside a backward pass, a validation or a prediction")
        yield
    finally:
        _core.set_grad_enabled(outer)


@contextmanager
def no_grad() -> Iterator[None]:
    """Keeps ops off the tape, in a `with` block or as a decorator."""
    with _taping(False):
        yield


@contextmanager
def enable_grad() -> Iterator[None]:
    """Undoes an enclosing `no_grad`."""
    with _taping(True):
        yield


def grad_enabled() -> bool:
    """Whether ops on this thread are recorded on the tape."""
    return _core.grad_enabled()


@contextmanager
def autocast(
    device_type: str = "cpu",
    dtype: DType | None = None,
    enabled: bool = True,
    policies: Mapping[str, str] | None = None,
) -> Iterator[None]:
    """Runs convolutions and products in float16 or bfloat16, in a `with` block or as a decorator.

    `policies` gives ops another policy by their names: lower, float32, promote or fallthrough.
    """
    _core.enter_autocast(device_type, enabled, dtype, dict(policies or {}))
    try:
        yield
    finally:
        _core.leave_autocast()


def autocast_dtype(device_type: str = "cpu") -> DType | None:
    """The dtype that autocast lowers to on this thread, or None where it is off."""
    return _core.autocast_dtype(device_type)


def manual_seed(seed: int) -> None:
    """Starts this thread's random stream anew. A new thread has the seed 0."""
    _core.manual_seed(int(seed) % 2**64)


@contextmanager
def random_scope(seed: int, purpose: str = "", position: int = 0) -> Iterator[None]:
    """Replaces this thread's random stream in a `with` block, by one that its three arguments fix."""
    _core.enter_random_scope(seed % 2**64, purpose, position)
    try:
        yield
    finally:
        _core.leave_random_scope()


_global_generators = threading.RLock()


def generators_turn() -> AbstractContextManager[object]:
    """Keeps other threads from the global generators.

    Its holder may wait for the engine, so take it before any call in which the engine runs code that needs it.
    """
    return _global_generators


def _torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


def global_generator_states() -> tuple[Any, Any, Any]:
    """Those of Python, NumPy and PyTorch."""
    return random.getstate(), np.random.get_state(), _torch_generator() and _torch_generator().get_state()


@contextmanager
def global_generators_at(states: tuple[Any, Any, Any] | None = None) -> Iterator[None]:
    """Gives the global generators these states, and then puts them back. Threads take turns at it."""

    def set_states(python: Any, numpy: Any, torch: Any) -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        if torch is not None:
            _torch_generator().set_state(torch)

    with _global_generators:
        outer = global_generator_states()
        try:
            if states is not None:
                set_states(*states)
            yield
        finally:
            set_states(*outer)


@contextmanager
def seeded_globals() -> Iterator[None]:
    """Seeds the global generators of Python, NumPy and PyTorch from this thread's stream, and then puts them back.

    So users' code repeats and resumes whichever it draws from. Threads take turns at it.
    """
    seed = _core.next_random_bits()
    with global_generators_at():
        random.seed(seed)
        np.random.seed(divmod(seed, 2**32))
        if _torch_generator():
            _torch_generator().manual_seed(seed)
        yield


def in_dry_run() -> bool:
    """Whether ops are only planned, as when the trainer measures memory before its first step. Results read as 0."""
    return _core.in_dry_run()


def evaluate() -> None:
    """Runs this thread's pending ops."""
    _core.evaluate()


def set_eager(enabled: bool) -> None:
    """Runs each op as it is called, so that a kernel's error points at that line. It is slower, with the same bits."""
    _core.evaluate()
    _core.set_eager(enabled)


def eager() -> bool:
    """Whether each op runs as it is called. It is False by default, unless TAPELINE_EAGER=1."""
    return _core.eager()


class FusionOptions(NamedTuple):
    """What `set_fusion` has set."""

    enabled: bool
    emulate_precision_casts: bool


def set_fusion(enabled: bool = True, emulate_precision_casts: bool = True) -> None:
    """Fuses ops into kernels. With `emulate_precision_casts`, fused equals unfused bit for bit also in 16 bits."""
    _core.set_fusion(enabled, emulate_precision_casts)


def fusion() -> FusionOptions:
    """The settings of fusion."""
    return FusionOptions(*_core.fusion())


def set_deterministic(required: bool) -> None:
    """Whether ops that do not declare themselves deterministic are refused, as they are by default."""
    _core.set_deterministic(required)


def deterministic() -> bool:
    """What `set_deterministic` has set."""
    return _core.deterministic()


def set_portable_bits(required: bool) -> None:
    """Whether CUDA gives the CPU's very bits, with generated kernels in place of cuDNN and cuBLAS."""
    _core.set_portable_bits(required)


def portable_bits() -> bool:
    """What `set_portable_bits` has set. It is False by default."""
    return _core.portable_bits()


_long_calls: list[int] = []


@contextmanager
def long_call() -> Iterator[None]:
    """Around a training or a prediction, whose kernels count on the number of threads."""
    _long_calls.append(threading.get_ident())
    try:
        yield
    finally:
        _long_calls.remove(threading.get_ident())


def set_thread_count(count: int) -> None:
    """How many threads compute. 0 means the cores that the process may use. No bit of a result depends on it."""
    if _long_calls:
        raise Error("the number of threads cannot change during a training or a prediction")
    _core.set_thread_count(count)


def thread_count() -> int:
    """How many threads compute."""
    return _core.thread_count()


def is_available(device: str) -> bool:
    """Whether tensors can live on a device, such as "cuda" or "xla"."""
    try:
        _core.require_device(device)
    except InputError:
        return False
    return True


def numerics_version() -> int:
    """A number that is raised by every change to tapeline that moves a bit of a training run."""
    return _core.numerics_version()


class KernelReport(NamedTuple):
    """One kernel that ran, with the ops that were fused into it."""

    ops: list[str]
    bytes_read: int
    bytes_written: int
    seconds: float


def profile(work: Callable[[], object]) -> list[KernelReport]:
    """Calls `work`, runs the ops that it recorded, and gives their kernels. Only results that it keeps are computed."""
    kept = []
    return [KernelReport(*kernel) for kernel in _core.profile(lambda: kept.append(work()))]


def _in_child() -> None:
    global _global_generators
    _core.after_fork(True)
    _global_generators = threading.RLock()
    _long_calls.clear()


_core.set_eager(os.environ.get("TAPELINE_EAGER") == "1")
os.register_at_fork(before=_core.before_fork, after_in_parent=lambda: _core.after_fork(False), after_in_child=_in_child)
