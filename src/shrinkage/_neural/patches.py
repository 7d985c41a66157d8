"""Patches, crops and tiles of images (n × height × width × channels).

A signal is an image one pixel high.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from shrinkage._utils.arrays import evenly_spaced, spans

Size = tuple[int, int]
# The least and the greatest value that a pixel can have.
Limits = tuple[float, float]

# Rules of thumb: a sample holds 16 MiB of float32, unless its covariance needs more rows.
_MOST_SAMPLED_VALUES, _FEWEST_ROWS_PER_COLUMN = 2**22, 8


def patch_size(height: int, width: int, area: int) -> Size:
    """The size of the squarest patch of about this area that fits in an image."""
    tall = min(height, max(math.isqrt(area), area // width, 1))
    return tall, min(width, max(area // tall, 1))


def windows(images: NDArray, size: Size) -> NDArray:
    """A view of every patch: n × positions down × positions across × channels × size."""
    return sliding_window_view(images, size, axis=(1, 2))


def sample(images: NDArray, size: Size) -> NDArray:
    """Overlapping patches, as the rows of a matrix."""
    view = windows(images, size)
    count, width = math.prod(view.shape[:3]), math.prod(view.shape[3:])
    wanted = min(count, max(_MOST_SAMPLED_VALUES // width, _FEWEST_ROWS_PER_COLUMN * width))
    positions = np.sort(np.random.default_rng(0).choice(count, wanted, replace=False))
    return view[np.unravel_index(positions, view.shape[:3])].reshape(wanted, width)


def crops(images: NDArray, area: int) -> NDArray:
    """Crops of one size that cover each image, one image after another."""
    size = patch_size(images.shape[1], images.shape[2], area)
    tops, lefts = (
        np.linspace(0, whole - part, -(-whole // part)).round().astype(int)
        for whole, part in zip(images.shape[1:3], size, strict=True)
    )
    cut = windows(images, size)[:, tops[:, None], lefts]
    return np.moveaxis(cut, 3, -1).reshape(-1, *size, images.shape[3])


def blocks(images: NDArray, size: Size) -> NDArray:
    """Each block of pixels as one pixel, channel after channel. Zeros fill those at the edges."""
    (tall, wide), (height, width) = size, images.shape[1:3]
    if height % tall or width % wide:
        images = np.pad(images, [(0, 0), (0, -height % tall), (0, -width % wide), (0, 0)])
    view = windows(images, size)[:, ::tall, ::wide]
    return view.reshape(*view.shape[:3], -1)


def some_images(images: NDArray, most_values: int, fewest: int = 1) -> NDArray:
    """Whole images, evenly spaced, with up to this many values in all."""
    return images[evenly_spaced(len(images), max(most_values // images[0].size, fewest))]


def subsample(images: NDArray, most_values: int) -> NDArray:
    """`some_images` or, if not even two fit, about 32 crops from up to 8 of them."""
    if images[0].size > most_values // 2:
        images = crops(images[evenly_spaced(len(images), 8)], most_values // 32 // images.shape[3])
    return some_images(images, most_values)


def by_tiles(
    function: Callable[[NDArray], NDArray], images: NDArray, area: int, margin: Size
) -> NDArray:
    """Apply `function` to `area` pixels at a time. It must not look further than `margin`."""
    result, (count, height, width) = np.empty_like(images), images.shape[:3]
    tall, wide = patch_size(height, width, area)
    for batch in spans(count, area // (tall * wide)):
        for padded_rows, inner_rows, rows in _tiles(height, tall, margin[0]):
            for padded_columns, inner_columns, columns in _tiles(width, wide, margin[1]):
                padded = function(images[batch, padded_rows, padded_columns])
                result[batch, rows, columns] = padded[:, inner_rows, inner_columns]
    return result


def _tiles(length: int, size: int, margin: int) -> list[tuple[slice, slice, slice]]:
    """Each tile with its margins, the tile within that, and the tile alone."""
    result = []
    for tile in spans(length, size):
        start = max(tile.start - margin, 0)
        inner = slice(tile.start - start, tile.stop - start)
        result.append((slice(start, tile.stop + margin), inner, tile))
    return result
