"""Modules to subclass, their containers, and the models that are built in or come from plugins."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from fnmatch import fnmatchcase
from typing import Any, Self

from numpy.typing import ArrayLike

from . import _core
from ._core import DType
from .errors import Error, InputError
from .registry import Op, engine_options
from .settings import seeded_globals
from .tensors import Tensor, _tensor_of, tensor

State = Mapping[str, Tensor | ArrayLike]


class Parameter(Tensor):
    """A tensor that a module learns once it is one of its attributes. It shares the storage of a tensor `data`."""

    def __init__(self, data: Tensor | ArrayLike, requires_grad: bool = True) -> None:
        leaf = data.detach() if isinstance(data, Tensor) else tensor(data)
        self._handle = leaf.requires_grad_(requires_grad)._handle


def as_tensors(state: State) -> list[tuple[str, Tensor]]:
    """Named values, in which arrays are copied to tensors."""
    return [(name, value if isinstance(value, Tensor) else tensor(value)) for name, value in state.items()]


class _OutermostCall(threading.local):
    """While the trainer calls a loss, each module that this calls runs under the run's autocast, and gives float32."""

    scope: Callable[[], AbstractContextManager[None]] | None = None

    @contextmanager
    def under(self, scope: Callable[[], AbstractContextManager[None]] | None) -> Iterator[None]:
        outer, self.scope = self.scope, scope
        try:
            yield
        finally:
            self.scope = outer


outermost_call = _OutermostCall()


def _widened(result: Any) -> Any:
    if isinstance(result, Tensor):
        return result.float() if result.dtype in (DType.float16, DType.bfloat16) else result
    if type(result) is dict:
        return {name: _widened(each) for name, each in result.items()}
    return type(result)(map(_widened, result)) if type(result) in (list, tuple) else result


