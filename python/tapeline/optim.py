"""Optimizers and their companions: schedules, clipping, the gradient scaler and the moving average."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from . import _core
from .errors import InputError
from .modules import Module, State, as_tensors
from .registry import engine_options
from .tensors import Tensor

Parameters = Iterable[Tensor] | Iterable[Mapping[str, Any]]


class _Stateful:
    _native: "_core.Optimizer | _core.GradScaler | _core.Ema"

    def state_dict(self) -> dict[str, Tensor]:
        """Its state, which shares its storage."""
        return dict(self._native.state())

    def load_state_dict(self, state: State) -> None:
        """Copies in what `state_dict` gave. If a tensor is missing, misshapen or unknown, nothing changes."""
        own, given = self.state_dict(), dict(as_tensors(state))
        if wrong := [
            name for name in own | given if name not in own or name not in given or own[name].shape != given[name].shape
        ]:
            raise InputError(f"the state does not fit: see {', '.join(wrong)}")
        for name, value in own.items():
            value.copy_(given[name].detach())


class Optimizer(_Stateful):
    """The optimizer that a config names by `optimizer.type`, with that section's other keys as keywords.

    `parameters` are tensors, or as in PyTorch dicts of `params` with an `lr` or a `weight_decay` of their own.
    """

    _native: _core.Optimizer

    def __init__(self, type: str, parameters: Parameters, **options: Any) -> None:
        if isinstance(parameters, Tensor):
            raise TypeError("an optimizer takes a list of tensors, not one tensor")
        given: list[Any] = list(parameters)
        groups = [{**each, "params": list(each["params"])} for each in given if isinstance(each, Mapping)]
        self.parameters: list[Tensor] = [each for each in given if not isinstance(each, Mapping)]
        self.parameters += [parameter for group in groups for parameter in group["params"]]
        if not self.parameters or len(set(self.parameters)) < len(self.parameters):
            raise InputError("an optimizer needs parameters, and each of them once")
        if not all(isinstance(each, Tensor) and each.is_leaf for each in self.parameters):
            raise InputError("an optimizer's parameters must be tensors that are no results of ops on the tape")
        self._native = _core.make_optimizer(type, self.parameters, engine_options(options))
        # Groups have shares of the rate, and nothing is a share of 0.
        default = self.lr
        self.lr = default or max([0, *(group.get("lr", 0) for group in groups)])
        if self.lr != default and (loose := [each for each in given if not isinstance(each, Mapping)]):
            groups.append({"params": loose})
        for group in groups:
            if unknown := group.keys() - {"params", "lr", "weight_decay"}:
                raise InputError(f"a group can set `lr` and `weight_decay`, but not {sorted(unknown)}")
            share = group.get("lr", default) / self.lr if self.lr else 1
            self.add_group(group["params"], share, group.get("weight_decay"))

    @property
    def lr(self) -> float:
        """The learning rate, which a schedule sets. Those of the groups follow it in proportion."""
        return self._native.lr()

    @lr.setter
    def lr(self, lr: float) -> None:
        self._native.set_lr(lr)

    def add_group(self, parameters: Iterable[Tensor], lr_scale: float = 1, weight_decay: float | None = None) -> None:
        """Moves some of its parameters into a group with settings of its own."""
        self._native.add_group(list(parameters), lr_scale, weight_decay)

    def step(self) -> None:
        """Updates the parameters that have a gradient, and runs the pending ops."""
        self._native.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the parameters' gradients, or sets them to 0."""
        if set_to_none:
            self._native.zero_grad()
        for gradient in [] if set_to_none else [each.grad for each in self.parameters]:
            if gradient is not None:
                gradient.zero_()


class Sgd(Optimizer):
    """Stochastic gradient descent, with PyTorch's options and formulas."""

    def __init__(
        self,
        parameters: Parameters,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(
            "sgd",
            parameters,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
        )


SGD = Sgd


class Adam(Optimizer):
    """Adam, with PyTorch's options and formulas."""

    def __init__(
        self,
        parameters: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
    ) -> None:
        super().__init__("adam", parameters, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad)


class AdamW(Optimizer):
    """Adam with decoupled weight decay, with PyTorch's options and formulas."""

    def __init__(
        self,
        parameters: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
    ) -> None:
        super().__init__("adamw", parameters, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad)


def clip_grad_norm(parameters: Iterable[Tensor], max_norm: float) -> Tensor:
    """Scales the gradients in place to a total norm of at most `max_norm`, and gives the norm that they had."""
    return _core.clip_grad_norm([parameters] if isinstance(parameters, Tensor) else list(parameters), max_norm)


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up, then a decay from `lr` to `min_lr`: constant, cosine, poly (`power`), or a registered one."""

    type: str
    lr: float
    total_steps: int
    warmup_steps: int = 0
    min_lr: float = 0
    options: Mapping[str, Any] = field(default_factory=dict)

    def at(self, step: int) -> float:
        """The learning rate of a step, counted from 1."""
        return _core.scheduled_lr(
            self.type, self.lr, self.total_steps, self.warmup_steps, self.min_lr, engine_options(self.options), step
        )


class GradScaler(_Stateful):
    """Keeps float16 gradients in range by scaling the loss."""

    _native: _core.GradScaler

    def __init__(
        self,
        device: str = "cpu",
        init_scale: float = 65536,
        growth_factor: float = 2,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
        min_scale: float = 2**-14,
    ) -> None:
        self._native = _core.make_scaler(
            enabled, init_scale, growth_factor, backoff_factor, growth_interval, min_scale, device
        )

    def scale(self, loss: Tensor) -> Tensor:
        """The loss to call `backward` on."""
        return self._native.scale(loss)

    def step(self, optimizer: Optimizer, max_norm: float | None = None) -> bool:
        """Unscales, clips, steps unless a gradient is not finite, updates the scale, and says whether it stepped."""
        return self._native.step(optimizer._native, max_norm)

    def update(self) -> None:
        """Does nothing, since `step` has updated the scale. It lets a loop that was written for PyTorch run."""

    def get_scale(self) -> float:
        """What the loss is multiplied by."""
        return float(self.state_dict()["scale"])


class Ema(_Stateful):
    """An exponential moving average of a module's tensors, or of named ones. `state_dict` has the averages."""

    _native: _core.Ema

    def __init__(self, followed: Module | Mapping[str, Tensor], decay: float) -> None:
        state = followed.state_dict() if isinstance(followed, Module) else followed
        self._native = _core.make_ema(list(state.items()), decay)

    def update(self) -> None:
        """average = lerp(average, value, 1 - decay)."""
        self._native.update()
