"""A `torch.nn.Module` as one of tapeline's, which the trainer, the predictor and the exporter can own."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Self

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import tapeline as tl
from tapeline import _core

from .crossing import UnsupportedError, copied, laid_out, lent
from .functions import translated
from .translation import ADOPTED, current

# The sides at which a model's stride is measured. Each is tried beside its double.
_PROBED_SIDES = 384, 512
_LOW_PRECISION = torch.float16, torch.bfloat16


class Module(tl.Model):
    """Runs a PyTorch module's own code on tapeline's ops, with copies of its parameters and buffers under their names.

    Args:
        module: It is left as it is, until `to_torch`.
        in_channels: The channels of its images, if it takes any. With them, its stride can be measured.
    """

    def __init__(self, module: nn.Module, in_channels: int | None = None) -> None:
        self.module: nn.Module = getattr(module, "_orig_mod", module)  # From under torch.compile.
        self.training = self.module.training
        self._in_channels = in_channels
        self._parts = list(self.module.modules())
        if any(part._backward_hooks or part._backward_pre_hooks for part in self._parts):
            raise UnsupportedError("tapeline calls no backward hook of a module; register it on a tensor")
        self._frozen_norms: set[nn.Module] = set()
        self._strides: dict[int, list[int]] = {}
        self._copies: dict[torch.Tensor, tl.Tensor] = {}
        self._named = [
            (name, self._copy_of(name, each)) for name, each in self.module.state_dict(keep_vars=True).items()
        ]
        for name, parameter in self.module.named_parameters():
            if parameter.requires_grad and parameter not in self._copies:
                raise UnsupportedError(
                    f"the parameter '{name}' is not in the module's state_dict, so no run could keep it"
                )
        self._slots = [
            (table, name, tensor)
            for part in self._parts
            for table in (part._parameters, part._buffers)
            for name, tensor in table.items()
            if tensor in self._copies
        ]
        ADOPTED.update(self._copies)

    def __getattr__(self, name: str) -> Any:
        """The module's own attributes. Its parts and methods come as functions of tapeline's tensors."""
        if name == "module" or name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self.module, name)
        if isinstance(found, torch.Tensor) and current() is None:
            return self._copies.get(found, found)
        return partial(self._call, found) if callable(found) and current() is None else found

    def _copy_of(self, name: str, tensor: Any) -> tl.Tensor:
        if not isinstance(tensor, torch.Tensor):
            raise UnsupportedError(f"the module's state_dict has '{name}', which is no tensor, so no run could keep it")
        if nn.parameter.is_lazy(tensor):
            raise UnsupportedError(f"'{name}' has no shape yet; call the module once before tapeline gets it")
        if tensor not in self._copies:
            copy = copied(tensor)
            if isinstance(tensor, nn.Parameter):
                # A convolution's weight lies as the kernels read it.
                copy = tl.Parameter(
                    laid_out(copy, [*range(2, copy.ndim), 1, 0]) if copy.ndim > 2 else copy, tensor.requires_grad
                )
                for hook in (tensor._backward_hooks or {}).values():
                    copy.register_hook(translated(hook))
            self._copies[tensor] = copy
        return self._copies[tensor]

    def _own_tensors(self) -> list[tuple[str, tl.Tensor]]:
        return self._named

    def _set_frozen(self, parameters: list[tl.Tensor], frozen: bool) -> None:
        super()._set_frozen(parameters, frozen)
        touched = set(parameters)
        for part in self._parts:
            own = [self._copies[each] for each in part.parameters(recurse=False) if each in self._copies]
            if getattr(part, "track_running_stats", False) and touched.intersection(own):
                (self._frozen_norms.discard if any(each.requires_grad for each in own) else self._frozen_norms.add)(
                    part
                )
        self.train(self.training)

    def train(self, mode: bool = True) -> Self:
        """Puts the module in training mode, or in evaluation mode, in which a frozen norm stays."""
        self.training = mode
        self.module.train(mode)
        for norm in self._frozen_norms:
            norm.training = False
        return self

    def to_torch(self) -> nn.Module:
        """Copies the present parameters and buffers into the PyTorch module, and gives that."""
        for tensor, copy in self._copies.items():
            tensor.detach().copy_(lent(copy.detach().cpu()))
        return self.module

    @contextmanager
    def _running(self) -> Iterator[None]:
        # One PyTorch module may have been adopted twice, as for an average of the weights.
        if any(ADOPTED.get(tensor) is not self._copies[tensor] for _, _, tensor in self._slots[:1]):
            ADOPTED.update(self._copies)
            self.train(self.training)
        elif self.module.training != self.training:
            self.train(self.training)
        # A dry run gives no values, so the module must keep nothing of it, such as a cached grid.
        tables = [each for part in self._parts for each in (vars(part), part._buffers)] if tl.in_dry_run() else []
        before = [dict(each) for each in tables]
        try:
            yield
        finally:
            for table, entries in zip(tables, before, strict=True):
                table.clear()
                table.update(entries)

    def _call(self, method: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
        def keeping_tensors(*inputs: Any, **options: Any) -> Any:
            results = method(*inputs, **options)
            for table, name, tensor in self._slots:
                if (assigned := table.get(name)) is not tensor:
                    table[name] = tensor
                    if isinstance(tensor, nn.Parameter) or assigned is None or assigned.shape != tensor.shape:
                        raise UnsupportedError(f"the module has replaced its '{name}' while it ran; change it in place")
                    tensor.copy_(assigned.detach())
            return results

        with self._running():
            return translated(keeping_tensors)(*inputs, **options)

    def forward(self, *inputs: Any, **options: Any) -> Any:
        """Calls the module. It takes and gives tapeline's tensors, or inside `translated` code, PyTorch's."""
        results = self._call(self.module, *inputs, **options)
        translation = current()
        if translation is None or tl.autocast_dtype(translation.device.partition(":")[0]) is None:
            return results
        # A loss gets float32, as it does from any other model.
        return tree_map_only(torch.Tensor, lambda x: x.float() if x.dtype in _LOW_PRECISION else x, results)

    def training_outputs(self, x: tl.Tensor) -> list[tuple[tl.Tensor, float]]:
        """What the module's method of this name gives, if it has one, as for deep supervision."""
        method: Any = getattr(self.module, "training_outputs", None)
        return super().training_outputs(x) if method is None else list(self._call(method, x))

    def total_stride(self) -> int:
        """What the module's method of this name gives, or else a multiple of the strides that have been measured."""
        method: Any = getattr(self.module, "total_stride", None)
        return (
            math.lcm(*(each for strides in self._strides.values() for each in strides))
            if method is None
            else int(method())
        )

    def axis_strides(self, dims: int) -> Sequence[int]:
        """How much the module shrinks each axis, unless it has a method that says so."""
        method: Any = getattr(self.module, "axis_strides", None)
        if method is not None:
            return list(method(dims))
        if hasattr(self.module, "total_stride"):
            return super().axis_strides(dims)
        if dims not in self._strides:
            self._strides[dims] = self._measured_strides(dims)
        return self._strides[dims]

    def _measured_strides(self, dims: int) -> list[int]:
        """A convolution that grows by 12 pixels as the image grows by 384 has the stride 32."""
        for side in _PROBED_SIDES if self._in_channels else ():
            try:
                small, large = (self._convolved_sizes([each] * dims) for each in (side, 2 * side))
            except Exception:  # noqa: S112 - A module may refuse a size in any way, and may take only one.
                continue
            growths = ([b[axis] - a[axis] for a, b in zip(small, large, strict=False)] for axis in range(dims))
            return [math.lcm(*(side // each for each in axis if each > 0 and side % each == 0)) for axis in growths]
        return [1] * dims

    def _convolved_sizes(self, sides: list[int]) -> list[Sequence[int]]:
        sizes: list[Sequence[int]] = []

        def note(_: nn.Module, inputs: Sequence[torch.Tensor], result: torch.Tensor) -> None:
            sizes.extend(each.shape[2:] for each in (*inputs[:1], result) if each.dim() == len(sides) + 2)

        def call() -> None:
            device = next((copy.device for copy in self._copies.values()), "cpu")
            self(tl.zeros(1, self._in_channels or 1, *sides, device=device))

        hooks = [part.register_forward_hook(note) for part in self._parts if isinstance(part, _ConvNd)]
        training = self.training
        try:
            with tl.no_grad():
                self.eval()
                _core.dry_run(call)
        finally:
            self.train(training)
            for hook in hooks:
                hook.remove()
        return sizes

    def __repr__(self) -> str:
        return f"tapeline.torch.Module({self.module!r})"


class _PortableDraws(TorchDispatchMode):
    """PyTorch's normal numbers differ between instruction sets, so initial weights are drawn by tapeline."""

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, aten = op(*args, **kwargs or {}), torch.ops.aten
        is_normal = op.overloadpacket in (aten.normal_, aten.randn, aten.randn_like)
        if (is_normal or op is aten.uniform_.default) and result.is_cpu and (kwargs or {}).get("generator") is None:
            given = list(args[1:]) if op._schema.is_mutable else []
            first, second = given + [0, 1][len(given) :]
            draws = tl.randn(result.shape) * second if is_normal else tl.rand(result.shape) * (second - first)
            result.copy_(lent(draws + first))
        return result


def adopted(factory: Callable[[], Any], in_channels: int | None) -> Any:
    """What a model's factory gives, and if that is PyTorch's, as a `Module`."""
    # In a dry run weights mean nothing, and tapeline draws none.
    with nullcontext() if tl.in_dry_run() else _PortableDraws():
        made = factory()
    return Module(made, in_channels) if isinstance(made, nn.Module) else made
