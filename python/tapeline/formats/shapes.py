"""Shapes, and the mask that they make.

Coordinates are (x, y), and (0, 0) is the top left corner of the first pixel. A pixel belongs to an area if its centre
does, and one whose centre lies on an edge belongs to the area above it or on its left, as in ImageJ. So areas that
share an edge share no pixel. Only the box that is asked for is drawn.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ..dtypes import Array
from ..errors import InputError

# Names that the library and the tools give a meaning.
BACKGROUND, UNCLASSIFIED, IGNORED, REGION = "background", "unclassified", "ignore", "Region*"
_SPELLINGS = {"": UNCLASSIFIED, "ignore*": IGNORED, "__ignore__": IGNORED}
_SPELLINGS |= {name.lower(): name for name in (BACKGROUND, UNCLASSIFIED, IGNORED, REGION)}
# Objects' ids start above the values that masks beside them may have `data.ignore` set to.
_FIRST_ID = 1 << 16


class Area(NamedTuple):
    """`covers(top, left, bottom, right)` gives those of a box's pixels that belong to it. None is outside `box`."""

    box: tuple[float, float, float, float]
    covers: Callable[[int, int, int, int], Array]


@dataclass
class Shape:
    """One annotation.

    Attributes:
        name: Its class.
        own_name: Its class instead, if the config has one of this name.
        plane: Its slice or time point, from 0.
        group: Shapes that have the same are one object.
        is_stroke: Whether it is a line or a point, and so marks only a part of something.
        is_crowd: Whether it marks several objects that are not told apart.
        is_parent: Whether it is the region in which the objects inside it were looked for.
        is_hole: Whether it takes away what was drawn before.
    """

    area: Area
    name: str = ""
    own_name: str = ""
    plane: int | None = None
    group: Hashable = None
    is_stroke: bool = False
    is_crowd: bool = False
    is_parent: bool = False
    is_hole: bool = False

    def __post_init__(self) -> None:
        name = " ".join(str(self.name).encode(errors="replace").decode().replace("\0", "").split())
        self.name = _SPELLINGS.get(name.lower(), name)


class Map(NamedTuple):
    """Where a picture lies: the centre of its first pixel, and the steps down and across."""

    origin: Array
    down: Array
    across: Array
    epsg: int


@dataclass
class Drawing:
    """The shapes on one image.

    Attributes:
        size: The height and width of the picture, if the file says.
        is_upright: Whether its tool applies a photo's EXIF orientation.
        in_order: Whether later shapes lie on top. Otherwise smaller ones do, so that none is hidden.
        placed: Gives the drawing for an image's size and map, if the coordinates may be a map's.
        may_leave_image: Whether shapes far outside the image are no sign of a mistake.
    """

    shapes: list[Shape] = field(default_factory=list)
    size: tuple[int, int] | None = None
    is_upright: bool = False
    in_order: bool = False
    placed: Callable[[Sequence[int], Map | None], "Drawing"] | None = None
    may_leave_image: bool = False

    def classes(self) -> list[str]:
        return sorted({shape.name for shape in self.shapes if not shape.is_hole} - {IGNORED, REGION})


def points_of(coordinates: Any) -> Array:
    points = np.asarray(coordinates, np.float64)
    if points.ndim != 2 or points.shape[1] < 2 or len(points) == 0 or not (np.abs(points[:, :2]) < 1e15).all():
        raise InputError("has a shape whose coordinates are no list of finite (x, y)")
    return points[:, :2]


def _bounds(points: Array, margin: float = 0) -> tuple[float, float, float, float]:
    (left, top), (right, bottom) = points.min(0) - margin, points.max(0) + margin
    return top, left, bottom, right


def _inside(edges: Array, top: int, left: int, bottom: int, right: int) -> Array:
    """By the even-odd rule. Each edge, from (x, y) down to (x, y), switches the rest of the rows that it crosses."""
    first, end = np.floor(edges[:, [1, 3]] + 0.5).clip(top, bottom).astype(np.int64).T
    counts = end - first
    rows = np.arange(counts.sum()) + np.repeat(first - (counts.cumsum() - counts), counts)
    x0, y0, x1, y1 = np.repeat(edges, counts, axis=0).T
    columns = np.floor(x0 + (rows + 0.5 - y0) * (x1 - x0) / (y1 - y0) + 0.5 + 1e-8).clip(left, right).astype(np.int64)
    switches = np.zeros((bottom - top, right - left + 1), bool)
    np.logical_xor.at(switches, (rows - top, columns - left), True)
    return np.logical_xor.accumulate(switches[:, :-1], axis=1)


