"""Arrays as images: which of their axes is which, and how they reach the imaging library and come back."""

import itertools
import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from . import _core
from .dtypes import Array, memory_of
from .errors import InputError

# In the order of the library's SampleType.
_SAMPLE_TYPES = ("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "float64")
# A last axis of at most this size holds colours.
_MOST_COLOURS = 4
# An array with more values is not copied: the library reads the regions that it needs.
_MOST_COPIED = 2**24


@dataclass(frozen=True)
class Image:
    """An array with what a file would say of it. A bare array will do where none of this is needed.

    Attributes:
        values: An array, or anything with `shape`, `dtype` and slicing.
        spacing: A pixel's length along each spatial axis, in the array's order.
        unit: That of `spacing`, such as "mm" or "um".
        nodata: The value, which may be NaN, of pixels that hold no data.
        axes: A letter for each axis, from Z, Y, X and C, as in "CYX". It settles what the shape leaves open.
            Bare arrays of the same case, and a prediction's result, have their spatial axes in this order too.
    """

    values: Any
    spacing: Sequence[float] = ()
    unit: str = ""
    nodata: float | None = None
    axes: str | None = None


@dataclass(frozen=True)
class CaseForm:
    """What a config or a model expects of a case's arrays."""

    dims: int = 2
    slices: bool = False
    task: str = "segmentation"

    @property
    def has_labels(self) -> bool:
        return self.task != "regression"


Cases: TypeAlias = Mapping[str, Sequence[Any]] | Sequence[Sequence[Any]]


def as_image(given: Any) -> Image:
    """An `Image` whose values have a shape."""
    image = given if isinstance(given, Image) else Image(given)
    return image if hasattr(image.values, "shape") else replace(image, values=np.asarray(image.values))


def _spatial(count: int) -> str:
    return "ZYX"[-count:]


def without_channels(axes: str) -> str:
    return axes.replace("C", "")


def axes_for_model(shape: Sequence[int], dims: int, channels: int) -> str:
    """Those of a model's input. For a 2-D model, a third axis that cannot be its channels holds frames."""
    rank = len(shape)
    if rank == dims:
        return _spatial(dims)
    if not dims < rank <= 4:
        raise InputError(f"an array of the shape {list(shape)} is no image for a {dims}-D model")
    if shape[-1] != channels and shape[0] == channels and (channels > 1 or rank == 4):
        return "C" + _spatial(rank - 1)
    if shape[-1] == channels or shape[-1] <= _MOST_COLOURS or rank == 4:
        return _spatial(rank - 1) + "C"
    return "ZYX"


def axes_of_case(shapes: Sequence[Sequence[int]], dims: int, slices: bool = False) -> list[str]:
    """Those of arrays that lie on one grid. Channels come last, unless only first ones make the grids agree."""
    ranks = [len(shape) for shape in shapes]
    has_frames = slices and min(ranks) >= 3 and all(len(each) > 3 or each[-1] > _MOST_COLOURS for each in shapes)
    count = 3 if has_frames else dims
    if not all(count <= rank <= count + 1 for rank in ranks):
        raise InputError(f"arrays of the shapes {[list(each) for each in shapes]} are no images for a {dims}-D model")
    last = {tuple(shape[:count]) for shape in shapes}
    first = {tuple(shape[-count:]) for shape in shapes}
    if len(first) == 1 and len(last) > 1:
        return ["C" * (rank - count) + _spatial(count) for rank in ranks]
    if min(ranks) > count and len(first) == 1 and shapes[0][-1] > _MOST_COLOURS:
        raise InputError(
            f"arrays of the shape {list(shapes[0])} can be read in several ways by a {dims}-D model. Name the axes, "
            'as in `tl.Image(array, axes="ZYX")`, "YXC" or "CYX". To train on volumes, set model.dims=3 or '
            "data.slices=true"
        )
    return [_spatial(count) + "C" * (rank - count) for rank in ranks]


class _Regions:
    """Reads boxes of an array-like for the library, one at a time, since few are safe for threads."""

    def __init__(self, source: Any, axes: str, channels: int, is_mask: bool) -> None:
        self._source, self._axes, self._channels, self._is_mask = source, axes, channels, is_mask
        self._one_at_a_time = threading.Lock()

    def read(self, start: Sequence[int], size: Sequence[int], out: memoryview) -> None:
        box = {axis: slice(first, first + count) for axis, first, count in zip("ZYX", start, size, strict=True)}
        box["C"] = slice(0, self._channels)
        with self._one_at_a_time:
            values = _plain(self._source[tuple(box[axis] for axis in self._axes)], self._is_mask)
        np.frombuffer(out, np.float32)[:] = _channels_last(values, self._axes).reshape(-1)


def _has_large_labels(values: Array) -> bool:
    """Whether float32, in which the library holds values, could merge some."""
    if values.dtype.kind != "f":
        return max(int(values.max()), -int(values.min())) > 2**24
    with np.errstate(over="ignore"):
        return values.itemsize > 4 and bool(np.any((np.abs(values) > 2**24) & (values.astype(np.float32) != values)))


def _plain(source: Any, is_mask: bool) -> Array:
    if isinstance(source, np.ma.MaskedArray) and np.any(source.mask):
        raise InputError("a masked array's mask would be lost: give `tl.Image(array.filled(VALUE), nodata=VALUE)`")
    values = np.asarray(source)
    if values.dtype.kind not in "biuf" or values.size == 0:
        raise InputError(f"an image holds numbers, but this array is {values.dtype.name} {list(values.shape)}")
    if is_mask and _has_large_labels(values):
        raise InputError("a label in an array may be at most 2^24; number the objects from 1")
    return values


def _channels_last(values: Array, axes: str) -> Array:
    return values.transpose([axes.index(axis) for axis in "ZYXC" if axis in axes])


def _reordered(lengths: Sequence[float], axes: str, other_axes: str) -> list[float]:
    """A spacing for the same spatial axes in another order. One that does not fit is left for the library to refuse."""
    given, wanted = without_channels(axes), without_channels(other_axes)
    if len(lengths) != len(given) or sorted(given) != sorted(wanted):
        return list(lengths)
    return [lengths[given.index(axis)] for axis in wanted]


def _check_axes(axes: str, shape: Sequence[int]) -> None:
    if len(axes) != len(shape) or len(axes) != len(set(axes)) or not set("YX") <= set(axes) <= set("ZYXC"):
        raise InputError(f"'{axes}' does not name the axes of an array of the shape {list(shape)}")


def engine_image(image: Image, axes: str, is_mask: bool = False, channels: int | None = None) -> _core.Image:
    """An image whose values have these axes: a copy, or its regions if it is large. `channels` are a model's."""
    source, shape = image.values, tuple(image.values.shape)
    _check_axes(axes, shape)
    order = [axis for axis in "ZYXC" if axis in axes]
    is_large = math.prod(shape) > _MOST_COPIED
    # A corner tells the type of an array that is not in memory.
    is_far = is_large and type(source) is not np.ndarray
    values = _plain(source[tuple(slice(0, 64) if is_far else slice(None) for _ in axes)], is_mask)
    sizes = dict(zip(axes, shape, strict=True))
    count = sizes.get("C", 1)
    # Pillow gives the alpha channel that is left out when a file is read.
    may_have_alpha = image.axes is None and axes == "YXC" and count in {2, 4} - {channels}
    if may_have_alpha and values.dtype == np.uint8 and (values[..., -1] == 255).all():
        values, count = values[..., :-1], count - 1
    kind = values.dtype.name
    if kind not in _SAMPLE_TYPES:
        fits = values.dtype.kind != "f" and max(int(values.max()), -int(values.min())) < 2**30
        kind = "int32" if fits else "float32"
    copy = np.empty(0, np.float32) if is_large else np.asarray(_channels_last(values, axes), np.float32, order="C")
    size = [sizes[axis] for axis in order if axis != "C"]
    spacing = _reordered(image.spacing, axes, "".join(order))
    made = _core.make_image(size, count, memory_of(copy), _SAMPLE_TYPES.index(kind), spacing, image.unit, image.nodata)
    if is_large:
        _core.set_regions(made, _Regions(source, axes, count, is_mask))
    return made


def _axes_of_images(images: Sequence[Image], form: CaseForm) -> list[str]:
    """An array without `axes` has its spatial ones in the order of the first that names them."""
    bare = [each.values.shape for each in images if each.axes is None]
    first = next((each for each in images if each.axes is not None), None)
    if first is None or first.axes is None:
        return axes_of_case(bare, form.dims, form.slices)
    _check_axes(first.axes, first.values.shape)
    spatial = without_channels(first.axes)
    grid = [first.values.shape[first.axes.index(axis)] for axis in spatial]
    letters = str.maketrans(_spatial(len(spatial)), spatial)
    guessed = (axes.translate(letters) for axes in axes_of_case([grid, *bare], len(spatial))[1:])
    return [next(guessed) if each.axes is None else each.axes for each in images]


def engine_images(arrays: Sequence[Any], form: CaseForm, inputs: int = 1) -> list[_core.Image]:
    """Copies arrays on one grid: so many `inputs`, and then masks or targets. All get the first's spacing."""
    images, made = [as_image(each) for each in arrays], []
    axes = _axes_of_images(images, form)
    for index, image in enumerate(images):
        if len(image.spacing) == 0:
            image = replace(image, spacing=_reordered(images[0].spacing, axes[0], axes[index]), unit=images[0].unit)
        made.append(engine_image(image, axes[index], form.has_labels and index >= inputs))
    return made


def _array_in_memory(image: _core.Image) -> Array:
    values = np.frombuffer(image.values, np.float32).reshape(*image.size, *[image.channels][: image.channels > 1])
    kind = np.dtype(_SAMPLE_TYPES[image.type])
    if kind.kind in "iu":
        return np.asarray(np.rint(values).astype(np.int64).clip(np.iinfo(kind).min, np.iinfo(kind).max), kind)
    return values.astype(kind)


def array_of(image: _core.Image, out: Any = None, axes: str = "") -> Any:
    """The values, with any channels last, and the other axes in the order of `axes`. `out` gets them by tiles."""
    size, kind = list(image.size), np.dtype(_SAMPLE_TYPES[image.type])
    upright = _spatial(len(size))
    order = [upright.index(axis) for axis in without_channels(axes) or upright]
    shape = (*(size[axis] for axis in order), *[image.channels][: image.channels > 1])
    if out is None:
        out = np.empty(shape, kind)
    elif tuple(out.shape) != shape or not np.can_cast(kind, out.dtype):
        raise InputError(f"the result is {kind} {list(shape)}, which `out` cannot hold: {out.dtype} {list(out.shape)}")
    sides = [2048] * 2 if len(size) == 2 else [64, 256, 256]
    for start in itertools.product(*(range(0, extent, side) for extent, side in zip(size, sides, strict=True))):
        counts = [min(side, extent - first) for first, side, extent in zip(start, sides, size, strict=True)]
        tile = _core.crop(image, [0, *start][-3:], [1, *counts][-3:])
        box = tuple(slice(start[axis], start[axis] + counts[axis]) for axis in order)
        out[box] = np.moveaxis(_array_in_memory(tile), order, range(len(order)))
    return out


def named(cases: Mapping[str, Any] | Sequence[Any]) -> dict[str, Any]:
    """The key of each entry by its name. Those of a sequence are named by their indices."""
    if isinstance(cases, Mapping):
        return {str(key): key for key in cases}
    return {str(index).zfill(len(str(len(cases)))): index for index in range(len(cases))}


def case_images(name: str, case: Any, form: CaseForm, inputs: int = 1) -> list[_core.Image]:
    """As `engine_images`, with errors that name the case."""
    if not isinstance(case, tuple | list) or len(case) not in (2, 3):
        raise InputError(f"the case '{name}' must be (image, target), or (image, target, scored)")
    try:
        return engine_images(case, form, inputs)
    except InputError as error:
        raise InputError(f"the case '{name}': {error}") from None


class CaseSource:
    """Cases as the imaging library reads them: one at a time, and again if its cache has no room."""

    def __init__(self, cases: Cases, form: CaseForm) -> None:
        self._cases: Any = cases
        self._keys = list(named(cases).items())
        self._form = form
        self._one_at_a_time = threading.Lock()

    def names(self) -> list[str]:
        return [name for name, _ in self._keys]

    def read(self, index: int) -> tuple[_core.Image | None, ...]:
        name, key = self._keys[index]
        with self._one_at_a_time:
            return (*case_images(name, self._cases[key], self._form), None)[:3]
