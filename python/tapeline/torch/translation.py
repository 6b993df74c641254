"""The translator. PyTorch code runs on stand-ins, which hold no values, and each ATen op becomes tapeline's ops.

It sits where PyTorch's autograd would, so it sees the casts of `torch.autocast`, and ops such as `batch_norm` whole.
An op is a view, has a rule, writes another op's result in place, or is taken apart by PyTorch's own decompositions.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache, partial
from typing import Any, Self

import torch
from torch._C import DispatchKey
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode, enable_reentrant_dispatch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

import tapeline as tl
from tapeline import _core

from . import functions, program, views
from .crossing import (
    TORCH_DTYPES,
    UnsupportedError,
    copied,
    dense_strides,
    dtype_of,
    lent,
    mapped,
    memory_order,
    require_cpu,
)
from .rules import RULES, Rule
from .rules.pointwise import narrowed, with_values
from .rules.table import value_reads
from .views import DETACH, Lens, Path

aten = torch.ops.aten

# The tensors of the modules that tapeline has adopted, for those of the modules themselves.
ADOPTED = WeakIdKeyDictionary()

_NO_MEMORY = torch.empty(2**60, dtype=torch.uint8, device="meta")
_CHANNELS_LAST = torch.channels_last, torch.channels_last_3d
_NOT_LEARNT = (
    "a PyTorch tensor that requires a gradient is no parameter of the model, so it will not learn; "
    "make it one, or call its requires_grad_(False)"
)
_thread = threading.local()


def current() -> Translation | None:
    """The translation that this thread is in."""
    return getattr(_thread, "translation", None)


class Place:
    """What a stand-in holds: its present value, and for a view, where it comes from."""

    __slots__ = ("base", "is_written_on_tape", "layout", "lens", "parent", "value", "version")

    def __init__(self, value: tl.Tensor, parent: Place | None = None, lens: Lens = DETACH) -> None:
        self.value, self.parent, self.lens = value, parent, lens
        self.base: Place | None = None if parent is None else parent.root
        # A root counts its writes. A view has the count at which it was taken.
        self.version: int = 0 if self.base is None else self.base.version
        self.is_written_on_tape = False
        # The shape, strides and offset that PyTorch would have given it, whatever tapeline's are.
        self.layout: tuple[Sequence[int], Sequence[int], int] = (), (), 0

    @property
    def root(self) -> Place:
        """The place that is no view, and has this one's memory."""
        return self.base or self

    @property
    def path(self) -> Path:
        """From the root to here."""
        return () if self.parent is None else (*self.parent.path, self.lens)

    def outline(self) -> torch.Tensor:
        """A tensor of its layout that has no memory."""
        return _NO_MEMORY.as_strided(*self.layout)