def polygons(parts: Iterable[Iterable[Any]]) -> Area:
    """The union of parts that each have rings, of which those inside others are holes."""
    rings = [[points_of(ring) for ring in part] for part in parts]
    bounds = np.array([_bounds(np.concatenate(part)) for part in rings])

    def covers(top: int, left: int, bottom: int, right: int) -> Array:
        result = np.zeros((bottom - top, right - left), bool)
        for index, box in _meeting(bounds, top, left, bottom, right):
            edges = np.concatenate([np.hstack([ring, np.roll(ring, -1, axis=0)]) for ring in rings[index]])
            edges = np.where(edges[:, [1]] > edges[:, [3]], edges[:, [2, 3, 0, 1]], edges)
            result[box[0] - top : box[2] - top, box[1] - left : box[3] - left] |= _inside(edges, *box)
        return result

    return Area((*bounds[:, :2].min(0), *bounds[:, 2:].max(0)), covers)


def where(box: tuple[float, float, float, float], holds: Callable[[Array, Array], Array]) -> Area:
    """The pixels of a box at whose centres `holds(x, y)`."""

    def covers(top: int, left: int, bottom: int, right: int) -> Array:
        return holds(np.arange(left, right)[None] + 0.5, np.arange(top, bottom)[:, None] + 0.5)

    return Area(box, covers)


def strokes(lines: Sequence[Any], width: float = 1) -> Area:
    """The pixels within half a width of the lines, of which one with a single point is a dot."""
    paths, radius = [points_of(line) for line in lines], max(width / 2, 0.5**0.5)
    segments = np.array([pair for path in paths for pair in pairwise([path[0], *path])])
    bounds = np.array([_bounds(segment, radius) for segment in segments])

    def covers(top: int, left: int, bottom: int, right: int) -> Array:
        result = np.zeros((bottom - top, right - left), bool)
        for index, box in _meeting(bounds, top, left, bottom, right):
            (x0, y0), (dx, dy) = segments[index][0], segments[index][1] - segments[index][0]
            x, y = np.arange(box[1], box[3])[None] + 0.5 - x0, np.arange(box[0], box[2])[:, None] + 0.5 - y0
            along = ((x * dx + y * dy) / (dx * dx + dy * dy or 1)).clip(0, 1)
            is_near = (x - along * dx) ** 2 + (y - along * dy) ** 2 <= radius * radius
            result[box[0] - top : box[2] - top, box[1] - left : box[3] - left] |= is_near
        return result

    return Area(_bounds(np.concatenate(paths), radius), covers)


def _meeting(bounds: Array, top: int, left: int, bottom: int, right: int) -> list[tuple[int, list[int]]]:
    """The indices of the bounds that meet a box, each with the pixels that both have."""
    low, high = (top, left), (bottom, right)
    boxes = np.hstack([np.floor(bounds[:, :2]).clip(low, high), np.ceil(bounds[:, 2:]).clip(low, high)]).astype(int)
    return [(index, boxes[index].tolist()) for index in np.flatnonzero((boxes[:, :2] < boxes[:, 2:]).all(1)).tolist()]