class Module:
    """A tree of named parameters and buffers, as in PyTorch. Subclass it, assign its parts and define `forward`."""

    training = True
    _buffer_names: tuple[str, ...] = ()
    _keeps_statistics = False

    def forward(self, *inputs: Any, **options: Any) -> Any:
        """What calling the module computes."""
        raise NotImplementedError(f"{type(self).__name__} has no `forward`")

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        if (scope := outermost_call.scope) is None:
            return self.forward(*inputs, **options)
        with outermost_call.under(None), scope():
            return _widened(self.forward(*inputs, **options))

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(vars(self).get(name), Parameter) and not isinstance(value, Parameter | None):
            raise TypeError(f"'{name}' is a parameter, so assign a `tl.Parameter`, or copy values into it")
        super().__setattr__(name, value)

    def register_parameter(self, name: str, value: Tensor | None) -> None:
        """Assigns a parameter."""
        setattr(self, name, value if isinstance(value, Parameter | None) else Parameter(value))

    def register_buffer(self, name: str, value: Tensor | None) -> None:
        """Assigns a tensor that is saved and moved with the module, but not learnt."""
        self._buffer_names = (*self._buffer_names, name)
        setattr(self, name, value if value is None else value.detach())

    def add_module(self, name: str, module: Module) -> None:
        """Assigns a child."""
        setattr(self, name, module)

    def named_children(self) -> list[tuple[str, Module]]:
        """The modules among its attributes. Those in a list count only in a `ModuleList`."""
        return [(name, value) for name, value in vars(self).items() if isinstance(value, Module)]

    def children(self) -> list[Module]:
        """The modules among its attributes."""
        return [child for _, child in self.named_children()]

    def named_modules(self, prefix: str = "") -> Iterator[tuple[str, Module]]:
        """Itself, and all modules below it."""
        yield prefix, self
        for name, child in self.named_children():
            yield from child.named_modules(f"{prefix}.{name}" if prefix else name)

    def modules(self) -> list[Module]:
        """Itself, and each module below it once."""
        return list({id(module): module for _, module in self.named_modules()}.values())

    def apply(self, function: Callable[[Module], object]) -> Self:
        """Calls a function with each module, children first."""
        for child in self.children():
            child.apply(function)
        function(self)
        return self

    def _own_tensors(self) -> list[tuple[str, Tensor]]:
        own = [(name, value) for name, value in vars(self).items() if isinstance(value, Tensor)]
        parameters = [each for each in own if isinstance(each[1], Parameter)]
        return parameters + [each for each in own if each[0] in self._buffer_names and type(each[1]) is not Parameter]

    def _tensors(self) -> list[tuple[str, Tensor]]:
        return [
            (f"{prefix}.{name}" if prefix else name, value)
            for prefix, module in self.named_modules()
            for name, value in module._own_tensors()
        ]

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """The parameters of the whole tree. One that is tied is listed once."""
        found: dict[int, tuple[str, Parameter]] = {}
        for name, value in self._tensors():
            if isinstance(value, Parameter):
                found.setdefault(id(value), (name, value))
        return list(found.values())

    def parameters(self) -> list[Parameter]:
        """The parameters of the whole tree, each once."""
        return [value for _, value in self.named_parameters()]

    def parameters_matching(self, glob: str) -> list[Parameter]:
        """Those whose names match a pattern, such as "encoder.*". If there are none, that is an `InputError`."""
        if found := [value for name, value in self.named_parameters() if fnmatchcase(name, glob)]:
            return found
        raise InputError(f"'{glob}' matches no parameter")

    def named_buffers(self) -> list[tuple[str, Tensor]]:
        """The buffers of the whole tree."""
        return [(name, value) for name, value in self._tensors() if not isinstance(value, Parameter)]

    def state_dict(self) -> dict[str, Tensor]:
        """Parameters and buffers under PyTorch's names. They share the module's storage."""
        return {name: value.detach() for name, value in self._tensors()}

    def load_state_dict(self, state: State) -> None:
        """Copies tensors or arrays in. If any is missing, misshapen or unknown, an `InputError` lists them."""
        _core.model_of(ModelCode(self)).load(as_tensors(state))

    def to(self, *targets: DType | str) -> Self:
        """Moves its tensors to a device, or its floating-point ones to a dtype. Make the optimizer afterwards."""
        model = _core.model_of(ModelCode(self))
        for target in targets:
            model.cast(target) if isinstance(target, DType) else model.move(target)
        return self

    def train(self, mode: bool = True) -> Self:
        """Puts the whole tree in training mode, or in evaluation mode."""
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """Puts the whole tree in evaluation mode."""
        return self.train(False)

    def zero_grad(self) -> None:
        """Drops the parameters' gradients."""
        for parameter in self.parameters():
            parameter.grad = None

    def requires_grad_(self, required: bool = True) -> Self:
        """Sets `requires_grad` of all parameters."""
        for parameter in self.parameters():
            parameter.requires_grad_(required)
        return self

    def freeze(self, parameters: Iterable[Tensor] | None = None) -> None:
        """Stops the gradients of these parameters, or of all. A batch norm that is all frozen keeps its statistics."""
        self._set_frozen(list(self.parameters() if parameters is None else parameters), True)

    def unfreeze(self, parameters: Iterable[Tensor] | None = None) -> None:
        """Undoes `freeze`."""
        self._set_frozen(list(self.parameters() if parameters is None else parameters), False)

    def _set_frozen(self, parameters: list[Tensor], frozen: bool) -> None:
        own = [value for _, value in self._own_tensors()]
        for value in (touched := set(own) & set(parameters)):
            value.requires_grad_(not frozen).grad = None
        if touched:
            self._keeps_statistics = not any(value.requires_grad for value in own)
        for child in self.children():
            child._set_frozen(parameters, frozen)

    def __repr__(self) -> str:
        own = ", ".join(f"{name}: {list(value.shape)}" for name, value in self._own_tensors() if "." not in name)
        lines = "".join(f"\n({name}): {child!r}" for name, child in self.named_children()).replace("\n", "\n  ")
        return f"{type(self).__name__}({own}{lines}{lines and os.linesep})"


class ModuleList(Module):
    """A list whose modules are children, named by their indices."""

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        self.extend(modules)

    def append(self, module: Module) -> Self:
        """Adds a module at the end."""
        if not isinstance(module, Module):
            raise TypeError(f"a {type(self).__name__} holds modules, not {type(module).__name__}")
        self.add_module(str(len(self)), module)
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        """Adds modules at the end."""
        for module in modules:
            self.append(module)
        return self

    def __len__(self) -> int:
        return len(self.children())

    def __iter__(self) -> Iterator[Module]:
        return iter(self.children())

    def __getitem__(self, index: int | slice) -> Any:
        return self.children()[index]

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module(self.named_children()[index][0], module)


class Sequential(ModuleList):
    """Calls its modules one after the other."""

    def __init__(self, *modules: Module) -> None:
        super().__init__(modules)

    def forward(self, x: Any) -> Any:
        """The last module's result."""
        for module in self:
            x = module(x)
        return x

    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(*self.children()[index]) if isinstance(index, slice) else self.children()[index]


class ModuleDict(Module):
    """A dict whose modules are children, named by their keys."""

    def __init__(self, modules: Mapping[str, Module] | None = None) -> None:
        self._entries = dict(modules or {})

    def named_children(self) -> list[tuple[str, Module]]:
        """Its entries."""
        return list(self._entries.items())

    items = named_children

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __getitem__(self, name: str) -> Module:
        return self._entries[name]

    def __setitem__(self, name: str, module: Module) -> None:
        self._entries[name] = module


