"""How many singular values stand above the noise."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from shrinkage._core.base.arrays import Array, Host, namespace, reciprocal

# Noise passes its expected top singular value by this many Tracy–Widom units once in 5,000 draws.
_MARGIN = 4.0
# A fall of this size in σ² separates data from its own rounding.
_CLIFF = 1e6
# Noise alone does not make such a step above a floor measured on this many degrees of freedom.
_HIGH_STEP = 10
_FEWEST_CELLS = 30


@dataclass(frozen=True)
class Shape:
    """Degrees of freedom along each side, and the heaviest row's weight over the mean weight."""

    rows: float
    columns: float
    heaviest: float = 1.0

    def noise_edge(self, removed: Array, left: Array, worst_column: Array) -> Array:
        """The greatest σ² that noise would give, once `removed` components are taken away.

        `left` is the sum of squares that remains, and `worst_column` the most in any one column.
        """
        rows, columns = self.rows - removed, self.columns - removed
        margin = _MARGIN / 2 * (rows**-0.5 + columns**-0.5) ** (1 / 3)
        along, across = np.sqrt(worst_column), np.sqrt(self.heaviest * left / rows)
        return (along + across + margin * along / np.sqrt(rows)) ** 2


def signal_rank(values: Host, shape: Shape, floor_start: Callable[[Shape], int] | None) -> int:
    """The rank of the signal, from all the positive σ², descending.

    If the spectrum ends in a floor that noise explains, with a clear step up from it, the rank is
    where the floor starts. A spectrum that just fades is cut at Gavish and Donoho's threshold.
    `floor_start` finds a floor in which columns differ in noise.
    """
    size = len(values)
    if size <= 0.75 * min(shape.rows, shape.columns):  # Of low rank, with no noise at all.
        return size
    if shape.rows < shape.columns:
        shape = Shape(size, shape.columns, shape.heaviest)
    else:
        shape = Shape(shape.rows, size, shape.heaviest)
    removed, left = np.arange(size), np.cumsum(values[::-1])[::-1]
    edges = shape.noise_edge(removed, left, left / (shape.columns - removed))
    starts = [int(np.argmax(values <= edges)), *([floor_start(shape)] if floor_start else [])]
    if clear := [start for start in starts if _is_step(values, start)]:
        return max(clear)
    if starts[0] == 0:  # A signal that fills most directions evenly passes for noise at first.
        measured = (shape.rows - removed) * (shape.columns - removed) >= _FEWEST_CELLS
        steps = ((values <= edges) & measured)[1:] & (values[:-1] > _HIGH_STEP * edges[1:])
        if steps.any() and _is_step(values, start := int(steps.argmax()) + 1):
            return start
    cliffs = np.flatnonzero(values[:-1] > _CLIFF * values[1:]) + 1
    if min(starts) > 0 and len(cliffs := cliffs[cliffs <= 0.75 * size]):
        return int(cliffs[-1])
    threshold = hard_threshold(np.sqrt(values), size / max(shape.rows, shape.columns))
    return min(int((values > threshold**2).sum()), *starts)


def hard_threshold(singular: Host, aspect: float) -> float:
    """Gavish and Donoho's cut for unknown noise. `aspect` is the short side over the long one."""
    return float(np.polyval([0.56, -0.95, 1.82, 1.43], aspect) * np.median(singular))


def _is_step(values: Host, start: int) -> bool:
    """A short floor needs a higher step, since a few values may lie level by chance."""
    length = len(values) - start
    if start == 0 or 10 * length < len(values):
        return False
    return bool(values[start - 1] > (1.1 + 2 / length) ** 2 * values[start])


def uneven_floor_start(values: Host, axes: Array, squares: Array, shape: Shape) -> int:
    """The first component that independent noise, of any size in each column, could explain.

    axes (k × d) are the leading components, and squares (d) the columns' sums of squares.
    """
    xp, free = namespace(squares), namespace(squares).ones_like(squares)
    last = min(axes.shape[0], len(values) - 1)
    for position in range(last):
        worst = max(float(xp.max(squares * reciprocal(free, free > 1e-9))), 0.0)
        if values[position] <= shape.noise_edge(position, values[position:].sum(), worst):
            return position
        shares = axes[position, :] ** 2
        squares, free = squares - float(values[position]) * shares, free - shares
    return last
