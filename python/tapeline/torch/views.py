"""PyTorch's views. Each is a lens, which takes a part from a whole, and can put a changed part back.

The tape follows no write in place. So a write through a view makes a new whole, from which other views are taken anew.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

import tapeline as tl
from tapeline import _core
from tapeline.dtypes import Array

from .crossing import UnsupportedError
from .rules.indexing import index_put


class Lens:
    """One step from a tensor to a view of it. This one changes nothing."""

    def view(self, whole: Any) -> Any:
        """The view of a PyTorch tensor."""
        return whole.view_as(whole)

    def get(self, whole: tl.Tensor) -> tl.Tensor:
        """The view's values."""
        return whole

    def put(self, whole: tl.Tensor, part: tl.Tensor) -> tl.Tensor:
        """A copy of the whole, in which the view has these values."""
        if part.numel() != whole.numel():
            raise UnsupportedError("tapeline cannot write in place through an expanded view")
        return part.reshape(whole.shape)


class Detach(Lens):
    def view(self, whole: Any) -> Any:
        return whole.detach()

    get = view


@dataclass
class Reshape(Lens):
    shape: Sequence[int]

    def view(self, whole: Any) -> Any:
        return whole.reshape(self.shape)

    get = view


@dataclass
class Expand(Lens):
    shape: Sequence[int]

    def view(self, whole: Any) -> Any:
        return whole.expand(self.shape)

    get = view


@dataclass
class Permute(Lens):
    order: Sequence[int]

    def view(self, whole: Any) -> Any:
        return whole.permute(self.order)

    get = view

    def put(self, whole: tl.Tensor, part: tl.Tensor) -> tl.Tensor:
        return part.permute(np.argsort([dim % whole.ndim for dim in self.order]).tolist())


@dataclass
class Slice(Lens):
    dim: int
    start: int
    end: int
    step: int = 1

    def view(self, whole: Any) -> Any:
        return torch.ops.aten.slice.Tensor(whole, self.dim, self.start, self.end, self.step)

    def get(self, whole: tl.Tensor) -> tl.Tensor:
        return _core.slice(whole, self.dim, self.start, self.end, self.step)

    def put(self, whole: tl.Tensor, part: tl.Tensor) -> tl.Tensor:
        dim = self.dim % whole.ndim
        chosen = range(whole.shape[dim])[self.start : self.end : self.step]
        if self.step > 1:
            return index_put(whole, [*[None] * dim, tl.tensor(np.array(chosen, np.int64), device=whole.device)], part)
        before = _core.slice(whole, dim, 0, chosen.start, 1)
        return tl.cat([before, part, _core.slice(whole, dim, chosen.start + len(chosen), _END, 1)], dim)


@dataclass
class Pick(Lens):
    """Any other view. `positions` says where each of its elements lies in the flattened whole."""

    take: Callable[[torch.Tensor], torch.Tensor]
    positions: Array

    def view(self, whole: Any) -> Any:
        return self.take(whole)

    def get(self, whole: tl.Tensor) -> tl.Tensor:
        index = tl.tensor(self.positions, device=whole.device)
        return tl.index_select(whole.flatten(), 0, index.flatten()).reshape(index.shape)

    def put(self, whole: tl.Tensor, part: tl.Tensor) -> tl.Tensor:
        if len(np.unique(self.positions)) < self.positions.size:
            raise UnsupportedError("tapeline cannot write in place through a view whose elements overlap")
        return index_put(whole.flatten(), [tl.tensor(self.positions, device=whole.device)], part).reshape(whole.shape)


DETACH = Detach()
_END = 2**62

Shape = Sequence[int]
Path = tuple[Lens, ...]


def _axis(dim: int, rank: int) -> int:
    return range(max(rank, 1))[dim]


def _transpose(shape: Shape, first: int = 0, second: int = -1) -> Path:
    swapped = _axis(first, len(shape)), _axis(second, len(shape))
    return (Permute([sum(swapped) - dim if dim in swapped else dim for dim in range(len(shape))]),)