class Model(Module):
    """A module that tells the imaging tasks more than its `forward`, which keeps the size of [N, C, ...]."""

    def total_stride(self) -> int:
        """How much it shrinks its input at most. Images are padded to a multiple of it."""
        return 1

    def axis_strides(self, dims: int) -> Sequence[int]:
        """The same for each of the `dims` axes."""
        return [self.total_stride()] * dims

    def training_outputs(self, x: Tensor) -> list[tuple[Tensor, float]]:
        """Predictions of the input's size, with the weights of their losses, as for deep supervision."""
        return [(self(x), 1.0)]


class _Part(Module):
    """A branch of a registered model, through which its tensors are reached by their dotted names."""

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise Error("a part of a built-in model holds tensors, but cannot be called, switched or replaced on its own")

    forward = train = __setattr__ = _set_frozen = _refuse

    def __getitem__(self, index: int) -> Any:
        return self.children()[index] if index < 0 else getattr(self, str(index))


class RegisteredModel(Model):
    """The model that a config names by `model.type`, with that section's other keys as keywords."""

    def __init__(self, type: str, **options: Any) -> None:
        self._type, self._options = type, options
        self._adopt(_core.make_model(type, engine_options(options)))

    def _adopt(self, model: _core.Model) -> Self:
        self._model, self.training = model, model.is_training()
        learnt = dict(self._model.parameters())
        self._flat = [
            (name, _tensor_of(value._handle, Parameter) if name in learnt else value)
            for name, value in self._model.tensors()
        ]
        self._root = _Part()
        for name, value in self._flat:
            *branches, leaf = name.split(".")
            part = self._root
            for branch in branches:
                part = vars(part).setdefault(branch, _Part())
            vars(part).update({leaf: value, "_buffer_names": (*part._buffer_names, leaf)})
        return self

    def __getattr__(self, name: str) -> Any:
        if "_root" in vars(self) and name in vars(self._root):
            return vars(self._root)[name]
        raise AttributeError(f"the model has no '{name}'")

    def __setattr__(self, name: str, value: Any) -> None:
        if "_root" in vars(self) and name in vars(self._root):
            self._root._refuse()
        super().__setattr__(name, value)

    def named_children(self) -> list[tuple[str, Module]]:
        """Only the modules that a subclass adds."""
        return [each for each in super().named_children() if each[1] is not self._root]

    def _own_tensors(self) -> list[tuple[str, Tensor]]:
        return self._flat + super()._own_tensors()

    def _set_frozen(self, parameters: list[Tensor], frozen: bool) -> None:
        self._model.freeze(parameters, frozen)
        super()._set_frozen(parameters, frozen)

    def forward(self, x: Tensor, *conditions: Tensor) -> Tensor:
        """From [N, in_channels, ...] to [N, out_channels, ...]. A plugin's model may take further inputs."""
        return self._model.forward(x, conditions)

    def train(self, mode: bool = True) -> Self:
        """Puts it in training mode, or in evaluation mode."""
        self._model.train(mode)
        return super().train(mode)

    def total_stride(self) -> int:
        """How much it shrinks its input at most."""
        return self._model.total_stride()

    def axis_strides(self, dims: int) -> Sequence[int]:
        """The same for each of the `dims` axes."""
        return self._model.axis_strides(dims)

    def training_outputs(self, x: Tensor) -> list[tuple[Tensor, float]]:
        """Its predictions with the weights of their losses. Deep supervision gives several."""
        has_own_forward = type(self).forward is not RegisteredModel.forward
        return super().training_outputs(x) if has_own_forward else self._model.training_outputs(x)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({sum(each.numel() for each in self.parameters()):,} parameters)"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_model", "_root")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        RegisteredModel.__init__(self, state["_type"], **state["_options"])
        saved = dict(state["_flat"])
        self.to(*[target for first in list(saved.values())[:1] for target in (first.dtype, first.device)])
        self.load_state_dict(saved)
        self.freeze(value for name, value in self.named_parameters() if not saved[name].requires_grad)
        vars(self).update({name: value for name, value in state.items() if name != "_flat"})
        self._model.train(self.training)


