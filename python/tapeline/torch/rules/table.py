"""The table of rules, and what they share."""

import inspect
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import tapeline as tl

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    """`function` gives the op's results, or NotImplemented to leave these arguments to PyTorch's decomposition."""

    function: Callable[..., Any]
    takes_device: bool
    # Whether PyTorch's result lies in memory "like" its input, or is channels-last if an "image" among them is.
    layout: Literal["like", "image"] | None = None
    # Whether autocast gives it float32 by tapeline's policy, where PyTorch's has none.
    float32: bool = False
    # These two get PyTorch's arguments. Is the result the first of them itself? Which does it write in place?
    is_identity: Callable[..., bool] = lambda *_: False
    updates: Callable[..., Sequence[Any]] = lambda *_: ()


# By the name of the op and its overload, as "add.Tensor".
RULES: dict[str, Rule] = {}


def rule(names: str, **traits: Any) -> Callable[[Function], Function]:
    """Registers a function for these ops. In a name, "{n}" stands for 1, 2 and 3."""

    def register(function: Function) -> Function:
        made = Rule(function, "device" in inspect.signature(function).parameters, **traits)
        RULES.update({name.format(n=n): made for name in names.split() for n in (1, 2, 3)})
        return function

    return register


class _Reads(threading.local):
    count = 0


value_reads = _Reads()


def values_of(x: tl.Tensor) -> tl.Tensor:
    """For a tensor whose values decide a shape or a Python number, so that the translation serves only this call."""
    value_reads.count += 1
    return x.detach().cpu()
