"""The tensor, with PyTorch's operators and methods, and the functions that make one."""

from __future__ import annotations

import gc
import math
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from . import _core, dtypes, indexing
from . import functional as F
from ._core import DType
from .dtypes import Array
from .errors import Error, InputError
from .functional import Sizes, as_list
from .registry import Operand, Reads, call
from .settings import generators_turn

if TYPE_CHECKING:
    from .custom_ops import Formula

# The class has methods of these names.
Bool: TypeAlias = bool
Int: TypeAlias = int
Float: TypeAlias = float


def _sizes(given: Sequence[Sizes]) -> list[int]:
    """Takes both f(2, 3) and f((2, 3))."""
    return as_list(given[0]) if len(given) == 1 else [operator.index(size) for size in given]  # type: ignore[arg-type]


def _axis(dim: int, rank: int) -> int:
    if not -rank <= dim < rank:
        raise IndexError(f"there is no dimension {dim} among {rank}")
    return operator.index(dim) % rank


def _exact(name: str, a: Operand, b: Operand) -> Tensor:
    """Calls a function of `arithmetic`, which needs this module first."""
    from . import arithmetic

    result: Tensor = getattr(arithmetic, name)(a, b)
    return result


class Moment:
    """The start of a checkpoint. While it lives, a tensor that becomes another remembers what it then stood for."""

    live: set[weakref.ref[Moment]] = set()

    def __init__(self) -> None:
        self.changed: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.live.add(weakref.ref(self, self.live.discard))

    @contextmanager
    def again(self) -> Iterator[None]:
        """Makes each tensor stand for what it did then."""
        now = [(each, each._handle) for ref in self.changed.valuerefs() if (each := ref()) is not None]
        for each, _ in now:
            each._stand_for(each._earlier[self])
        try:
            yield
        finally:
            for each, handle in now:
                each._stand_for(handle)


def walking_tape() -> AbstractContextManager[object]:
    """Around a backward pass, in which a checkpoint will need the global generators."""
    return generators_turn() if Moment.live else nullcontext()


# What `data` has given out, by id.
_data_views: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


