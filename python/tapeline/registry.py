"""Calls ops by their names in the engine's registry, so that an op needs no binding of its own."""

from __future__ import annotations

import numbers
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from . import _core, tensors
from .errors import InputError
from .settings import generators_turn

if TYPE_CHECKING:
    from .tensors import Tensor

Operand: TypeAlias = "Tensor | float"
Options: TypeAlias = dict[str, Any]

# The shapes of their results can depend on values.
_READING_OPS = ("index", "index_put", "nonzero")
# The ops that are composed in Python.
compositions: set[str] = set()


class Reads:
    """Counts the calls that may have looked at a tensor's values."""

    count = 0


class Entry:
    """The Python code behind a name in one of the engine's registries, which take each name only once."""

    _all: dict[tuple[str, str], Entry] = {}

    def __init__(self, code: Any, form: object, module: str) -> None:
        self._code, self._form, self._module = code, form, module

    def __call__(self, *args: Any) -> Any:
        return self._code(*args)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._code, name)

    @classmethod
    def add(cls, kind: str, name: str, code: Any, register: Callable[[Entry], object], form: object = None) -> None:
        """Registers the code, or replaces what the same module has registered, as a notebook's cell does when rerun.

        `form` is what the engine keeps for itself, which therefore cannot change.
        """
        module = sys._getframe(2).f_globals.get("__name__", "")
        earlier = cls._all.get((kind, name))
        if earlier is None or earlier._module != module:
            entry = cls(code, form, module)
            register(entry)
            cls._all[kind, name] = entry
        elif repr(earlier._form) != repr(form):
            raise InputError(
                f"the {kind} '{name}' is already registered with another formula or other settings; "
                "give this one another name, or restart Python"
            )
        else:
            _core.evaluate()
            earlier._code = code


def engine_options(given: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> Options:
    """Keywords as the engine takes them. One number stands for a list where the default is one, and None for that."""
    options: Options = {}
    for name, value in given.items():
        if isinstance(value, str | os.PathLike):
            options[name] = os.fspath(value)
        elif isinstance(value, list | tuple) and value and all(isinstance(each, str) for each in value):
            options[name] = list(value)
        elif value is not None:
            try:
                number = np.asarray(value, np.float64)
            except (TypeError, ValueError):
                number = None
            if number is None or number.ndim > 1:
                raise InputError(f"the option '{name}' must be a number, a list of numbers or text, not {value!r}")
            is_list = number.ndim == 1 or isinstance((defaults or {}).get(name), list)
            options[name] = number.reshape(-1).tolist() if is_list else float(number)
    return options


def python_options(options: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> Options:
    """The reverse. The engine has only floats, so a number takes its default's type, and else is an int if it can."""

    def plain(value: Any, default: Any) -> Any:
        if isinstance(value, list):
            return [
                plain(each, default[0] if isinstance(default, list | tuple) and default else None) for each in value
            ]
        if isinstance(value, str) or isinstance(default, float) or not value.is_integer():
            return value
        return bool(value) if isinstance(default, bool) else int(value)

    return {name: plain(value, (defaults or {}).get(name)) for name, value in options.items()}


def _operand(value: Any, op: str) -> Any:
    if isinstance(value, numbers.Integral | np.bool_):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, np.ndarray):
        return tensors.tensor(value)
    raise TypeError(
        f"{op}: its inputs are tapeline's tensors and numbers, not {type(value)}; "
        "`tl.tensor` converts, but leaves any gradient behind"
    )


def call_all(name: str, inputs: Sequence[Any], options: Options, out: Tensor | None = None) -> list[Tensor]:
    """All results of an op. `options` are in the engine's form."""
    operands, formula = [], None
    for value in inputs:
        if isinstance(value, tensors.Tensor):
            formula = value._formula or formula
        elif value is not None and type(value) is not float:
            value = _operand(value, name)
        operands.append(value)
    if formula is not None:
        return [formula.apply(name, operands, options)]
    if name in _READING_OPS:
        Reads.count += 1
    if isinstance(out, tensors.Tensor):
        out._check_writable()
        operands = [out._apart(each) for each in operands]
    if name in compositions:
        with generators_turn():  # It may call `checkpoint`.
            results = _core.call(name, operands, options, out)
    else:
        results = _core.call(name, operands, options, out)
    return results if out is None else [out]


def call(name: str, /, *inputs: Any, out: Tensor | None = None, **options: Any) -> Tensor:
    """The first result of an op. `options` are in the engine's form."""
    return call_all(name, inputs, options, out)[0]


class Op:
    """A registered op: built in, from a plugin or from `register_op`. Inputs are positional, and options keywords."""

    def __init__(self, name: str) -> None:
        definition = _core.find_op(name)
        self.name = self.__name__ = name
        self.arity = definition.arity
        self.is_pointwise = definition.is_pointwise
        self.options: Options = definition.options

    def __call__(self, *inputs: Operand | None, out: Tensor | None = None, **options: Any) -> Tensor:
        """Gives the op's first result. A pointwise op can write it into `out`."""
        return self.call(*inputs, out=out, **options)[0]

    def call(self, *inputs: Operand | None, out: Tensor | None = None, **options: Any) -> list[Tensor]:
        """Gives all the op's results."""
        chosen = engine_options(options, self.options)
        for value in inputs:
            # Inside a PyTorch module, the tensors stand in for tapeline's.
            if on_values := getattr(type(value), "_call_on_values", None):
                if out is not None:
                    raise TypeError(f"{self.name}: inside a PyTorch module it takes no `out`; use its result instead")
                return list(on_values(lambda *values: call_all(self.name, values, chosen), inputs))
        return call_all(self.name, inputs, chosen, out)

    def __repr__(self) -> str:
        return f"<op {self.name}, with the options {python_options(self.options)}>"


@cache
def find_op(name: str) -> Op:
    """The op of that name. An unknown name is an `InputError`."""
    return Op(name)


def registered_ops() -> list[str]:
    """The names of all ops, in order."""
    return _core.op_names()
