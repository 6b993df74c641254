"""Adds Python's models, losses, tasks and the like to what a config can name, and loads Python files as plugins.

Each function takes the options that the config gives beside its name as keywords. Ops have `register_op`.
"""

import importlib.util
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from . import _core
from .dtypes import Array, memory_of
from .errors import InputError
from .modules import ModelCode, Module
from .registry import Entry, Options, engine_options, python_options
from .settings import random_scope, seeded_globals
from .tasks import Task, TaskCode
from .tensors import Tensor

Function = Callable[..., Any]


def _with_options(name: str, function: Function, inputs: int, given: Options) -> Function:
    """The function with a config's options, which are checked against its signature before anything runs."""
    signature = inspect.signature(function)
    options = python_options(given, {key: each.default for key, each in signature.parameters.items()})
    try:
        signature.bind(*[None] * inputs, **options)
    except TypeError as error:
        raise InputError(f"the options do not suit '{name}': {error}") from None
    return partial(function, **options)


def _seeded_module(make: Function, in_channels: int) -> Any:
    if "torch" not in sys.modules:
        with seeded_globals():
            module = make()
        if isinstance(module, Module) or "torch" not in sys.modules:
            return module
    # If it was `make` that imported PyTorch, that had no seed yet, and the module is made again.
    from .torch.module import adopted

    with seeded_globals():
        return adopted(make, in_channels)


def _make_model(name: str, factory: Function, asks_all: bool, options: Options) -> ModelCode:
    parameters = inspect.signature(factory).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    in_channels = int(options.get("in_channels", 0))
    for key in ("dims", "in_channels", "out_channels"):
        is_needed = key in parameters and parameters[key].default is inspect.Parameter.empty
        if not (is_needed or (asks_all and (key in parameters or takes_any))):
            options.pop(key, None)
    code = ModelCode(_seeded_module(_with_options(name, factory, 0, options), in_channels))
    if lost := code.left_out():
        raise InputError(f"the parameters in {lost[0]} would be neither trained nor saved: use a `tl.ModuleList`")
    return code


def register_model(name: str, factory: Function) -> None:
    """For `model.type`. `factory` gives a module, and may take `dims`, `in_channels` and `out_channels`."""
    Entry.add("model", name, partial(_make_model, name, factory, True), partial(_core.register_model, name))


def _call_loss(loss: Function, *inputs: Tensor | None) -> Tensor:
    with seeded_globals():
        result = loss(*inputs)
    if not isinstance(result, Tensor):
        raise TypeError(f"a loss must give a tensor, not {result!r}")
    return result


def register_loss(name: str, loss: Function) -> None:
    """For `loss`. `loss(prediction, target, scored)` gives one number.

    The prediction is float32 [N, C, ...]. A segmentation's target has labels [N, ...], with -100 where nothing counts,
    and `scored` is None. A regression's is like the prediction, and `scored` is [N, 1, ...], with 0 in such places.
    """

    def make(options: Options) -> Function:
        return partial(_call_loss, _with_options(name, loss, 3, options))

    Entry.add("loss", name, make, partial(_core.register_loss, name))


def register_schedule(name: str, decay: Function) -> None:
    """For `schedule.type`. `decay(done, total)` says where the rate stands between `min_lr`, at 0, and `lr`, at 1."""

    def make(options: Options) -> Function:
        bound = _with_options(name, decay, 2, options)
        return lambda done, total: float(bound(done, total))

    Entry.add("schedule", name, make, partial(_core.register_schedule, name))


def register_task(name: str, factory: Callable[..., Task], options: Mapping[str, Any] | None = None) -> None:
    """For `data.task`. `options` has the task's keys in `data` and their defaults. A `Path` starts at the config."""
    defaults = dict(options or {})
    paths = [key for key, value in defaults.items() if isinstance(value, Path)]

    def make(given: Options) -> TaskCode:
        with seeded_globals():
            return TaskCode(factory(**python_options(given, defaults) | {key: Path(given[key]) for key in paths}))

    form = engine_options(defaults), paths
    Entry.add("task", name, make, lambda entry: _core.register_task(name, entry, *form), form)


@dataclass
class TrainingPatch:
    """One normalised training sample, with channels last. What its task does not use is None.

    Attributes:
        image: float32 [..., C], with 0 in padding, and NaN where there is no data.
        labels: int16 [...], a class for each pixel, or -100.
        targets: A regression's float32 [..., C], with NaN where it is not scored.
        inside: uint8 [...], with 0 in padding. A pixel that is set to 0 is not scored.
    """

    image: Array
    labels: Array | None
    targets: Array | None
    inside: Array