class Mask:
    """A drawing on an image of a size, with the `values`, `skips_others` and `background` of the library's Canvas."""

    def __init__(
        self, drawing: Drawing, size: Sequence[int], values: Mapping[str, Any], skips_others: bool, background: Any
    ) -> None:
        self._values, self._skips_others = values, skips_others
        self._background = np.nan if background is None else background
        self._ids: dict[Hashable, int] = {}
        self.channels = 3 if any(isinstance(value, list) for value in values.values()) else 1

        def is_region(shape: Shape) -> bool:
            return shape.name == REGION or (shape.is_parent and not values)

        def height(shape: Shape) -> tuple[int, float]:
            top, left, bottom, right = shape.area.box
            layer = 0 if is_region(shape) else 1 if shape.is_crowd else 2
            return layer, 0 if drawing.in_order else -(bottom - top) * (right - left)

        # Outside the regions, if there are any, nobody has looked.
        self._blank = np.nan if any(map(is_region, drawing.shapes)) else self._background
        pairs = [(shape, self._background if is_region(shape) else self._value(shape)) for shape in drawing.shapes]
        self._layers = sorted((pair for pair in pairs if pair[1] is not None), key=lambda pair: height(pair[0]))
        shapes = [shape for shape, _ in self._layers]
        self._bounds = np.array([shape.area.box for shape in shapes], np.float64).reshape(-1, 4)
        self._planes = np.array([_plane(shape, size) for shape in shapes], np.int64)
        if background is not None and any(shape.is_stroke for shape in shapes):
            raise InputError(
                "has lines or points, which enclose nothing. If they are scribbles, set data.ignore=0, so that only "
                "what is drawn is labelled; else remove them, or leave their class out of data.mask_layers"
            )
        if shapes and not drawing.may_leave_image and not fits(self._bounds, size):
            (top, left), (bottom, right) = self._bounds[:, :2].min(0), self._bounds[:, 2:].max(0)
            raise InputError(
                f"its shapes reach from x = {left:g} to {right:g} and from y = {top:g} to {bottom:g}, but its image is "
                f"{size[-1]} pixels wide and {size[-2]} high. Use the image that they were drawn on, at its full size"
            )

    def _value(self, shape: Shape) -> Any:
        """None if the shape is left out."""
        for name in (shape.own_name, shape.name):
            if name and name in self._values:
                return self._values[name]
        if shape.name == IGNORED or (shape.is_crowd and not self._values):
            return np.nan
        if shape.is_hole or shape.name == BACKGROUND:
            return self._background
        if not self._values:
            key = id(shape) if shape.group is None else (shape.name, shape.group)
            return self._ids.setdefault(key, _FIRST_ID + len(self._ids))
        if self._skips_others or "" in self._values:
            return self._values.get("")
        known = ", ".join(sorted(self._values)[:12])
        raise InputError(
            f"has the class '{shape.name[:60]}', which is none of {known}. Leave data.classes out to take the "
            "annotations' own classes, name this one there, or list those that you want in data.mask_layers"
        )

    def read(self, start: Sequence[int], size: Sequence[int]) -> Array:
        """The values of a box along D, H and W, with the channels last."""
        values = np.full((*size, self.channels), self._blank, np.float32)
        front, top, left = start
        for index, box in _meeting(self._bounds, top, left, top + size[1], left + size[2]):
            shape, value = self._layers[index]
            if 0 <= (plane := self._planes[index] - front) < size[0]:
                part = values[plane, box[0] - top : box[2] - top, box[1] - left : box[3] - left]
                inside = shape.area.covers(*box)
                # The values of layers that may overlap are sets, as negative bits.
                if self._skips_others and isinstance(value, int) and value < 0:
                    value = -((-np.fmin(part[inside], 0)).astype(np.int64) | -value)
                part[inside] = value
        return values


def fits(bounds: Array, size: Sequence[int]) -> bool:
    """Whether bounds leave an image by no more than a hand may slip: a quarter of its side."""
    sides = np.array(size[-2:])
    return bool((bounds[:, :2] >= -sides / 4).all() and (bounds[:, 2:] <= 1.25 * sides).all())


def _plane(shape: Shape, size: Sequence[int]) -> int:
    depth = size[0] if len(size) == 3 else 1
    if shape.plane is None and depth > 1:
        raise InputError(f"has a shape that names no slice, but its image has {depth}")
    if not 0 <= (plane := shape.plane or 0) < depth:
        raise InputError(f"has a shape on slice {plane + 1}, counted from 1, but its image has {depth}")
    return plane


def objects(names: Sequence[str], on_planes: Sequence[int]) -> list[Hashable]:
    """A group for each shape. Those on different planes that have the same numbered name are slices of one object."""
    seen: Counter[tuple[str, int]] = Counter()
    groups: list[Hashable] = []
    for name, plane in zip(names, on_planes, strict=True):
        seen[name, plane] += 1
        groups.append((name, seen[name, plane]) if name[-1:].isdigit() else len(groups))
    return groups


def planes(positions: Sequence[tuple[int, int]]) -> list[int]:
    """The index along a stack for each slice and time point, of which a file may use only one."""
    if any(z for z, _ in positions) and any(t for _, t in positions):
        raise InputError("has shapes on several slices and at several time points; give each time point its own files")
    return [z + t for z, t in positions]