def _unsqueeze(shape: Shape, dim: int) -> Path:
    dim = _axis(dim, len(shape) + 1)
    return (Reshape([*shape[:dim], 1, *shape[dim:]]),)


def _squeeze(shape: Shape, dims: int | Shape | None = None) -> Path:
    given = range(len(shape)) if dims is None else [dims] if isinstance(dims, int) else dims
    chosen = [_axis(dim, len(shape)) for dim in given]
    return (Reshape([size for dim, size in enumerate(shape) if size != 1 or dim not in chosen]),)


def _slice(_: Shape, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Path:
    return (Slice(dim, start or 0, _END if end is None else min(end, _END), step),)


def _select(shape: Shape, dim: int, index: int) -> Path:
    dim = _axis(dim, len(shape))
    if not -shape[dim] <= index < shape[dim]:
        raise IndexError(f"there is no index {index} in dimension {dim} of {list(shape)}")
    return Slice(dim, index, index + 1 or _END), Reshape([*shape[:dim], *shape[dim + 1 :]])


def _split(shape: Shape, sizes: int | Shape, dim: int = 0) -> list[Path]:
    length = shape[dim]
    edges = [*range(0, length or 1, sizes or 1), length] if isinstance(sizes, int) else [0, *accumulate(sizes)]
    if edges[-1] != length:
        raise RuntimeError(f"split: the sizes {sizes} do not add up to {length}")
    return [(Slice(dim, start, end),) for start, end in pairwise(edges)]


def _picked_by(op: Callable[..., torch.Tensor]) -> Callable[..., Path]:
    def path(shape: Shape, *args: int) -> Path:
        numbered = torch.arange(int(np.prod(shape))).reshape(shape)
        return (Pick(lambda whole: op(whole, *args), op(numbered, *args).numpy()),)

    return path


def as_strided(base: torch.Tensor, size: Shape, strides: Shape, offset: int) -> Path:
    """A view of the memory in which `base` lies."""

    def extent(size: Shape, strides: Shape, offset: int) -> int:
        return offset + 1 + sum(max(length - 1, 0) * stride for length, stride in zip(size, strides, strict=True))

    own = base.shape, base.stride(), int(base.storage_offset())
    memory = torch.full([max(extent(*own), extent(size, strides, offset))], -1)
    memory.as_strided(*own).numpy()[...] = np.arange(base.numel()).reshape(base.shape)
    positions = memory.as_strided(size, strides, offset).numpy()
    if (positions < 0).any():
        raise UnsupportedError("tapeline has no aten::as_strided that reaches beyond its tensor")
    shift = offset - own[2]
    return (Pick(lambda whole: whole.as_strided(size, strides, int(whole.storage_offset()) + shift), positions),)


# From the tensor's shape and the op's other arguments to the view's path, or to a list of them.
VIEWS: dict[str, Callable[..., Path | list[Path]]] = {
    "alias": lambda _: (Lens(),),
    "detach": lambda _: (DETACH,),
    "view": lambda _, shape: (Reshape(shape),),
    "_unsafe_view": lambda _, shape: (Reshape(shape),),
    "_reshape_alias": lambda _, shape, _strides: (Reshape(shape),),
    "expand": lambda _, shape, **_options: (Expand(shape),),
    "permute": lambda _, order: (Permute(order),),
    "transpose.int": _transpose,
    "t": _transpose,
    "unsqueeze": _unsqueeze,
    "squeeze": _squeeze,
    "squeeze.dim": _squeeze,
    "squeeze.dims": _squeeze,
    "slice.Tensor": _slice,
    "select.int": _select,
    "split.Tensor": _split,
    "split_with_sizes": _split,
    "unbind.int": lambda shape, dim=0: [_select(shape, dim, index) for index in range(shape[dim])],
    "diagonal": _picked_by(torch.diagonal),
    "unfold": _picked_by(torch.Tensor.unfold),
}
