"""PyTorch's names that end in 1d, 2d and 3d. Each refuses an input with another number of dimensions."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from . import functional as F
from .layers import AvgPool, BatchNorm, Conv, ConvTranspose, InstanceNorm, MaxPool
from .modules import Module
from .tensors import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


def _numbered(function: Function, dims: int) -> Function:
    name = f"{function.__name__}{dims}d"

    @wraps(function)
    def call(x: Tensor, *args: Any, **options: Any) -> Any:
        F.require_dims(name, x, dims)
        return function(x, *args, **options)

    call.__name__ = call.__qualname__ = name
    call.__module__ = __name__
    return cast(Function, call)


conv1d, conv2d, conv3d = (_numbered(F.conv, dims) for dims in (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = (_numbered(F.conv_transpose, dims) for dims in (1, 2, 3))
max_pool1d, max_pool2d, max_pool3d = (_numbered(F.max_pool, dims) for dims in (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = (_numbered(F.avg_pool, dims) for dims in (1, 2, 3))
max_unpool1d, max_unpool2d, max_unpool3d = (_numbered(F.max_unpool, dims) for dims in (1, 2, 3))


class _Numbered(Module):
    _dims: Any

    def forward(self, x: Tensor) -> Any:
        F.require_dims(type(self).__name__, x, self._dims)
        return super().forward(x)


class _PlainInstanceNorm(InstanceNorm):
    def __init__(self, num_features: int, eps: float = 1e-5, *, affine: bool = False) -> None:
        super().__init__(num_features, eps, affine=affine)


class Conv1d(_Numbered, Conv):
    """`Conv` in one dimension."""

    _dims = 1


class Conv2d(_Numbered, Conv):
    """`Conv` in two dimensions."""

    _dims = 2


class Conv3d(_Numbered, Conv):
    """`Conv` in three dimensions."""

    _dims = 3


class ConvTranspose1d(_Numbered, ConvTranspose):
    """`ConvTranspose` in one dimension."""

    _dims = 1


class ConvTranspose2d(_Numbered, ConvTranspose):
    """`ConvTranspose` in two dimensions."""

    _dims = 2


class ConvTranspose3d(_Numbered, ConvTranspose):
    """`ConvTranspose` in three dimensions."""

    _dims = 3


class MaxPool1d(_Numbered, MaxPool):
    """`MaxPool` in one dimension."""

    _dims = 1


class MaxPool2d(_Numbered, MaxPool):
    """`MaxPool` in two dimensions."""

    _dims = 2


class MaxPool3d(_Numbered, MaxPool):
    """`MaxPool` in three dimensions."""

    _dims = 3


class AvgPool1d(_Numbered, AvgPool):
    """`AvgPool` in one dimension."""

    _dims = 1


class AvgPool2d(_Numbered, AvgPool):
    """`AvgPool` in two dimensions."""

    _dims = 2


class AvgPool3d(_Numbered, AvgPool):
    """`AvgPool` in three dimensions."""

    _dims = 3


class BatchNorm1d(BatchNorm):
    """`BatchNorm` in one dimension, or of features [N, C]."""

    def forward(self, x: Tensor) -> Tensor:
        """Normalises [N, C] or [N, C, W]."""
        if x.ndim != 2:
            F.require_dims(type(self).__name__, x, 1)
        return super().forward(x)


class BatchNorm2d(_Numbered, BatchNorm):
    """`BatchNorm` in two dimensions."""

    _dims = 2


class BatchNorm3d(_Numbered, BatchNorm):
    """`BatchNorm` in three dimensions."""

    _dims = 3


class InstanceNorm1d(_Numbered, _PlainInstanceNorm):
    """`InstanceNorm` in one dimension, which as in PyTorch has no weight or bias by default."""

    _dims = 1


class InstanceNorm2d(_Numbered, _PlainInstanceNorm):
    """`InstanceNorm` in two dimensions, which as in PyTorch has no weight or bias by default."""

    _dims = 2


class InstanceNorm3d(_Numbered, _PlainInstanceNorm):
    """`InstanceNorm` in three dimensions, which as in PyTorch has no weight or bias by default."""

    _dims = 3
