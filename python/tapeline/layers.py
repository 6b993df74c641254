"""Layers, with PyTorch's parameter names, shapes and initial distributions, and the very draws of the C++ layers."""

import math
from collections.abc import Sequence
from typing import Any

from . import functional as F
from .errors import InputError
from .functional import Sizes, as_list
from .modules import Module, Parameter
from .registry import Op, find_op
from .tensors import Tensor, ones, rand, zeros


def _uniform(shape: Sequence[int], fan_in: int) -> Tensor:
    return (rand(shape) - 0.5) * (2 / math.sqrt(max(fan_in, 1)))


class _Filter(Module):
    def __init__(self, first: int, second: int, kernel: list[int], outputs: int, bias: bool) -> None:
        fan_in = second * math.prod(kernel)
        # The weight is [first, second, kernel...], and lies in memory as the CPU's kernels read it.
        self.weight = Parameter(_uniform([*kernel, second, first], fan_in).movedim(-2, 0).movedim(-1, 0))
        self.bias = Parameter(_uniform([outputs], fan_in)) if bias else None


class Linear(_Filter):
    """x @ weight.T + bias."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__(out_features, in_features, [], out_features, bias)

    def forward(self, x: Tensor) -> Tensor:
        """From [..., in_features] to [..., out_features]."""
        return F.linear(x, self.weight, self.bias)


def _per_group(inputs: int, outputs: int, channels: int, groups: int) -> int:
    if groups < 1 or inputs % groups or outputs % groups:
        raise InputError(f"{inputs} inputs and {outputs} outputs do not split into {groups} groups")
    return channels // groups


def _kernel(sizes: Sizes, dims: int | None) -> list[int]:
    if dims is None and isinstance(sizes, int):
        raise InputError("the kernel needs one size for each spatial dimension, as (3, 3); or use a layer like Conv2d")
    kernel = as_list(sizes)
    if dims is not None and len(kernel) not in (1, dims):
        raise InputError(f"the kernel {kernel} does not have {dims} dimensions")
    return kernel * dims if dims and len(kernel) == 1 else kernel


class Conv(_Filter):
    """A convolution, whose `kernel_size` has one size for each spatial dimension. `padding` may also be "same"."""

    _dims: int | None = None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        kernel = _kernel(kernel_size, self._dims)
        super().__init__(
            out_channels, _per_group(in_channels, out_channels, in_channels, groups), kernel, out_channels, bias
        )
        if isinstance(padding, str):
            reach = [(size - 1) * gap for size, gap in zip(kernel, _kernel(dilation, len(kernel)), strict=True)]
            if padding != "same" or any(each % 2 for each in reach) or set(as_list(stride)) != {1}:
                raise InputError('the padding is a number, or "same" for an odd kernel with a stride of 1')
            padding = [each // 2 for each in reach]
        self.in_channels, self.out_channels = in_channels, out_channels
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups

    def forward(self, x: Tensor) -> Tensor:
        """From [N, in_channels, ...] to [N, out_channels, ...]."""
        return F.conv(x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)


class ConvTranspose(_Filter):
    """A transposed convolution, whose `kernel_size` has one size for each spatial dimension."""

    _dims: int | None = None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
    ) -> None:
        outputs = _per_group(in_channels, out_channels, out_channels, groups)
        super().__init__(in_channels, outputs, _kernel(kernel_size, self._dims), out_channels, bias)
        self.in_channels, self.out_channels, self.output_padding = in_channels, out_channels, output_padding
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups

    def forward(self, x: Tensor) -> Tensor:
        """From [N, in_channels, ...] to [N, out_channels, ...]."""
        return F.conv_transpose(
            x, self.weight, self.bias, self.stride, self.padding, self.output_padding, self.groups, self.dilation
        )


class _Norm(Module):
    def __init__(self, shape: Sizes, eps: float, affine: bool) -> None:
        self.weight = Parameter(ones(shape)) if affine else None
        self.bias = Parameter(zeros(shape)) if affine else None
        self.eps = eps


class BatchNorm(_Norm):
    """Normalises each channel: in training by the batch's statistics, and else by their running means."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, num_features: int, eps: float = 1e-5, momentum: float = 0.1, affine: bool = True) -> None:
        super().__init__(num_features, eps, affine)
        self.register_buffer("running_mean", zeros(num_features))
        self.register_buffer("running_var", ones(num_features))
        self.momentum = momentum

    def forward(self, x: Tensor) -> Tensor:
        """Normalises [N, C, ...]."""
        training = self.training and not self._keeps_statistics
        return F.batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, training, self.momentum, self.eps
        )


