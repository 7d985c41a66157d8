"""Finding the column, or pair of columns, on which residuals still depend."""

import numpy as np
from numpy.typing import NDArray

from shrinkage._utils.arrays import TINY

# Rules of thumb: the rows in a cell, and the most cells for one column and along a side for two.
_CELL_ROWS, _MOST_CELLS, _MOST_SIDE = 6, 40, 12
# In standard deviations. Chance seldom reaches this, even among thousands of pairs.
_SIGNIFICANT = 4.5


def screen_columns(X: NDArray, residuals: NDArray, candidates: NDArray) -> list[int]:
    """The most significant column or pair, if there is one, that includes one of the `candidates`.

    Each column and each pair is cut into cells at quantiles, and the cells' means are tested.
    """
    count, width = X.shape
    ranks = np.column_stack([np.searchsorted(np.sort(column), column) for column in X.T]) / count
    cells = max(count // _CELL_ROWS, 4)
    fine, side = min(cells // 2, _MOST_CELLS), min(int(cells**0.5), _MOST_SIDE)
    singles = _scores((ranks * fine).astype(int), fine, residuals) * candidates
    if singles.max() > _SIGNIFICANT:
        return [int(singles.argmax())]
    bins, pairs = (ranks * side).astype(int), np.zeros((width, width))
    for j in range(1, width):
        pairs[j, :j] = _scores(side * bins[:, j, None] + bins[:, :j], side**2, residuals)
    pairs *= candidates | candidates[:, None]
    return list(divmod(int(pairs.argmax()), width)) if pairs.max() > _SIGNIFICANT else []


def _scores(cells: NDArray, size: int, residuals: NDArray) -> NDArray:
    """A standardised χ² for each column of cell numbers, which are below `size`.

    Each cell is scaled by its own residuals, so that uneven noise is not taken for a signal.
    """
    width = cells.shape[1]
    numbers, values = (cells + size * np.arange(width)).ravel(), np.repeat(residuals, width)
    sums, squares = (
        np.bincount(numbers, each, size * width).reshape(width, size)
        for each in (values, values**2)
    )
    filled = np.maximum(np.count_nonzero(squares, axis=1), 1)
    return (np.sum(sums**2 / (squares + TINY), axis=1) - filled) / np.sqrt(2 * filled)
