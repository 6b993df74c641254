"""Ops that are written in Python: formulas, compositions and NumPy kernels, and the checks for them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from . import _core, dtypes
from ._core import DType
from .dtypes import Array
from .errors import Error, InputError
from .registry import Entry, Op, Operand, Options, call, compositions, engine_options, find_op, python_options
from .tensors import Tensor

Function = Callable[..., Any]
Specs = list[tuple[Sequence[int], DType]]

# The engine follows a formula by recursion.
_MAX_LINES = 1000
_ONLY_POINTWISE = "a formula is for one element, and takes only its arguments, numbers and pointwise ops"
_NO_VALUE = (
    f"{_ONLY_POINTWISE}. It has no value while it is traced, so choose with `tl.where`, and use tapeline's functions, "
    "such as `tl.exp`, in place of NumPy's or PyTorch's"
)


class Formula:
    """The lines that tracing a function gives. Its values are the inputs, and then one for each line."""

    def __init__(self, inputs: int) -> None:
        self.inputs = inputs
        self.lines: list[tuple[str, list[int], Options]] = []

    def add(self, name: str, arguments: list[int], options: Options) -> Expr:
        if len(self.lines) == _MAX_LINES:
            raise InputError(f"a formula may have at most {_MAX_LINES} operations; a composition may have more")
        self.lines.append((name, arguments, options))
        return Expr(self, self.inputs + len(self.lines) - 1)

    def index_of(self, value: object) -> int:
        if isinstance(value, Expr) and value._formula is self:
            return value._index
        if isinstance(value, int | float | np.number):
            return self.add("constant", [], {"value": float(value)})._index
        raise TypeError(f"{_ONLY_POINTWISE}, not {type(value).__name__}")

    def apply(self, name: str, inputs: Sequence[object], options: Options) -> Tensor:
        if name != "fma":
            op = find_op(name)
            if not op.is_pointwise or len(inputs) != op.arity or options.keys() - op.options.keys():
                raise TypeError(f"{_ONLY_POINTWISE}, and this call of '{name}' is none")
            options = op.options | engine_options(options, op.options)
        return self.add(name, [self.index_of(each) for each in inputs], options)


class Expr(Tensor):
    """One element, as the function of a formula gets it. It has a tensor's operators and pointwise ops."""

    def __init__(self, formula: Formula, index: int) -> None:
        self._formula, self._index = formula, index

    def __getattr__(self, name: str) -> Any:
        if name == "_handle":
            raise TypeError(_NO_VALUE)
        raise AttributeError(name)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise TypeError(_NO_VALUE)

    @property
    def dtype(self) -> DType:
        """A formula is computed in float32, or in float64 beside such tensors."""
        return dtypes.float32

    def _as_condition(self) -> Tensor:
        return self

    _as_mask = _as_condition

    def _update(self, op: str, *others: Operand) -> Self:
        return call(op, self, *others)  # type: ignore[return-value]

    def __repr__(self) -> str:
        return "<an element of a formula>"


def fma(a: Operand, b: Operand, c: Operand) -> Tensor:
    """a * b + c with one rounding, in a formula."""
    return call("fma", a, b, c)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) and not isinstance(value, TensorSpec) else [value]


def _trace(function: Function, inputs: int, results: int, options: Options) -> Any:
    formula = Formula(inputs)
    if not all(isinstance(default, float) for default in options.values()):
        raise InputError("the options of a formula are single numbers")
    keywords = {name: formula.add("option", [], {"name": name}) for name in options}
    values = _listed(function(*(Expr(formula, index) for index in range(inputs)), **keywords))
    if len(values) != results:
        raise InputError(f"the formula gave {len(values)} values, where {results} are needed")
    return formula.lines, [formula.index_of(value) for value in values]


class TensorSpec(NamedTuple):
    """A tensor without its values, as a shape rule takes and gives it."""

    shape: Sequence[int]
    dtype: DType = dtypes.float32