class UNet(RegisteredModel):
    """The built-in UNet. Its keywords are the keys of a config's `model` section, such as `channels` and `norm`."""

    def __init__(
        self,
        in_channels: int = 1,
        out_channels: int = 2,
        *,
        dims: int = 2,
        activation: str | Op = "relu",
        activation_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        for name in ("strides", "kernels"):
            if isinstance(options.get(name), list | tuple):
                options[name] = str([list(each) if isinstance(each, tuple) else each for each in options[name]])
        options |= {f"activation.{name}": value for name, value in (activation_options or {}).items()}
        options["activation"] = activation.name if isinstance(activation, Op) else activation
        super().__init__("unet", dims=dims, in_channels=in_channels, out_channels=out_channels, **options)


class ResNetUNet(RegisteredModel):
    """A 2-D UNet on resnet18, resnet34 or resnet50, with the names of segmentation_models.pytorch's `Unet`."""

    def __init__(self, in_channels: int = 3, out_channels: int = 2, encoder: str = "resnet18") -> None:
        super().__init__("resnet_unet", dims=2, in_channels=in_channels, out_channels=out_channels, encoder=encoder)


class ModelCode:
    """A module as the engine calls it, which sees its tensors as a flat list and sets its mode for each call."""

    def __init__(self, module: Module) -> None:
        if not isinstance(module, Module):
            raise TypeError(f"a model must be a `tl.Module`, not {type(module).__name__}")
        self.module = module
        self._known = [(name, value, value._handle) for name, value in module._tensors()]
        self._learns = {value: value.requires_grad for value in module.parameters()}

    def tensors(self) -> list[tuple[str, Tensor, bool]]:
        return [(name, value, isinstance(value, Parameter)) for name, value, _ in self._known]

    def left_out(self) -> list[str]:
        """The attributes that hold parameters in a plain list or dict, where nothing finds them."""

        def is_lost(each: object) -> bool:
            own = each.parameters() if isinstance(each, Module) else [each] if isinstance(each, Parameter) else []
            return any(parameter.requires_grad and parameter not in self._learns for parameter in own)

        return [
            f"{type(module).__name__}.{name}"
            for module in self.module.modules()
            for name, held in vars(module).items()
            if isinstance(held, list | tuple | dict)
            and any(map(is_lost, held.values() if isinstance(held, dict) else held))
        ]

    def ready(self, training: bool) -> Module:
        """The module, in the engine's mode and with what that has frozen."""
        self.module.train(training)
        for learns in (False, True):
            if changed := [each for each, did in self._learns.items() if each.requires_grad == learns != did]:
                self.module._set_frozen(list(changed), not learns)
                self._learns.update(dict.fromkeys(changed, learns))
        return self.module

    def check(self) -> None:
        """A tensor that the engine does not know would be missing from checkpoints."""
        now = {name: value._handle for name, value in self.module._tensors()}
        known = {name: handle for name, _, handle in self._known}
        if changed := [name for name in now | known if now.get(name) is not known.get(name)]:
            raise Error(
                f"the model has replaced or added its tensor '{changed[0]}' while it ran. "
                "Make all of them in `__init__`, and change a buffer in place, with `copy_` under `tl.no_grad()`"
            )

    def _checked(self, prediction: object) -> Tensor:
        if not isinstance(prediction, Tensor):
            raise TypeError(f"the model must give one tensor, not {type(prediction).__name__}")
        self.check()
        return prediction

    def forward(self, x: Tensor, conditions: list[Tensor], training: bool) -> Tensor:
        with seeded_globals():
            return self._checked(self.ready(training)(x, *conditions))

    def training_outputs(self, x: Tensor, training: bool) -> list[tuple[Tensor, float]]:
        module = self.ready(training)
        with seeded_globals():
            outputs = module.training_outputs(x) if hasattr(module, "training_outputs") else [(module(x), 1)]
        return [(self._checked(prediction), float(weight)) for prediction, weight in outputs]

    def total_stride(self) -> int:
        return max(int(self.module.total_stride()), 1) if hasattr(self.module, "total_stride") else 1

    def axis_strides(self, dims: int) -> list[int]:
        if not hasattr(self.module, "axis_strides"):
            return [self.total_stride()] * dims
        strides = [int(stride) for stride in self.module.axis_strides(dims)]
        if len(strides) != dims or min(strides) < 1:
            raise InputError(f"the model's `axis_strides` must give {dims} positive numbers, not {strides}")
        return strides


def module_of(model: _core.Model) -> tuple[Module, Callable[[], None]]:
    """The module that the trainer has lent, and a check to call after it has run."""
    if isinstance(code := model.code(), ModelCode):
        return code.ready(model.is_training()), code.check
    return object.__new__(RegisteredModel)._adopt(model), lambda: None


def save_safetensors(path: str | os.PathLike[str], state: State, metadata: Mapping[str, str] | None = None) -> None:
    """Writes named tensors or arrays to a file, which appears whole or not at all."""
    _core.save_safetensors(os.fspath(path), as_tensors(state), dict(metadata or {}))


def load_safetensors(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """Reads a file's tensors to the CPU, such as those of a run's model.safetensors."""
    return dict(_core.load_safetensors(os.fspath(path))[0])
