"""The tape, beyond `Tensor.backward`: gradients as values, and activation checkpointing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

from . import _core
from .modules import outermost_call
from .settings import global_generator_states, global_generators_at
from .tensors import Tensor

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
    allow_unused: bool | None = False,
) -> tuple[Any, ...]:
    """The gradient of the outputs for each input, which need not be a leaf. It adds to no leaf's `grad`.

    `create_graph` puts the gradients on the tape. With `allow_unused`, an input that no output depends on gets None.
    """
    walk = _listed(outputs), _listed(grad_outputs), retain_graph, bool(create_graph)
    return tuple(_core.gradients(*walk, _listed(inputs), bool(allow_unused)))


def backward(
    outputs: Tensors, grad_outputs: Upstream = None, retain_graph: bool | None = None, create_graph: bool = False
) -> None:
    """As `Tensor.backward`, of several outputs at once."""
    _core.backward(_listed(outputs), _listed(grad_outputs), retain_graph, bool(create_graph))


def checkpoint(function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    """Gives `function(*args, **kwargs)`, but keeps nothing that its ops save for their gradients.

    The backward pass calls it again, with the same random numbers and autocast, so no bit changes.
    """
    states, scope = global_generator_states(), outermost_call.scope
    results: list[Result] = []
    # The engine holds the tensors, since a write in place on the tape makes the caller's objects stand for others.
    others = {place: each for place, each in enumerate(args) if not isinstance(each, Tensor)}

    def call(tensors: list[Tensor]) -> None:
        given = [others.get(place, each) for place, each in enumerate(tensors)]
        if is_first:
            results.append(function(*given, **kwargs))
        else:
            with global_generators_at(states), outermost_call.under(scope):
                function(*given, **kwargs)

    is_first = True
    _core.checkpoint(call, [each if isinstance(each, Tensor) else None for each in args])  # type: ignore[misc]
    is_first = False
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