class InstanceNorm(_Norm):
    """Normalises each channel of each sample. As in C++, it has a weight and a bias by default."""

    def __init__(self, num_features: int, eps: float = 1e-5, *, affine: bool = True) -> None:
        super().__init__(num_features, eps, affine)

    def forward(self, x: Tensor) -> Tensor:
        """Normalises [N, C, ...]."""
        return F.instance_norm(x, weight=self.weight, bias=self.bias, eps=self.eps)


class GroupNorm(_Norm):
    """Normalises each group of channels of each sample."""

    def __init__(self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True) -> None:
        super().__init__(num_channels, eps, affine)
        self.num_groups = num_groups

    def forward(self, x: Tensor) -> Tensor:
        """Normalises [N, C, ...]."""
        return F.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class LayerNorm(_Norm):
    """Normalises over the last dimensions."""

    def __init__(self, normalized_shape: Sizes, eps: float = 1e-5, elementwise_affine: bool = True) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)
        self.normalized_shape = normalized_shape

    def forward(self, x: Tensor) -> Tensor:
        """Normalises [..., *normalized_shape]."""
        return F.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class Dropout(Module):
    """In training, zeroes elements with the probability `p`."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        """x itself in evaluation mode."""
        return F.dropout(x, self.p, self.training)


class Identity(Module):
    """Does nothing."""

    def forward(self, x: Tensor) -> Tensor:
        """x itself."""
        return x


class OpLayer(Module):
    """Applies a registered op of one input, with these options."""

    def __init__(self, op: str | Op, **options: Any) -> None:
        self.op, self.options = find_op(op) if isinstance(op, str) else op, options

    def forward(self, x: Tensor) -> Tensor:
        """The op's result."""
        return self.op(x, **self.options)


class ReLU(OpLayer):
    """`relu` as a layer. Fusion makes `inplace` needless."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__("relu")


class SiLU(OpLayer):
    """`silu` as a layer. Fusion makes `inplace` needless."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__("silu")


class GELU(OpLayer):
    """`gelu` as a layer."""

    def __init__(self) -> None:
        super().__init__("gelu")


class Sigmoid(OpLayer):
    """`sigmoid` as a layer."""

    def __init__(self) -> None:
        super().__init__("sigmoid")


class Tanh(OpLayer):
    """`tanh` as a layer."""

    def __init__(self) -> None:
        super().__init__("tanh")


class LeakyReLU(OpLayer):
    """`leaky_relu` as a layer. Fusion makes `inplace` needless."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__("leaky_relu", negative_slope=negative_slope)


class MaxPool(OpLayer):
    """`max_pool` as a layer."""

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(
            "max_pool", window=kernel_size, stride=stride, padding=padding, dilation=dilation, ceil_mode=ceil_mode
        )


class AvgPool(OpLayer):
    """`avg_pool` as a layer."""

    def __init__(self, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, **options: Any) -> None:
        super().__init__("avg_pool", window=kernel_size, stride=stride, padding=padding, **options)


class Upsample(Module):
    """`upsample` as a layer."""

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = False,
    ) -> None:
        self.size, self.scale_factor, self.mode, self.align_corners = size, scale_factor, mode, align_corners

    def forward(self, x: Tensor) -> Tensor:
        """Resizes [N, C, ...]."""
        return F.upsample(x, self.size, self.scale_factor, self.mode, self.align_corners)