@dataclass(frozen=True)
class GradientCall:
    """What an op's `gradient` is given. `needed` says for each input whether its gradient is wanted."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    gradients: list[Tensor]
    options: Options
    needed: list[bool]

    @property
    def gradient(self) -> Tensor:
        """That of the first output. `gradients` has one for each of the differentiable outputs."""
        return self.gradients[0]


@dataclass(frozen=True)
class _OpCode:
    """The functions of an op, as the engine calls them."""

    name: str
    defaults: Mapping[str, Any]
    functions: Mapping[str, Function]

    def _tensors(self, part: str, given: object) -> list[Tensor | None]:
        values = _listed(given)
        if not all(value is None or type(value) is not Expr and isinstance(value, Tensor) for value in values):
            raise TypeError(f"the {part} of '{self.name}' must give tensors, not {given!r}")
        return values

    def composition(self, inputs: list[Tensor], options: Options) -> list[Tensor | None]:
        results = self.functions["composition"](*inputs, **python_options(options, self.defaults))
        if not _listed(results) or _listed(results)[0] is None:
            raise TypeError(f"the composition of '{self.name}' gave no tensor")
        return self._tensors("composition", results)

    def gradient(self, inputs: Any, outputs: Any, gradients: Any, options: Options, needed: Any) -> list[Tensor | None]:
        given = GradientCall(inputs, outputs, gradients, python_options(options, self.defaults), needed)
        return self._tensors("gradient", self.functions["gradient"](given))

    def shape_rule(self, inputs: Specs, options: Options) -> Specs:
        specs = [TensorSpec(tuple(shape), dtype) for shape, dtype in inputs]
        rule: Function = self.functions.get("shape_rule", lambda first, *_, **__: first)
        results = _listed(rule(*specs, **python_options(options, self.defaults)))
        if not all(isinstance(each, TensorSpec) and isinstance(each.dtype, DType) for each in results):
            raise TypeError(f"the shape rule of '{self.name}' must give a TensorSpec for each result, not {results}")
        return [([int(size) for size in shape], dtype) for shape, dtype in results]

    def kernel(self, inputs: Specs, outputs: Specs, memory: list[memoryview], options: Options) -> None:
        arrays = [dtypes.copy_of(block, *spec) for block, spec in zip(memory, inputs, strict=False)]
        results = self.functions["kernel"](*arrays, **python_options(options, self.defaults))
        results = results if isinstance(results, tuple) or len(outputs) > 1 else [results]
        shapes, promised = [np.shape(each) for each in results], [tuple(shape) for shape, _ in outputs]
        if shapes != promised or any(each is None for each in results):
            raise InputError(f"the kernel of '{self.name}' gave the shapes {shapes}, but its shape rule {promised}")
        for block, result, (_, dtype) in zip(memory[len(inputs) :], results, outputs, strict=True):
            block[:] = dtypes.memory_of(dtypes.to_bits(result, dtype))


def _count_inputs(function: Function, options: Options) -> tuple[int, int]:
    """All inputs, or -1 for any number, and how many of them default to None."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name not in options]
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return -1, 0
    defaults = [each.default for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    optional = sum(default is None for default in defaults)
    return sum(default is inspect.Parameter.empty for default in defaults) + optional, optional


def register_op(
    name: str,
    *,
    expression: Function | None = None,
    derivative: Function | None = None,
    composition: Function | None = None,
    kernel: Function | None = None,
    shape_rule: Function | None = None,
    gradient: Callable[[GradientCall], Any] | None = None,
    options: Mapping[str, Any] | None = None,
    arity: int | None = None,
    cast_policy: str = "fallthrough",
    deterministic: bool = False,
    autocast_inputs: int = -1,
    differentiable_outputs: int = 1,
) -> Op:
    """Adds an op, which a config can then name too. It has one of `expression`, `composition` and `kernel`.

    Each function takes the op's inputs, and its options as keywords.

    Args:
        name: A name that no op has yet. The same module may register it again, with the same formulas and settings.
        expression: The formula for one element. It is traced once, and then fuses and runs on every device.
        derivative: The formula for each input's gradient. It takes the result's gradient after the inputs.
        composition: Makes a tensor, or several, with other ops. The tape follows them, unless there is a `gradient`.
        kernel: Makes a NumPy array, or a tuple of them, from arrays. It runs on the CPU, when a result is needed.
        shape_rule: Gives a kernel's `TensorSpec`s from its inputs'. By default the result is like the first input.
        gradient: Gives a tensor, or None, for each input of a composition or a kernel.
        options: The names and defaults of the options.
        arity: The number of inputs, where the function's signature does not tell it. -1 allows any.
        cast_policy: What autocast does to the inputs: fallthrough, lower, float32 or promote.
        deterministic: Whether a kernel always gives equal bits for equal inputs. If not, runs refuse it by default.
        autocast_inputs: How many of the first inputs autocast touches. -1 means all.
        differentiable_outputs: How many of the first results send their gradients to `gradient`. -1 means all.
    """
    given = {"composition": composition, "kernel": kernel, "shape_rule": shape_rule, "gradient": gradient}
    functions = {part: function for part, function in given.items() if function is not None}
    main = [function for function in (expression, composition, kernel) if function is not None]
    if len(main) != 1 or (derivative and not expression) or (shape_rule and not kernel):
        raise InputError(
            f"the op '{name}' needs one of these: an expression and its derivative, a composition, "
            "or a kernel and its shape rule"
        )
    defaults = engine_options(options or {})
    definition = _core.OpDefinition()
    definition.arity, definition.optional_inputs = _count_inputs(main[0], defaults) if arity is None else (arity, 0)
    if definition.arity == 0 or (expression and (definition.arity < 0 or definition.optional_inputs)):
        raise InputError(f"the number of inputs of the op '{name}' is not clear: give its `arity`")
    definition.name, definition.deterministic = name, deterministic
    definition.autocast_inputs, definition.differentiable_outputs = autocast_inputs, differentiable_outputs
    definition.set_cast_policy(cast_policy)
    definition.set_options(defaults)
    count = definition.arity
    formula = _trace(expression, count, 1, defaults) if expression else None
    slopes = _trace(derivative, count + 1, count, defaults) if derivative else None
    settings = count, definition.optional_inputs, cast_policy, deterministic, autocast_inputs, differentiable_outputs
    Entry.add(
        "op",
        name,
        _OpCode(name, dict(options or {}), functions),
        lambda code: _core.register_op(definition, formula, slopes, code, list(functions)),
        (formula, slopes, list(functions), defaults, settings),
    )
    if composition:
        compositions.add(name)
    return find_op(name)


@dataclass(frozen=True)
class SampleInput:
    """How `check_op` makes one input. One with a `dtype`, as labels and masks have, gets no gradient."""

    shape: Sequence[int]
    low: float = -2
    high: float = 2
    dtype: DType | None = None
    requires_grad: bool = True


@dataclass
class _Checked:
    """A function under test, as the engine calls it."""

    function: Callable[..., Tensor]
    right: Callable[..., Array] | None = None
    raised: BaseException | None = None

    def _guarded(self, function: Any, inputs: Iterable[object]) -> Any:
        """The engine lists any exception as a failure and goes on, so the user's own is kept for afterwards."""
        self.raise_users_exception()
        try:
            return function(*inputs)
        except BaseException as error:
            self.raised = None if isinstance(error, Error) else error
            raise

    def raise_users_exception(self) -> None:
        if self.raised is not None:
            raise self.raised

    def call(self, inputs: list[Tensor]) -> Tensor:
        result = self._guarded(self.function, inputs)
        if not isinstance(result, Tensor):
            raise Error(f"the function to check must give one tensor, not {result!r}")
        return result

    def reference(self, inputs: list[tuple[list[int], list[float]]]) -> tuple[Sequence[int], list[float]]:
        arrays = [np.reshape(values, shape) for shape, values in inputs]
        result = np.asarray(self._guarded(self.right, arrays), np.float64)
        return result.shape, result.ravel().tolist()


def check_op(
    op: Callable[..., Tensor],
    reference: Callable[..., Array],
    samples: Sequence[Sequence[SampleInput | Sequence[int]]] | None = None,
    *,
    low: float = -2,
    high: float = 2,
    dtypes: Sequence[DType] = dtypes.FLOATING,
    differentiable: bool = True,
    device: str = "cpu",
) -> list[str]:
    """Puts an op through what the built-in ones pass, and gives its failures as lines of text.

    Values must match the reference, and gradients its central differences, in each dtype and memory layout. Their bits
    must stay without fusion, on other numbers of threads and on each instruction set.

    Args:
        op: An op, or any function of tensors.
        reference: Gives the right result from float64 NumPy arrays.
        samples: Each has a shape or a `SampleInput` for each input. By default odd and empty shapes, alike for all.
        low: The least value of an input that is given by its shape.
        high: The largest.
        dtypes: Those that the op takes.
        differentiable: Whether to check its gradients.
        device: Another device is compared with the CPU.
    """
    if samples is None:
        count, optional = (op.arity, 0) if isinstance(op, Op) else _count_inputs(op, {})
        arity = max(count - optional, 1)
        shapes: list[Sequence[int]] = [(2, 3, 5, 7), (37,), (3, 0, 2)]
        samples = [[shape] * arity for shape in shapes]
        if isinstance(op, Op) and op.is_pointwise:
            samples += [[()] * arity, [(4, 1, 3), *[(5, 1)] * (arity - 1)]]
    made = [
        [each if isinstance(each, SampleInput) else SampleInput(each, low, high) for each in one] for one in samples
    ]
    plain = [[(each.shape, each.low, each.high, each.dtype, each.requires_grad) for each in one] for one in made]
    checked = _Checked(op, reference)
    failures = _core.check_op(getattr(op, "__name__", "op"), checked, plain, list(dtypes), differentiable, device)
    checked.raise_users_exception()
    return failures


def gradcheck(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], step: float = 1e-6, tolerance: float = 1e-5
) -> list[str]:
    """Compares `backward` with central differences in float64, and gives the failures as lines of text."""
    return _core.gradcheck(_Checked(function), inputs, step, tolerance)
