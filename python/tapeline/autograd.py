"""The tape, beyond `Tensor.backward`: gradients as values, and activation checkpointing."""

from __future__ import annotations

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple, TypeAlias, TypeVar

from . import _core
from .modules import outermost_call
from .settings import generators_turn, global_generator_states, global_generators_at
from .tensors import Moment, Tensor, walking_tape, zeros

Tensors: TypeAlias = Tensor | Iterable[Tensor]
Upstream: TypeAlias = Tensor | Iterable[Tensor | None] | None
Result = TypeVar("Result")


def _listed(given: Upstream) -> list[Any]:
    return [] if given is None else [given] if isinstance(given, Tensor) else list(given)


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Upstream = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    allow_unused: bool | None = False,
) -> tuple[Any, ...]:
    """The gradient of the outputs for each input, which need not be a leaf. It adds to no leaf's `grad`.

    `create_graph` puts the gradients on the tape. With `allow_unused`, an input that no output depends on gets None.
    """
    walk = _listed(outputs), _listed(grad_outputs), retain_graph, bool(create_graph)
    with walking_tape():
        return tuple(_core.gradients(*walk, _listed(inputs), bool(allow_unused)))


def backward(
    outputs: Tensors, grad_outputs: Upstream = None, retain_graph: bool | None = None, create_graph: bool = False
) -> None:
    """As `Tensor.backward`, of several outputs at once."""
    with walking_tape():
        _core.backward(_listed(outputs), _listed(grad_outputs), retain_graph, bool(create_graph))


def on_tape(work: Callable[[], Result]) -> Result:
    """Calls `work` with the tape on, also in a validation, where only a walk with `create_graph` switches it on."""
    results: list[Result] = []
    leaf = zeros((), requires_grad=True)
    leaf.register_hook(lambda _: results.append(work()))
    grad(leaf, leaf, create_graph=True)
    return results.pop()


class _Input(NamedTuple):
    """Stands for one of the tensors that the engine holds for a checkpoint."""

    place: int


def _mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """A copy of nested lists, tuples and dicts, in which each value of that kind is changed."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in (list, dict, OrderedDict, defaultdict):
        result = copy.copy(value)
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            result[key] = _mapped(each, kind, change)
        return result
    if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
        return getattr(value, "_make", tuple)(_mapped(each, kind, change) for each in value)
    return value


def _named_by(function: object) -> list[Any]:
    """The values that a function brings along: its defaults, its closure and the globals that it names."""
    if isinstance(function, partial):
        return [*function.args, *function.keywords.values(), *_named_by(function.func)]
    if not isinstance(function, FunctionType):
        return []
    named = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It has no value yet.
            named.append(cell.cell_contents)
    return named + [function.__globals__.get(name) for name in function.__code__.co_names]


def checkpoint(function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """Gives `function(*args, **kwargs)`, but keeps nothing that its ops save for their gradients.

    The backward pass calls it again, with the same tensors, random numbers and autocast, so no bit changes.
    """
    # The engine holds the tensors, and refuses the second call if one of them has been overwritten.
    held: dict[int, tuple[_Input, Tensor]] = {}

    def hold(x: Tensor) -> _Input:
        return held.setdefault(id(x), (_Input(len(held)), x))[0]

    arguments = _mapped((args, kwargs), Tensor, hold)
    for value in _named_by(function):
        for each in value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]:
            if isinstance(each, Tensor):
                hold(each)
    first, results = [(args, kwargs)], []
    moment, scope = Moment(), outermost_call.scope

    def call(tensors: list[Tensor]) -> None:
        if first:
            tensors.clear()  # They would count as views of the caller's.
            positional, keywords = first.pop()
            results.append(function(*positional, **keywords))
        else:
            positional, keywords = _mapped(arguments, _Input, lambda each: tensors[each.place])
            with global_generators_at(states), outermost_call.under(scope), moment.again():
                function(*positional, **keywords)

    with generators_turn():
        states = global_generator_states()
        _core.checkpoint(call, [x for _, x in held.values()])
    return results.pop()


def is_recomputing() -> bool:
    """Whether a checkpoint is calling its function again, which must then leave its own state alone."""
    return _core.is_recomputing()


def with_gradient(
    results: Tensors, inputs: Tensors, rule: Callable[[list[Tensor]], Sequence[Tensor | None]]
) -> list[Tensor]:
    """Puts results that were computed elsewhere on the tape. They have no second derivative.

    `rule` turns the results' gradients into the inputs', of which None means zeros.
    """
    return _core.with_gradient(_listed(results), _listed(inputs), rule)