class Tensor:
    """A strided view of shared storage, with shapes as [N, C, ...]. `tensor` and its kin make one.

    Ops are recorded, and run when a value is read. A result that nothing refers to by then is fused away.
    """

    _handle: _core.Handle
    _formula: Formula | None = None
    _earlier: weakref.WeakKeyDictionary[Moment, _core.Handle]
    _data_of: _core.Handle | None = None
    # Views inherit these: another library has its memory too, or it is a copy that `view` had to make.
    _is_shared = False
    _is_false_view = False
    __array_priority__ = 1000

    def __init__(self, data: ArrayLike | Tensor) -> None:
        self._handle = tensor(data, dtypes.float32)._handle

    # What it is.

    @property
    def shape(self) -> tuple[Int, ...]:
        """The size of each dimension."""
        return tuple(self._handle.shape)

    @property
    def ndim(self) -> Int:
        """The number of dimensions."""
        return len(self._handle.shape)

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._handle.dtype

    @property
    def device(self) -> str:
        """Where the values lie, as "cpu" or "cuda:1"."""
        return _core.device_of(self)

    def size(self, dim: Int | None = None) -> Any:
        """The size of one dimension, or the shape."""
        return self.shape if dim is None else self.shape[_axis(dim, self.ndim)]

    def stride(self, dim: Int | None = None) -> Any:
        """How many elements lie between neighbours along one dimension, or along each."""
        return tuple(self._handle.strides) if dim is None else self._handle.strides[_axis(dim, self.ndim)]

    def dim(self) -> Int:
        """The number of dimensions."""
        return self.ndim

    def numel(self) -> Int:
        """The number of elements."""
        return math.prod(self._handle.shape)

    def is_floating_point(self) -> Bool:
        """Whether the dtype is a floating-point one."""
        return self.dtype in dtypes.FLOATING

    def is_contiguous(self, channels_last: Bool = False) -> Bool:
        """Whether the elements lie without gaps in row-major order, or with dimension 1 last."""
        return _core.is_contiguous(self, channels_last)

    def shares_storage(self, other: Tensor) -> Bool:
        """Whether both are views of one storage."""
        return self._handle.shares_storage(other._handle)

    # Reading its values runs the ops that are pending.

    def numpy(self) -> Array:
        """A copy of the values, in which bfloat16 becomes float32. `np.from_dlpack(x)` shares them instead."""
        stored = np.empty(self.shape, dtypes.stored_as(self.dtype))
        Reads.count += 1
        _core.download(self, dtypes.memory_of(stored))
        return dtypes.from_bits(stored, self.dtype)

    def item(self) -> Any:
        """The value of a tensor of one element, as a Python number."""
        if self.numel() != 1:
            raise Error(f"a tensor of the shape {list(self.shape)} is not one number")
        return self.numpy().item()

    def tolist(self) -> Any:
        """The values as nested lists."""
        return self.numpy().tolist()

    def __array__(self, dtype: Any = None, copy: Bool | None = None) -> Array:
        return np.asarray(np.from_dlpack(self) if copy is False else self.numpy(), dtype)

    def __dlpack__(self, *, copy: Bool | None = None, **options: Any) -> Any:
        if self.device != "cpu":
            raise BufferError(f"only a tensor on the CPU shares its memory, and this one is on {self.device}")
        Reads.count += 1
        self._is_shared |= not copy
        return _core.lend(self.detach().clone() if copy else self).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[Int, Int]:
        return 1, 0

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Lets PyTorch's functions take it, and run on tapeline's ops."""
        from .torch import translated

        return translated(function)(*args, **kwargs or {})

    def __bool__(self) -> Bool:
        return Bool(self.item())

    def __int__(self) -> Int:
        return Int(self.item())

    def __float__(self) -> Float:
        return Float(self.item())

    def __index__(self) -> Int:
        if self.numel() != 1:
            raise TypeError("only a tensor of one whole number is an index")
        return operator.index(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 or spec else repr(self)

    def __repr__(self) -> str:
        parts = [np.array2string(self.numpy(), precision=4, separator=", ", prefix="tensor(")]
        parts += [] if self.dtype is dtypes.float32 else [f"dtype={self.dtype.name}"]
        parts += [] if self.device == "cpu" else [f"device={self.device!r}"]
        return f"tensor({', '.join(parts)}{', requires_grad=True' if self.requires_grad else ''})"

    def __reduce__(self) -> tuple[Any, ...]:
        order = sorted(range(self.ndim), key=lambda dim: -self.stride(dim))
        return _restore, (
            type(self),
            self.detach().permute(order).numpy(),
            order,
            self.dtype.name,
            self.device,
            self.requires_grad,
        )

    # Autograd.

    @property
    def requires_grad(self) -> Bool:
        """Whether ops on it are recorded on the tape."""
        return self._handle.requires_grad

    @requires_grad.setter
    def requires_grad(self, required: Bool) -> None:
        self.requires_grad_(required)

    def requires_grad_(self, required: Bool = True) -> Self:
        """Sets `requires_grad` of a leaf."""
        if required != self.requires_grad:
            _core.set_requires_grad(self, Bool(required))
        return self

    @property
    def is_leaf(self) -> Bool:
        """Whether it is no result of an op on the tape."""
        return self._handle.is_leaf

    @property
    def grad(self) -> Tensor | None:
        """What `backward` has added up for this leaf, or None before that."""
        return _core.grad(self)

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        _core.set_grad(self, gradient)

    @property
    def data(self) -> Tensor:
        """As `detach()`. Assigning to it copies values in, and what it gave before keeps the old ones."""
        view = self.detach()
        view._data_of, _data_views[id(view)] = self._handle, view
        return view

    @data.setter
    def data(self, values: Tensor) -> None:
        if (values.shape, values.dtype) != (self.shape, self.dtype):
            raise Error("`data` takes only values of the tensor's own shape and dtype")
        if values is self or values._data_of is self._handle:  # As in `x.data += y`.
            return
        if values.shares_storage(self) and values._data_of is None:
            raise Error("these values are a view of the tensor, and have changed with it: keep a `clone()` instead")
        for ref in _data_views.valuerefs():
            if (view := ref()) is not None and view is not self and view.shares_storage(self):
                view._handle, view._data_of, view._is_shared = view.clone()._handle, None, False
                del _data_views[id(view)]
        self.detach().copy_(values.detach())

    def backward(
        self, gradient: Tensor | None = None, retain_graph: Bool | None = None, create_graph: Bool = False
    ) -> None:
        """Adds to the gradient of every leaf behind it, and frees the tape. All but a number need a `gradient`."""
        with walking_tape():
            _core.backward([self], [] if gradient is None else [gradient], retain_graph, Bool(create_graph))

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> _core.HookHandle:
        """Calls `hook` with its whole gradient. A tensor that the hook returns takes that gradient's place."""
        return _core.register_hook(self, hook)

    def retain_grad(self) -> None:
        """Makes the `grad` of an op's result add up as a leaf's does."""
        _core.retain_grad(self)

    def detach(self) -> Tensor:
        """A view that is off the tape."""
        return self._viewed(_core.detach(self))

    # Copies and conversions. All but `clone` give the tensor itself where there is nothing to change.

    def clone(self) -> Tensor:
        """A copy with storage of its own."""
        return _core.clone(self)

    def contiguous(self, channels_last: Bool = False) -> Tensor:
        """The values without gaps in row-major order, or with dimension 1 last."""
        return self if self.is_contiguous(channels_last) else _core.contiguous(self, channels_last)

    def to(self, *targets: DType | str | Tensor, dtype: DType | None = None, device: str | None = None) -> Tensor:
        """Converts to a dtype, a device, or those of another tensor. Conversions to integers saturate."""
        for target in targets:
            if isinstance(target, Tensor):
                dtype, device = target.dtype, target.device
            elif isinstance(target, str):
                device = target
            else:
                dtype = target
        result = self if dtype is None or dtype is self.dtype else _core.cast(self, dtypes.as_dtype(dtype))
        return result if device is None or device == self.device else _core.move(result, device)

    def cpu(self) -> Tensor:
        """On the CPU."""
        return self.to("cpu")

    def cuda(self) -> Tensor:
        """On the first GPU."""
        return self.to("cuda")

    def bool(self) -> Tensor:
        """As bool."""
        return self.to(DType.bool)

    def int(self) -> Tensor:
        """As int32."""
        return self.to(dtypes.int32)

    def long(self) -> Tensor:
        """As int64."""
        return self.to(dtypes.int64)

    def half(self) -> Tensor:
        """As float16."""
        return self.to(dtypes.float16)

    def bfloat16(self) -> Tensor:
        """As bfloat16."""
        return self.to(dtypes.bfloat16)

    def float(self) -> Tensor:
        """As float32."""
        return self.to(dtypes.float32)

    def double(self) -> Tensor:
        """As float64."""
        return self.to(dtypes.float64)

    type_as = to

    # Views share storage.

    def _viewed(self, result: Tensor) -> Tensor:
        if (self._is_shared or self._is_false_view) and result.shares_storage(self):
            result._is_shared, result._is_false_view = self._is_shared, self._is_false_view
        return result

    def reshape(self, *shape: Sizes) -> Tensor:
        """The same elements in another shape, of which one size may be -1. It copies where no view can do."""
        return self._viewed(_core.reshape(self, _sizes(shape)))

    def view(self, *shape: Sizes) -> Tensor:
        """As `reshape`, but where that has to copy, writing to the result is an error."""
        result = self.reshape(*shape)
        result._is_false_view |= not result.shares_storage(self)
        return result

    def flatten(self, start_dim: Int = 0, end_dim: Int = -1) -> Tensor:
        """Joins a run of dimensions into one."""
        shape = self.shape or (1,)
        first, end = _axis(start_dim, len(shape)), _axis(end_dim, len(shape)) + 1
        if first >= end:
            raise Error(f"flatten: dimension {start_dim} comes after {end_dim}")
        return self.reshape(*shape[:first], math.prod(shape[first:end]), *shape[end:])

    def unsqueeze(self, dim: Int) -> Tensor:
        """Inserts a dimension of size 1."""
        shape = self._handle.shape
        shape.insert(_axis(dim, len(shape) + 1), 1)
        return self.reshape(shape)

    def squeeze(self, dim: Sizes | None = None) -> Tensor:
        """Removes these dimensions, or any, where their size is 1."""
        chosen = range(self.ndim) if dim is None else [_axis(each, self.ndim or 1) for each in as_list(dim)]
        return self.reshape([size for axis, size in enumerate(self.shape) if size != 1 or axis not in chosen])

    def permute(self, *order: Sizes) -> Tensor:
        """Has the dimensions in this order."""
        return self._viewed(_core.permute(self, _sizes(order)))

    def transpose(self, dim0: Int, dim1: Int) -> Tensor:
        """Swaps two dimensions."""
        order, first, second = list(range(self.ndim)), _axis(dim0, self.ndim), _axis(dim1, self.ndim)
        order[first], order[second] = second, first
        return self.permute(order)

    def movedim(self, source: Int, destination: Int) -> Tensor:
        """Moves one dimension to another place."""
        order = list(range(self.ndim))
        order.insert(_axis(destination, self.ndim), order.pop(_axis(source, self.ndim)))
        return self.permute(order)

    def t(self) -> Tensor:
        """Has the dimensions in reverse order."""
        return self.permute(range(self.ndim)[::-1])

    @property
    def T(self) -> Tensor:
        """As `t()`."""
        return self.t()

    def expand(self, *shape: Sizes) -> Tensor:
        """Broadcasts to a shape, in which -1 keeps a size."""
        return self._viewed(_core.expand(self, _sizes(shape)))

    def expand_as(self, other: Tensor) -> Tensor:
        """Broadcasts to another tensor's shape."""
        return self.expand(other.shape)

    def repeat(self, *counts: Sizes) -> Tensor:
        """A copy that repeats the tensor so often along each dimension."""
        times = _sizes(counts)
        if len(times) < self.ndim:
            raise Error(f"repeat: {len(times)} counts are too few for {self.ndim} dimensions")
        result = self.reshape([1] * (len(times) - self.ndim) + list(self.shape)).clone()
        for dim, count in enumerate(times):
            before, size, after = result.shape[:dim], result.shape[dim], result.shape[dim + 1 :]
            result = result.unsqueeze(dim).expand(*before, count, size, *after).reshape(*before, count * size, *after)
        return result.contiguous()

    def narrow(self, dim: Int, start: Int, length: Int) -> Tensor:
        """So many entries of one dimension."""
        size = self.size(dim)
        first = start + size if start < 0 else start
        if not 0 <= first <= first + length <= size:
            raise IndexError(f"{length} entries from {start} do not lie within {size}")
        return self._viewed(_core.slice(self, dim, first, first + length, 1))

    def select(self, dim: Int, index: Int) -> Tensor:
        """One entry of a dimension, which is removed."""
        if not -self.size(dim) <= index < self.size(dim):
            raise IndexError(f"there is no index {index} in dimension {dim}, whose size is {self.size(dim)}")
        return self.narrow(dim, index, 1).squeeze(dim)

    def unbind(self, dim: Int = 0) -> tuple[Tensor, ...]:
        """Each entry of a dimension."""
        return tuple(self.select(dim, index) for index in range(self.size(dim)))

    def __len__(self) -> Int:
        if self.ndim == 0:
            raise TypeError("a tensor without dimensions has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self.select(0, index) for index in range(len(self)))

    def __getitem__(self, index: Any) -> Tensor:
        return indexing.read(self, index)

    def __setitem__(self, index: Any, value: Operand | ArrayLike) -> None:
        indexing.write(self, index, self._like(value))

    # Writing in place. The tape follows no such write, so where it is needed, this object becomes the result instead.

    def _is_taped_with(self, *others: object) -> Bool:
        return _core.grad_enabled() and any(getattr(each, "requires_grad", False) for each in (self, *others))

    def _check_writable(self) -> None:
        if self._is_false_view:
            raise Error(
                "`view` had to copy, as it must after a convolution, so this write would not reach the original; "
                "write to the original, or use `reshape` if a copy will do"
            )

    def _apart(self, source: Any) -> Any:
        """What to read while it is written. The engine cannot see that two pieces of shared memory overlap."""
        may_overlap = self._is_shared and isinstance(source, Tensor) and source._is_shared and source is not self
        return source.clone() if may_overlap else source

    def _stand_for(self, handle: _core.Handle) -> None:
        for ref in Moment.live.copy():
            if (moment := ref()) is not None:
                vars(self).setdefault("_earlier", weakref.WeakKeyDictionary()).setdefault(moment, self._handle)
                moment.changed[id(self)] = self
        self._handle = handle

    def _become(self, result: Tensor) -> None:
        self._check_writable()
        if self._is_shared:
            raise Error(
                "writing in place has no gradient in memory that another library shares; "
                "write `x = x + y` for `x += y`, or write under `tl.no_grad()`"
            )
        if self.is_leaf and self.requires_grad:
            raise Error("a leaf that requires a gradient can be written in place only under `tl.no_grad()`")
        if result.shape != self.shape or result.is_floating_point() > self.is_floating_point():
            raise Error(
                f"a result of {result.dtype.name} {list(result.shape)} does not fit the tensor that it is to replace"
            )
        # A checkpoint's second call writes to stand-ins, and its first has passed this test.
        is_aliased = not _core.is_recomputing() and self._handle.has_aliases()
        if is_aliased:
            gc.collect()  # A view may live on only in a cycle of garbage.
        if is_aliased and self._handle.has_aliases():
            raise Error(
                "writing in place has no gradient while another tensor shares the storage; "
                "write `x = x + y` for `x += y`, and `x[i] = x[i] + y` for `x[i] += y`"
            )
        self._stand_for(result.to(self.dtype)._handle)
        self._data_of = None

    def _update(self, op: str, *others: Operand) -> Self:
        if self._is_taped_with(*others):
            self._become(call(op, self, *others))
        else:
            call(op, self, *others, out=self)
        return self

    def _like(self, value: Operand | ArrayLike) -> Tensor:
        return value.to(self) if isinstance(value, Tensor) else tensor(value, self.dtype, self.device)

    def copy_(self, source: Operand | ArrayLike) -> Self:
        """Writes `source` into it, broadcast and converted."""
        if self._is_taped_with(source):
            self._become(self._like(source).expand_as(self).clone())
        else:
            self._check_writable()
            _core.copy(self, self._apart(self._like(source)))
        return self

    def fill_(self, value: Operand) -> Self:
        """Sets every element."""
        return self.copy_(value)

    def zero_(self) -> Self:
        """Sets every element to 0."""
        return self.copy_(0)

    def uniform_(self, low: Float = 0, high: Float = 1) -> Self:
        """Fills it with uniform random values."""
        return self.copy_(rand(self.shape, device=self.device) * (high - low) + low)

    def normal_(self, mean: Float = 0, std: Float = 1) -> Self:
        """Fills it with normal random values."""
        return self.copy_(randn(self.shape, device=self.device) * std + mean)

    def add_(self, other: Operand, *, alpha: Float = 1) -> Self:
        """Adds `alpha * other` in place."""
        return self._update("add", other if alpha == 1 else other * alpha)

    def sub_(self, other: Operand, *, alpha: Float = 1) -> Self:
        """Subtracts `alpha * other` in place."""
        return self._update("sub", other if alpha == 1 else other * alpha)

    def mul_(self, other: Operand) -> Self:
        """Multiplies in place."""
        return self._update("mul", other)

    def div_(self, other: Operand) -> Self:
        """Divides in place."""
        return self._update("div", other)

    def lerp_(self, end: Operand, weight: Operand) -> Self:
        """Moves towards `end` in place."""
        return self._update("lerp", end, weight)

    def clamp_(self, min: Operand | None = None, max: Operand | None = None) -> Self:
        """Clamps in place."""
        return self.copy_(self.clamp(min, max))

    __iadd__, __isub__, __imul__, __itruediv__ = add_, sub_, mul_, div_

    # Operators.

    def _as_condition(self) -> Tensor:
        return self.bool()

    def _as_mask(self) -> Tensor:
        if self.dtype is not DType.bool:
            raise TypeError(f"&, |, ^ and ~ take bool tensors, not {self.dtype.name}")
        return self

    def __add__(self, other: Operand) -> Tensor:
        return F.add(self, other)

    def __sub__(self, other: Operand) -> Tensor:
        return F.sub(self, other)

    def __mul__(self, other: Operand) -> Tensor:
        return F.mul(self, other)

    def __truediv__(self, other: Operand) -> Tensor:
        return F.div(self, other)

    def __matmul__(self, other: Tensor) -> Tensor:
        return F.matmul(self, other)

    def __neg__(self) -> Tensor:
        return F.neg(self)

    def __abs__(self) -> Tensor:
        return F.abs(self)

    def __lt__(self, other: Operand) -> Tensor:
        return F.lt(self, other)

    def __le__(self, other: Operand) -> Tensor:
        return F.le(self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return F.gt(self, other)

    def __ge__(self, other: Operand) -> Tensor:
        return F.ge(self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return F.add(other, self)

    def __rsub__(self, other: Operand) -> Tensor:
        return F.sub(other, self)

    def __rmul__(self, other: Operand) -> Tensor:
        return F.mul(other, self)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return F.div(other, self)

    def __rpow__(self, base: Operand) -> Tensor:
        return F.pow(base, self) if self.is_floating_point() else _exact("power", base, self)

    def __rfloordiv__(self, other: Operand) -> Tensor:
        return _exact("floor_divide", other, self)

    def __rmod__(self, other: Operand) -> Tensor:
        return _exact("remainder", other, self)

    def __rmatmul__(self, other: Tensor) -> Tensor:
        return F.matmul(other, self)

    def __pow__(self, exponent: Operand) -> Tensor:
        """To the power of `exponent`. As in PyTorch, whole powers of integers are integers."""
        is_number = not isinstance(exponent, Tensor | np.ndarray)
        if not self.is_floating_point():
            return F.pow(self, exponent) if is_number and exponent < 0 else _exact("power", self, exponent)
        if is_number and exponent in (2, 3):
            return F.square(self) if exponent == 2 else F.square(self) * self
        return F.pow(self, exponent)

    def __floordiv__(self, other: Operand) -> Tensor:
        return _exact("floor_divide", self, other)

    def __mod__(self, other: Operand) -> Tensor:
        return _exact("remainder", self, other)

    def __pos__(self) -> Tensor:
        return self

    def __invert__(self) -> Tensor:
        return F.logical_not(self._as_mask())

    def __and__(self, other: Tensor | Bool) -> Tensor:
        return F.logical_and(self._as_mask(), other._as_mask() if isinstance(other, Tensor) else other)

    def __or__(self, other: Tensor | Bool) -> Tensor:
        return F.logical_or(self._as_mask(), other._as_mask() if isinstance(other, Tensor) else other)

    def __xor__(self, other: Tensor | Bool) -> Tensor:
        return F.ne(self._as_mask(), other._as_mask() if isinstance(other, Tensor) else other)

    def __eq__(self, other: Any) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else F.eq(self, other)

    def __ne__(self, other: Any) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else F.ne(self, other)

    def __hash__(self) -> Int:
        return id(self)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__
    pow = __pow__

    # The ops whose first input is this tensor.
    add = F.add
    sub = F.sub
    mul = F.mul
    div = F.div
    matmul = F.matmul
    neg = F.neg
    abs = F.abs
    lt = F.lt
    le = F.le
    gt = F.gt
    ge = F.ge
    eq = F.eq
    ne = F.ne
    logical_and = F.logical_and
    logical_or = F.logical_or
    logical_not = F.logical_not
    minimum = F.minimum
    maximum = F.maximum
    clamp = F.clamp
    lerp = F.lerp
    masked_fill = F.masked_fill
    floor = F.floor
    ceil = F.ceil
    sign = F.sign
    square = F.square
    sqrt = F.sqrt
    rsqrt = F.rsqrt
    exp = F.exp
    log = F.log
    erf = F.erf
    sin = F.sin
    cos = F.cos
    isfinite = F.isfinite
    isnan = F.isnan
    relu = F.relu
    sigmoid = F.sigmoid
    tanh = F.tanh
    sum = F.sum
    mean = F.mean
    var = F.var
    std = F.std
    amax = F.amax
    amin = F.amin
    max = F.max
    min = F.min
    argmax = F.argmax
    argmin = F.argmin
    any = F.any
    all = F.all
    softmax = F.softmax
    log_softmax = F.log_softmax
    cumsum = F.cumsum
    gather = F.gather
    index_select = F.index_select
    scatter_add = F.scatter_add
    flip = F.flip
    split = F.split
    chunk = F.chunk
    roll = F.roll
    sort = F.sort
    argsort = F.argsort
    topk = F.topk
    scatter = F.scatter
    index_put = F.index_put
    nonzero = F.nonzero
    round = F.round
    trunc = F.trunc
    expm1 = F.expm1
    log1p = F.log1p


def _tensor_of(handle: _core.Handle, kind: type[Tensor] = Tensor) -> Tensor:
    made = object.__new__(kind)
    made._handle = handle
    return made


_core.set_tensor_maker(_tensor_of)


def _restore(kind: type[Tensor], values: Array, order: list[int], dtype: str, device: str, learns: bool) -> Tensor:
    restored = tensor(values, DType[dtype], device).permute(np.argsort(order).tolist())
    return _tensor_of(restored.requires_grad_(learns)._handle, kind)


def tensor(
    data: ArrayLike | Tensor, dtype: DType | None = None, device: str | None = None, requires_grad: bool = False
) -> Tensor:
    """Copies an array, nested lists or a number. Python's floats become float32, and an array keeps its dtype."""
    if isinstance(data, Tensor):
        made = data.detach().clone()
    else:
        values = dtypes.as_array(data, dtype)
        made = _core.upload(dtypes.memory_of(values), values.shape, DType[values.dtype.name], device or "cpu")
    return made.to(dtype=dtype, device=device).requires_grad_(requires_grad)


def from_dlpack(source: Any) -> Tensor:
    """A tensor that shares the memory of a NumPy array, a PyTorch tensor or the like on the CPU.

    Ops on shared memory run at once, so that a later write changes no earlier result. It copies only what the kernels
    cannot work on: memory that is read-only, unaligned or has negative strides, and dtypes that tapeline lacks.
    """
    if isinstance(source, Tensor):
        return source.detach()
    if not hasattr(source, "__dlpack__"):
        raise TypeError(f"{type(source).__name__} has no DLPack; `tl.tensor` copies other values")
    if source.__dlpack_device__()[0] != 1:
        raise InputError("only memory on the CPU can be shared")
    with suppress(TypeError):
        if (shared := _core.borrow(source)) is not None:
            shared._is_shared = True
            return shared
    return tensor(source if isinstance(source, np.ndarray) else np.from_dlpack(source))


from_numpy = from_dlpack


def full(
    shape: Sizes, value: float, dtype: DType | None = None, device: str = "cpu", requires_grad: bool = False
) -> Tensor:
    """Has one value throughout. Its dtype is by default that of `tensor(value)`."""
    dtype = dtype or DType[dtypes.as_array(value).dtype.name]
    return _core.full(as_list(shape), float(value), dtypes.as_dtype(dtype), device).requires_grad_(requires_grad)


def zeros(*shape: Sizes, dtype: DType = dtypes.float32, device: str = "cpu", requires_grad: bool = False) -> Tensor:
    """Has 0 throughout."""
    return _core.full(_sizes(shape), 0, dtypes.as_dtype(dtype), device).requires_grad_(requires_grad)


def ones(*shape: Sizes, dtype: DType = dtypes.float32, device: str = "cpu", requires_grad: bool = False) -> Tensor:
    """Has 1 throughout."""
    return _core.full(_sizes(shape), 1, dtypes.as_dtype(dtype), device).requires_grad_(requires_grad)


def rand(*shape: Sizes, dtype: DType = dtypes.float32, device: str = "cpu", requires_grad: bool = False) -> Tensor:
    """Uniform random values in [0, 1), from this thread's stream."""
    return _core.rand(_sizes(shape), dtypes.as_dtype(dtype), device).requires_grad_(requires_grad)


def randn(*shape: Sizes, dtype: DType = dtypes.float32, device: str = "cpu", requires_grad: bool = False) -> Tensor:
    """Normal random values, from this thread's stream."""
    return _core.randn(_sizes(shape), dtypes.as_dtype(dtype), device).requires_grad_(requires_grad)


def randint(low: int, high: int, shape: Sizes, dtype: DType = dtypes.int64, device: str = "cpu") -> Tensor:
    """Uniform whole numbers from `low` to `high - 1`."""
    if not 0 < high - low <= 2**32:
        raise InputError(f"randint: from {low} to {high} there must be 1 to 2^32 numbers")
    # One draw has 24 bits, which would favour some of many numbers.
    coarse, fine = (rand(shape, dtype=dtypes.float64, device=device) for _ in range(2))
    return (F.floor((coarse + fine * 2**-24) * (high - low)) + low).to(dtype)


def arange(
    start: float, end: float | None = None, step: float = 1, dtype: DType | None = None, device: str = "cpu"
) -> Tensor:
    """From `start` up to but without `end`, or from 0 up to the one number given. Whole numbers give int64."""
    values = np.arange(0, start, step) if end is None else np.arange(start, end, step)
    return tensor(values, dtype or (dtypes.float32 if values.dtype.kind == "f" else dtypes.int64), device)


def linspace(start: float, end: float, steps: int, dtype: DType = dtypes.float32, device: str = "cpu") -> Tensor:
    """So many evenly spaced values, with both ends."""
    return tensor(np.linspace(start, end, steps), dtype, device)


def full_like(model: Tensor, value: float, dtype: DType | None = None) -> Tensor:
    """Has one value throughout, and the shape, dtype, device and memory format of `model`."""
    return _core.full_like(model.detach().to(dtype=dtype), float(value))


def zeros_like(model: Tensor, dtype: DType | None = None) -> Tensor:
    """`full_like` with 0."""
    return full_like(model, 0, dtype)


def ones_like(model: Tensor, dtype: DType | None = None) -> Tensor:
    """`full_like` with 1."""
    return full_like(model, 1, dtype)


def rand_like(model: Tensor, dtype: DType | None = None) -> Tensor:
    """`rand` with the shape, dtype and device of `model`."""
    return rand(model.shape, dtype=dtype or model.dtype, device=model.device)


def randn_like(model: Tensor, dtype: DType | None = None) -> Tensor:
    """`randn` with the shape, dtype and device of `model`."""
    return randn(model.shape, dtype=dtype or model.dtype, device=model.device)


def fingerprint(*tensors: Tensor) -> str:
    """A hash of the tensors' shapes and bits, as 16 hex digits. Memory layout plays no part."""
    return _core.fingerprint(tensors)
