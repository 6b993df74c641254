"""The types of a tensor's elements, and how they meet NumPy's."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._core import DType
from .errors import InputError

Array: TypeAlias = NDArray[Any]

uint8, int16, int32, int64 = DType.uint8, DType.int16, DType.int32, DType.int64
float16, bfloat16, float32, float64 = DType.float16, DType.bfloat16, DType.float32, DType.float64
FLOATING = (float64, float32, float16, bfloat16)

# NumPy's types that tapeline lacks, and the ones that hold all their values.
_WIDER = {"int8": "int16", "uint16": "int32", "uint32": "int64", "uint64": "int64"}


def as_dtype(given: Any) -> DType:
    """Also takes NumPy's and PyTorch's dtypes, and their names."""
    name = given.name if isinstance(given, DType) else getattr(given, "__name__", str(given)).removeprefix("torch.")
    if name not in DType.__members__:
        raise InputError(f"there is no dtype {given!r}; there are {', '.join(DType.__members__)}")
    return DType[name]


def stored_as(dtype: DType) -> np.dtype[Any]:
    """The NumPy type with the same bits. NumPy has no bfloat16."""
    return np.dtype("uint16" if dtype is bfloat16 else dtype.name)


def as_array(data: ArrayLike, dtype: DType | None = None) -> Array:
    """Row-major values in a type that a tensor has. As in PyTorch, Python's floats become float32 by default."""
    values = np.asarray(data)
    name = _WIDER.get(values.dtype.name, values.dtype.name)
    if name not in DType.__members__:
        raise InputError(f"a tensor holds numbers, and cannot be made of {values.dtype.name} values")
    if values.dtype.name == "uint64" and values.size and values.max() >= 2**63:
        raise InputError(f"the value {values.max()} is too large for a tensor")
    if name == "float64" and dtype is None and not hasattr(data, "dtype"):
        name = "float32"
    return np.asarray(values, name, order="C")


def memory_of(values: Array) -> memoryview:
    """The bytes of a row-major array."""
    return values.reshape(-1).view(np.uint8).data


def from_bits(stored: Array, dtype: DType) -> Array:
    """The values of an array of `stored_as(dtype)`. Those of bfloat16 come as float32."""
    return np.asarray(stored.astype(np.uint32) << 16).view(np.float32) if dtype is bfloat16 else stored


def to_bits(values: ArrayLike, dtype: DType) -> Array:
    """The reverse of `from_bits`, which rounds to the nearest even value."""
    if dtype is not bfloat16:
        return np.asarray(values, stored_as(dtype), order="C")
    wide = np.asarray(values, np.float32, order="C")
    bits = wide.view(np.uint32).astype(np.uint64)
    return np.where(np.isnan(wide), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def copy_of(memory: memoryview, shape: Sequence[int], dtype: DType) -> Array:
    """The values in the engine's memory, which is good only during the call that it came with."""
    return from_bits(np.frombuffer(bytearray(memory), stored_as(dtype)).reshape(shape), dtype)