def _augment(augmentation: Function, size: list[int], *rest: Any) -> None:
    *blocks, seed = rest
    forms = (np.float32, [*size, -1]), (np.int16, size), (np.float32, [*size, -1]), (np.uint8, size)
    before: list[Any] = [
        np.frombuffer(bytearray(block), kind).reshape(shape) if len(block) else None
        for block, (kind, shape) in zip(blocks, forms, strict=True)
    ]
    patch = TrainingPatch(*before)
    with random_scope(seed, "augmentation"), seeded_globals():
        augmentation(patch, np.random.default_rng(seed))
    for block, old, (name, new) in zip(blocks, before, vars(patch).items(), strict=False):
        if old is not None:
            if np.shape(new) != old.shape:
                raise InputError(f"an augmentation changed the shape of `{name}` from {old.shape} to {np.shape(new)}")
            block[:] = memory_of(np.ascontiguousarray(new, old.dtype))


def register_augmentation(name: str, augmentation: Function) -> None:
    """For `data.augment.custom`. `augmentation(patch, random)` changes a `TrainingPatch`, with a NumPy generator."""

    def make(options: Options) -> Function:
        return partial(_augment, _with_options(name, augmentation, 2, options))

    Entry.add("augmentation", name, make, partial(_core.register_augmentation, name))


def _score(
    score: Function,
    size: list[int],
    channels: int,
    prediction: memoryview,
    target: memoryview,
    spacing: Sequence[float],
) -> float | None:
    arrays = [np.frombuffer(bytearray(block), np.float32).reshape(*size, channels) for block in (prediction, target)]
    value = score(*arrays, spacing)
    return None if value is None else float(value)


def register_score(name: str, score: Function) -> None:
    """For `scores.custom`. `score(prediction, target, spacing)` gives a number, or None where it is not defined.

    The arrays are float32 [..., C], and NaN at pixels that are not scored. They hold 0 or 1 for one class of a
    segmentation, a regression's values, or objects' ids.
    """

    def make(options: Options) -> Function:
        return partial(_score, _with_options(name, score, 3, options))

    Entry.add("score", name, make, partial(_core.register_score, name))


def load_plugin(path: str | os.PathLike[str]) -> None:
    """Loads a Python file or a shared library, as a config's `plugins` does. The same content is loaded only once."""
    _core.load_plugin(os.fspath(path))


def _load_python_file(name: str) -> None:
    file = Path(name).resolve()
    imported = sys.modules.get(file.stem), sys.modules.get("__main__")
    if any(Path(getattr(module, "__file__", None) or "").resolve() == file for module in imported):
        return
    spec = importlib.util.spec_from_file_location(f"tapeline_plugin_{len(sys.modules)}_{file.stem}", file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(file.parent))
    try:
        # The cache of bytecode goes by time and size, and the run records the digest of this very text.
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    finally:
        sys.path.remove(str(file.parent))


# A run's config names what was passed to a call as "python". These entries hand out the objects of the current call.


class _Passed(threading.local):
    objects: Mapping[str, Any] = {}
    used: set[str] = set()
    parameters: Sequence[Tensor] = ()


_passed = _Passed()


@contextmanager
def passing(**objects: Any) -> Iterator[None]:
    """Around a call that may ask for these objects. One that it never asks for is an error, not ignored."""
    outer = _passed.objects, _passed.used
    _passed.objects, _passed.used = {name: each for name, each in objects.items() if each is not None}, set()
    try:
        yield
        if unused := _passed.objects.keys() - _passed.used:
            raise InputError(f"this run was not trained with `{min(unused)}=`, so leave that out")
    finally:
        _passed.objects, _passed.used = outer
        _passed.parameters = ()


def _take(name: str) -> Any:
    if name not in _passed.objects:
        raise InputError(f"this run was trained from Python with `{name}=`, so it needs Python and the same `{name}=`")
    _passed.used.add(name)
    return _passed.objects[name]


def _make_passed_model(options: Options) -> ModelCode:
    """A run makes several models, such as one for the moving average, which must not be each other."""
    code = _make_model("model=", _take("model"), False, options)
    earlier, _passed.parameters = _passed.parameters, code.module.parameters()
    if any(
        new.requires_grad and new.shares_storage(old) for old, new in zip(earlier, _passed.parameters, strict=False)
    ):
        raise InputError(
            "`model` must make new weights each time that it is called. "
            "To start from those of a module, give `lambda: copy.deepcopy(module)`"
        )
    return code


_core.register_plugin_loader(".py", _load_python_file)
_core.register_model("python", _make_passed_model)
_core.register_source("python", lambda _: _take("cases"))
_core.register_source("python_val", lambda _: _take("val_cases"))
register_task("python", lambda: _take("dataset"))