class StandIn(torch.Tensor):
    """What PyTorch code gets for one of tapeline's tensors."""

    place: Place

    @classmethod
    def at(cls, place: Place, strides: Sequence[int] | None = None, offset: int = 0) -> Self:
        """Without strides, it is contiguous."""
        shape, dtype = place.value.shape, TORCH_DTYPES[place.value.dtype]
        place.layout = shape, strides or dense_strides(shape, range(len(shape))), offset
        # PyTorch's autograd sees no op. The flag only makes it hand us the node of each `torch.autograd.Function`.
        made: Self = torch.Tensor._make_wrapper_subclass(
            cls, *place.layout, dtype=dtype, requires_grad=dtype.is_floating_point
        )
        made.place = place
        return made

    def start_anew(self, value: tl.Tensor) -> None:
        """Takes the same numbers with another history, and is no view from now on."""
        layout, self.place = self.place.layout, Place(value)
        self.place.layout = layout

    @staticmethod
    def _call_on_values(function: Callable[..., list[tl.Tensor]], inputs: Sequence[Any]) -> list[StandIn]:
        """Lets a `tl.Op`, such as a custom one, take stand-ins."""
        if (translation := current()) is None:
            raise UnsupportedError("an op got a tensor of tapeline's outside the translated code")
        translation.custom_gradients.attach(translation)
        values = [translation.read(each) if isinstance(each, torch.Tensor) else each for each in inputs]
        results = translation.emit(function, *values, taped=torch.is_grad_enabled())
        return [translation.stand_in(Place(each)) for each in results]

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if current() is None:  # It has outlived its translation, say in a module's attribute.
            with Translation():
                return function(*args, **kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise UnsupportedError(f"{op.name()} got a tensor of tapeline's outside the translated code")


class _Methods(TorchFunctionMode):
    """Takes the calls that are no ATen ops."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if (own := functions.METHODS.get(function)) is not None and (translation := current()) is not None:
                return own(translation, *args, **kwargs or {})
            return function(*args, **kwargs or {})


class Translation(TorchDispatchMode):
    """Inside this scope, PyTorch's ops are tapeline's. At its end, the tensors from outside get what was written."""

    def __init__(self, device: str = "cpu", recording: program.Recording | None = None) -> None:
        super().__init__()
        self.device = device
        # None once the calls would not do for other values.
        self.recording = recording
        self.custom_gradients = functions.CustomGradients()
        self._outsiders: dict[int, tuple[torch.Tensor, StandIn, tl.Tensor | None]] = {}
        self._decomposing: list[OpOverload] = []
        self._autocasts = True
        self._scopes = ExitStack()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The scope keeps Dynamo out once for all ops.

    def __enter__(self) -> Self:
        enter, taping = self._scopes.enter_context, torch.is_grad_enabled()
        self._scopes.callback(setattr, _thread, "translation", current())
        self._scopes.callback(
            torch._C._dynamo.eval_frame.set_eval_frame, torch._C._dynamo.eval_frame.set_eval_frame(None)
        )
        self._scopes.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        if current() is not None:
            enter(_disable_current_modes())
        if torch.is_inference_mode_enabled():
            enter(torch.inference_mode(False))
            torch.set_grad_enabled(taping)
        _thread.translation = self
        enter(torch._C._AutoDispatchBelowADInplaceOrView())
        enter(_Methods())
        self._scopes.callback(super().__exit__, None, None, None)
        super().__enter__()
        return self

    def __exit__(self, error_type: Any, *_: Any) -> None:
        self._scopes.close()
        if error_type is not None or tl.in_dry_run():
            return
        written = [each for each in self._outsiders.values() if each[1].place.version]
        # A new value may be a view of another's old one.
        values = [stand_in.place.value.detach().clone() for _, stand_in, _ in written]
        for (tensor, stand_in, adopted), value in zip(written, values, strict=True):
            if adopted is None:
                with _disable_current_modes():
                    tensor.detach().copy_(lent(value.cpu()))
            elif stand_in.place.value is not adopted:
                _core.copy(adopted.detach(), value)

    # Values.

    def emit(self, function: Callable[..., Any], *args: Any, taped: bool = True, options: Any = None) -> Any:
        """Every call to tapeline goes through here."""
        reads = value_reads.count
        results = program.call(function, args, options or {}, taped)
        if self.recording is not None and results is not NotImplemented:
            if self.recording.note(function, args, options or {}, taped, results):
                value_reads.count = reads
            elif value_reads.count != reads:
                self.recording = None
        return results

    def place_of(self, tensor: torch.Tensor) -> Place:
        """What a tensor holds in this translation."""
        return self.stand_in_for(tensor).place

    def stand_in_for(self, tensor: torch.Tensor) -> StandIn:
        """A tensor that is no stand-in is either an adopted module's, or a constant."""
        if isinstance(tensor, StandIn):
            return tensor
        if id(tensor) not in self._outsiders:
            self.recording = None
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                adopted = ADOPTED.get(tensor)
                if adopted is None and tensor.requires_grad and torch.is_grad_enabled():
                    warnings.warn(_NOT_LEARNT, tl.TapelineWarning, stacklevel=1)
                value = copied(tensor, self.device) if adopted is None else adopted
                stand_in = StandIn.at(Place(value), tensor.stride(), int(tensor.storage_offset()))
            self._outsiders[id(tensor)] = tensor, stand_in, adopted
        return self._outsiders[id(tensor)][1]

    def read(self, tensor: torch.Tensor | Place) -> tl.Tensor:
        """The present value."""
        place = tensor if isinstance(tensor, Place) else self.place_of(tensor)
        if place.parent is not None and place.version != place.root.version:
            value = self.emit(place.lens.get, self.read(place.parent))
            has_own_history = place.lens is DETACH and place.value.requires_grad
            place.value = self.emit(with_values, place.value, value) if has_own_history else value
            place.version = place.root.version
        return place.value

    def write(self, place: Place, value: tl.Tensor, taped: bool) -> None:
        """Gives a place a new value. If that is not `taped`, gradients go on to the old one."""
        old = self.read(place)
        if old.requires_grad and not taped:
            value = self.emit(with_values, old, value)
        if place.parent is None:
            place.version += 1
            place.is_written_on_tape |= taped and (old.requires_grad or value.requires_grad)
        else:
            whole = self.emit(place.lens.put, self.read(place.parent), value)
            self.write(place.parent, whole, taped and place.lens is not DETACH)
        place.value, place.version = value, place.root.version

    def stand_in(self, place: Place, strides: Sequence[int] | None = None, offset: int = 0) -> StandIn:
        """For an op's result."""
        made = StandIn.at(place, strides, offset)
        self.custom_gradients.note(made)
        return made

    # Ops.

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is not aten.detach.default:  # A Function's node saves its results so, and must not keep their tape.
            self.custom_gradients.attach(self)
        return _route(op)(self, op, args, kwargs or {})

    def _is_autocasting(self) -> bool:
        with enable_reentrant_dispatch():
            return self._autocasts and torch.is_autocast_enabled("cpu")

    def _view(self, place: Place, path: Path) -> StandIn:
        outline = place.outline()
        if not torch.is_grad_enabled() and self.read(place).requires_grad:
            path = (DETACH, *path)
        for lens in path:
            outline = lens.view(outline)
            place = Place(self.emit(lens.get, self.read(place)), place, lens)
        return self.stand_in(place, outline.stride(), int(outline.storage_offset()))

    def _take_view(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        place = self.place_of(args[0])
        paths = views.VIEWS[_name_of(op)](place.layout[0], *args[1:], **kwargs)
        return [self._view(place, path) for path in paths] if isinstance(paths, list) else self._view(place, paths)

    def _as_strided(self, _: OpOverload, args: Any, __: Any) -> StandIn:
        place = self.place_of(args[0])
        offset = place.layout[2] if len(args) < 4 or args[3] is None else args[3]
        path = views.as_strided(place.root.outline(), args[1], args[2], offset)
        return self._view(place.root, (DETACH, *path) if any(lens is DETACH for lens in place.path) else path)

    def _lift(self, _: OpOverload, args: Any, __: Any) -> torch.Tensor:
        """What `torch.tensor` has just made."""
        if isinstance(args[0], StandIn):
            return args[0]
        return self.stand_in(Place(self.emit(tl.Tensor.clone, copied(args[0], self.device))))

    def _argument(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self.read(value)
        if isinstance(value, list):
            return [self._argument(each) for each in value]
        if isinstance(value, complex | torch.Generator):
            raise UnsupportedError(f"tapeline takes no {type(value).__name__} as an argument")
        return dtype_of(value) if isinstance(value, torch.dtype) else value

    def _results(self, rule: Rule, args: Any, kwargs: Any) -> Any:
        if kwargs.get("device") is not None:
            require_cpu(kwargs["device"])
        if kwargs.get("layout") not in (None, torch.strided):
            raise UnsupportedError(f"tapeline has no layout {kwargs['layout']}")
        inputs = [self._argument(each) for each in args]
        options = {name: self._argument(value) for name, value in kwargs.items() if name not in _PLACEMENT}
        if rule.takes_device:
            options["device"] = self.device
        if rule.float32 and inputs[0].dtype in (tl.float16, tl.bfloat16) and self._is_autocasting():
            inputs[0] = self.emit(tl.Tensor.float, inputs[0])
        options = {name: value for name, value in options.items() if name != "generator"}
        results = self.emit(rule.function, *inputs, taped=torch.is_grad_enabled(), options=options)
        for statistic in rule.updates(*args):
            place = self.place_of(statistic)
            self.write(place, self.read(place), taped=False)
        return results

    def _order_of(self, op: OpOverload, rule: Rule, args: Any, kwargs: Any, shape: Sequence[int]) -> Sequence[int]:
        """How PyTorch would lay a result out. That decides whether a later `reshape` or `contiguous` is a view."""
        plain, channels_last = list(range(len(shape))), [0, *range(2, len(shape)), 1]
        if (wanted := kwargs.get("memory_format")) not in (None, torch.preserve_format):
            return channels_last if wanted in _CHANNELS_LAST else plain
        is_pointwise = rule.layout == "like" or _is_pointwise(op)
        if is_pointwise or (rule.layout == "image" and len(shape) in (4, 5)):
            for each in args[0] if isinstance(args[0], list) else args:
                sizes, strides, _ = self.place_of(each).layout if isinstance(each, torch.Tensor) else ((), (), 0)
                if is_pointwise and sizes == shape and all(strides):
                    return memory_order(strides)
                if not is_pointwise and len(sizes) == len(shape) and sizes[1] > 1 and strides[1] == 1 < strides[-1]:
                    return channels_last
        return plain

    def _apply_rule(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        rule = RULES[_name_of(op)]
        if rule.is_identity(*args):
            return args[0]
        if (results := self._results(rule, args, kwargs)) is NotImplemented:
            return self._decompose(op, args, kwargs)
        if _writes_first(op):
            return self._overwrite(args[0], results)

        def stand_in(value: tl.Tensor) -> StandIn:
            shape = value.shape
            return self.stand_in(Place(value), dense_strides(shape, self._order_of(op, rule, args, kwargs, shape)))

        made = mapped(stand_in, tl.Tensor, results)
        return tuple(made) if len(op._schema.returns) > 1 else made

    def _overwrite(self, target: torch.Tensor, value: tl.Tensor) -> torch.Tensor:
        place, taped = self.place_of(target), torch.is_grad_enabled()
        if value.shape != tuple(place.layout[0]):
            raise RuntimeError(f"a result of the shape {list(value.shape)} cannot replace {list(place.layout[0])}")
        if value.dtype is not place.value.dtype:
            value = self.emit(narrowed, value, place.value.dtype, taped=taped)
        self.write(place, value, taped)
        if torch.is_autocast_cache_enabled():
            torch.clear_autocast_cache()
        return target

    def _become(self, op: OpOverload, target: torch.Tensor, other: StandIn) -> torch.Tensor:
        if not isinstance(target, StandIn):
            raise UnsupportedError(f"tapeline has no {op.name()} for a module's own tensors")
        if op is not aten.detach_.default:
            with torch._C._DisableTorchDispatch():
                target.data = other
        target.place = other.place
        return target

    def _call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Translates the ops that a function calls, from within an op."""
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            return function(*args, **kwargs)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def _in_place(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        plain = _without_writes(op)
        result = _route(plain)(self, plain, args, kwargs)
        if torch.Tag.inplace_view in op.tags:
            return self._become(op, args[0], result)
        return args[0] if result is args[0] else self._overwrite(args[0], self.read(result))

    def _into(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        targets = [kwargs.pop(each.name) for each in op._schema.arguments if each.is_out]
        results = self._call(op.overloadpacket, args, kwargs)
        for target, result in zip(targets, results if len(targets) > 1 else [results], strict=True):
            if target.shape == result.shape:
                self._overwrite(target, self.read(result))
            else:
                self._become(op, target, self._call(result.to, [target.dtype], {"copy": True}))
        return tuple(targets) if len(targets) > 1 else targets[0]

    def _for_each(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """The ops on lists of tensors, which a compiled optimizer uses."""
        single = getattr(aten, op.overloadpacket.__name__.removeprefix("_foreach_"))
        named = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
        count = next(len(each) for each in args if isinstance(each, list))
        results = []
        for index in range(count):
            own = {name: each[index] if isinstance(each, list) else each for name, each in named.items()}
            options = {name: own.pop(name) for name in kwargs}
            if single.__name__.startswith("addc"):
                options["value"] = own.pop("scalars", own.pop("value", 1))
            results.append(self._call(single, own.values(), options))
        return results if op._schema.returns else None

    def _decompose(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        parts, outer = _parts_of(op), self._decomposing
        # Some decompositions end in a primitive, which is defined by the op itself.
        if parts is None or (op in outer and outer[-1].namespace == "prims"):
            within = f", which {outer[0].name()} needs" if outer and outer[0] is not op else ""
            raise UnsupportedError(
                f"tapeline has no translation of the op {op.name()}{within}. "
                "Write it with other ops, or keep it outside the code that runs on tapeline"
            )
        # As in PyTorch, autocast sees the parts of a composite op, unless it has seen the whole.
        autocasts = self._autocasts
        self._autocasts = (
            autocasts and _has(op, DispatchKey.CompositeImplicitAutograd) and not _has(op, DispatchKey.AutocastCPU)
        )
        scope: AbstractContextManager[Any] = nullcontext()
        if self._is_autocasting():
            scope = torch._C._SetExcludeDispatchKeyGuard(DispatchKey.AutocastCPU, False)
        outer.append(op)
        try:
            with scope:
                return self._call(parts, args, kwargs)
        finally:
            outer.pop()
            self._autocasts = autocasts


# The keywords that say where PyTorch is to put a result.
_PLACEMENT = {"device", "layout", "pin_memory", "memory_format", "non_blocking", "requires_grad"}


@cache
def _name_of(op: OpOverload) -> str:
    return str(op.name()).removeprefix("aten::")


@cache
def _has(op: OpOverload, key: DispatchKey) -> bool:
    return bool(torch._C._dispatch_has_kernel(op.name()) and op.has_kernel_for_dispatch_key(key))


@cache
def _is_pointwise(op: OpOverload) -> bool:
    return torch.Tag.pointwise in op.tags


@cache
def _writes_first(op: OpOverload) -> bool:
    return any(each.is_write and not each.is_out for each in op._schema.arguments[:1])


@cache
def _without_writes(op: OpOverload) -> Any:
    """The op whose result an op such as `add_` writes, if there is one."""
    packet = getattr(aten, op.overloadpacket.__name__.removesuffix("_"), None)
    if op.namespace != "aten" or packet is None or packet is op.overloadpacket:
        return None

    def signature(op: OpOverload) -> list[str]:
        return [str(each.type) for each in op._schema.arguments]

    overloads = (getattr(packet, name) for name in packet.overloads())
    return next((each for each in overloads if signature(each) == signature(op) and not each._schema.is_mutable), None)


@cache
def _parts_of(op: OpOverload) -> Callable[..., Any] | None:
    if op.namespace == "prims":
        return partial(op._op_dk, DispatchKey.CompositeExplicitAutograd)
    if _has(op, DispatchKey.CompositeImplicitAutograd):
        return partial(op.decompose)
    if op is aten.allclose.default:
        return lambda *args: torch.isclose(*args).all().item()
    # Batch norm's would put the running statistics on the tape.
    is_known = op in decomposition_table and op.namespace == "aten" and "batch_norm" not in op.name()
    return partial(decomposition_table[op]) if is_known else None


@cache
def _route(op: OpOverload) -> Callable[[Translation, OpOverload, Any, Any], Any]:
    name = _name_of(op)
    if name in RULES:
        return Translation._apply_rule
    if name in views.VIEWS:
        return Translation._take_view
    if name == "as_strided":
        return Translation._as_strided
    if name == "lift_fresh":
        return Translation._lift
    if name.startswith("_foreach_"):
        return Translation._for_each
    if op.namespace == "profiler":
        return lambda _, op, args, kwargs: op(*args, **kwargs)
    if op.namespace == "aten" and any(each.is_out for each in op._schema.arguments):
        return Translation._into
    return Translation._in_place if _writes_first(op) and _without_writes(op) else Translation._decompose
