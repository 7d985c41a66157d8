"""Parts of pictures (n × height × width × channels). A signal is a picture one pixel high."""

import math
from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from shrinkage._core.base.arrays import Host, evenly, spans

Size = tuple[int, int]

_MOST_SAMPLED_CELLS = 2**22


def windows(pictures: Host, size: Size) -> Host:
    """A view: n × places down × places across × channels × size."""
    return sliding_window_view(pictures, size, axis=(1, 2))


def sample(pictures: Host, size: Size) -> Host:
    """Overlapping patches, as the rows of a matrix."""
    view = windows(pictures, size)
    count, width = math.prod(view.shape[:3]), math.prod(view.shape[3:])
    wanted = min(count, max(_MOST_SAMPLED_CELLS // width, 8 * width))
    places = np.sort(np.random.default_rng(0).choice(count, wanted, replace=False))
    return view[np.unravel_index(places, view.shape[:3])].reshape(wanted, width)


def fitting(height: int, width: int, area: int) -> Size:
    """The squarest part of a picture that has about this area."""
    tall = min(height, max(math.isqrt(area), area // width, 1))
    return tall, min(width, max(area // tall, 1))


def pieces(pictures: Host, area: int) -> Host:
    """Equal pieces that cover each picture, one picture after another."""
    size = fitting(pictures.shape[1], pictures.shape[2], area)
    tops, lefts = (
        np.linspace(0, whole - part, -(-whole // part)).round().astype(int)
        for whole, part in zip(pictures.shape[1:3], size, strict=True)
    )
    cut = windows(pictures, size)[:, tops[:, None], lefts]
    return np.moveaxis(cut, 3, -1).reshape(-1, *size, pictures.shape[3])


def spread_over(pictures: Host, cells: int, fewest: int = 1) -> Host:
    """Whole pictures, evenly spread, with up to this many cells in all."""
    return pictures[evenly(len(pictures), max(cells // pictures[0].size, fewest))]


def at_most(pictures: Host, cells: int) -> Host:
    """Evenly spread pictures or, of very large ones, pieces."""
    if pictures[0].size > cells // 2:
        pictures = pieces(pictures[evenly(len(pictures), 8)], cells // 32 // pictures.shape[3])
    return spread_over(pictures, cells)


def by_tiles(work: Callable[[Host], Host], pictures: Host, area: int, reach: Size) -> Host:
    """`work` on `area` pixels at a time. It must not see further than `reach`."""
    result, (count, height, width) = np.empty_like(pictures), pictures.shape[:3]
    tall, wide = fitting(height, width, area)
    for some in spans(count, area // (tall * wide)):
        for rows, inner_rows, kept_rows in _tiles(height, tall, reach[0]):
            for columns, inner, kept in _tiles(width, wide, reach[1]):
                done = work(pictures[some, rows, columns])
                result[some, kept_rows, kept] = done[:, inner_rows, inner]
    return result


def _tiles(length: int, size: int, margin: int) -> list[tuple[slice, slice, slice]]:
    """Each tile with its margins, the tile within that, and the tile alone."""
    result = []
    for tile in spans(length, size):
        start = max(tile.start - margin, 0)
        inner = slice(tile.start - start, tile.stop - start)
        result.append((slice(start, tile.stop + margin), inner, tile))
    return result
