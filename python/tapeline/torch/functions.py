"""PyTorch's functions on tapeline's tensors, with what they do besides ATen ops: custom gradients, hooks and reads."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NoReturn

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import CheckpointFunction

import tapeline as tl

from . import translation as T
from .crossing import UnsupportedError, lent
from .rules.pointwise import with_values
from .rules.table import values_of


def translated(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a function or a loss of PyTorch's take and give tapeline's tensors, also in lists, tuples and dicts.

    It runs in each call, and tapeline's tape follows it. Its writes in place do not reach the caller's arguments.
    """

    @wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = pytree.tree_flatten((args, kwargs))
        device = next((each.device for each in leaves if isinstance(each, tl.Tensor)), None)
        if device is None and T.current() is not None:
            return function(*args, **kwargs)
        with torch.set_grad_enabled(tl.grad_enabled()), T.Translation(device or "cpu") as translation:
            made = {id(each): T.StandIn.at(T.Place(each)) for each in leaves if isinstance(each, tl.Tensor)}
            given, keywords = pytree.tree_unflatten([made.get(id(each), each) for each in leaves], structure)
            results = function(*given, **keywords)
            translation.custom_gradients.attach(translation)
            return pytree.tree_map_only(torch.Tensor, translation.read, results)

    return call


class CustomGradients:
    """Puts each `torch.autograd.Function` on tapeline's tape, with its own `backward` as the rule.

    No op marks such a call. But PyTorch switches its forward mode off during one, and then gives the results a node.
    """

    def __init__(self) -> None:
        self._candidates: list[T.StandIn] = []
        self._results: dict[tuple[Any, int], T.StandIn] = {}

    def note(self, made: T.StandIn) -> None:
        """Hears of each op's result."""
        if not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
            self._candidates.append(made)

    def attach(self, translation: T.Translation) -> None:
        """Records the calls that have ended. It must come before their results are read."""
        if not self._candidates or not torch._C._is_fwd_grad_enabled():
            return
        candidates, self._candidates = self._candidates, []
        calls: dict[Any, list[T.StandIn]] = {}
        with torch._C.DisableTorchFunction():
            for each in candidates:
                if each.grad_fn is not None:
                    calls.setdefault(each.grad_fn, []).append(each)
                    self._results[each.grad_fn, each.output_nr] = each
            for node, results in calls.items():
                self._record(translation, node, results)

    def _record(self, translation: T.Translation, node: Any, results: list[T.StandIn]) -> None:
        edges = [edge for edge in node.next_functions if edge[0] is not None]
        sources = [self._results[edge] if edge in self._results else edge[0].variable for edge in edges]
        inputs, values = [translation.read(each) for each in sources], [translation.read(each) for each in results]
        numbers = [each.output_nr for each in results]

        def backward(gradients: list[torch.Tensor]) -> list[torch.Tensor | None]:
            given = dict(zip(numbers, gradients, strict=True))
            found = node.apply(*(given.get(number) for number in range(len(node._input_metadata))))
            found = found if isinstance(found, tuple | list) else [found]
            return [each for each, needed in zip(found, node.needs_input_grad, strict=False) if needed]

        if node._forward_cls is CheckpointFunction:
            raise UnsupportedError("tapeline has no reentrant checkpoint; give `checkpoint` use_reentrant=False")
        translation.recording = None
        for result, value in zip(results, tl.with_gradient(values, inputs, translated(backward)), strict=True):
            result.start_anew(value)


def _on_values(
    method: Callable[..., Any], translation: T.Translation, tensor: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        values = translation.emit(lambda x: lent(values_of(x).clone()), translation.read(tensor))
        return method(values, *args, **kwargs)


def _requires_grad(translation: T.Translation, tensor: torch.Tensor) -> bool:
    translation.custom_gradients.attach(translation)
    return translation.read(tensor).requires_grad


def _as_array(
    method: Callable[..., Any], translation: T.Translation, tensor: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    """As in PyTorch, a gradient is not cut by accident."""
    is_taping = torch.is_grad_enabled() and tl.grad_enabled()
    if is_taping and _requires_grad(translation, tensor) and not kwargs.get("force"):
        raise RuntimeError("an array or a copy of this tensor would lose its gradient; `detach()` it if that is meant")
    return _on_values(method, translation, tensor, *args, **kwargs)


def _set_requires_grad(translation: T.Translation, tensor: torch.Tensor, requires_grad: bool = True) -> torch.Tensor:
    if _requires_grad(translation, tensor) != requires_grad:
        if not isinstance(tensor, T.StandIn):
            translation.read(tensor).requires_grad_(requires_grad)
            return tensor
        tensor.start_anew(
            translation.emit(lambda x: x.detach().requires_grad_(requires_grad), translation.read(tensor))
        )
    return tensor


def _set_data(translation: T.Translation, tensor: torch.Tensor, values: torch.Tensor) -> None:
    if (tensor.shape, tensor.dtype) != (values.shape, values.dtype):
        raise UnsupportedError("tapeline cannot give a tensor `data` of another shape or dtype")
    # Views that were taken before keep the old values.
    translation.custom_gradients.attach(translation)
    stand_in = translation.stand_in_for(tensor)
    old, new = translation.read(stand_in), translation.read(values)
    stand_in.start_anew(
        translation.emit(with_values, old, new)
        if old.requires_grad
        else translation.emit(tl.Tensor.clone, new, taped=False)
    )
    stand_in.place.version = 1


def _register_hook(translation: T.Translation, tensor: torch.Tensor, hook: Callable[..., Any]) -> Any:
    translation.custom_gradients.attach(translation)
    translation.recording = None
    return translation.read(tensor).register_hook(translated(hook))


def _grad(translation: T.Translation, outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> Any:
    if not tl.grad_enabled():
        raise UnsupportedError(
            "tapeline has no torch.autograd.grad inside a backward pass, a validation or a prediction"
        )
    if options.get("is_grads_batched") or options.get("materialize_grads"):
        raise UnsupportedError("tapeline's torch.autograd.grad has neither is_grads_batched nor materialize_grads")
    translation.custom_gradients.attach(translation)
    upstream = [grad_outputs] if isinstance(grad_outputs, torch.Tensor) else grad_outputs
    tensors = pytree.tree_map_only(torch.Tensor, translation.read, (list(outputs), list(inputs), upstream))
    kept = {name: options[name] for name in ("retain_graph", "create_graph", "allow_unused")}
    gradients = translation.emit(tl.grad, *tensors, options=kept)
    return tuple(each if each is None else T.StandIn.at(T.Place(each)) for each in gradients)


def _refuse(name: str, *_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError(f"tapeline has no {name} inside translated code")


_Tensor: Any = torch.Tensor

# What takes the place of these, with the translation as its first argument.
METHODS: dict[Any, Callable[..., Any]] = {
    **{each: partial(_as_array, each) for each in (_Tensor.numpy, _Tensor.__array__)},
    **{each: partial(_on_values, each) for each in (_Tensor.tolist, _Tensor.__repr__, _Tensor.__format__)},
    _Tensor.requires_grad.__get__: _requires_grad,
    _Tensor.requires_grad.__set__: _set_requires_grad,
    _Tensor.requires_grad_: _set_requires_grad,
    _Tensor.data.__set__: _set_data,
    _Tensor.register_hook: _register_hook,
    torch.autograd.grad: _grad,
    torch.autograd.backward: partial(_refuse, "torch.autograd.backward"),
    _Tensor.backward: partial(_refuse, "Tensor.backward"),
    _Tensor.data_ptr: partial(_refuse, "Tensor.data_ptr"),
}
