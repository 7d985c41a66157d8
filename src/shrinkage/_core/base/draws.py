"""Random choices among rows that come out the same wherever the rows are, however many."""

from functools import lru_cache

import numpy as np

from shrinkage._core.base.arrays import Host

FOLDS = 5
# No more positions than this are ever shuffled. It is prime, so no cycle in the data divides it.
_MOST_SHUFFLED = 2_097_143


def draw(count: int, size: int, rng: np.random.Generator) -> Host:
    """`size` of the positions below `count`, in random order."""
    if count <= _MOST_SHUFFLED:
        return rng.permutation(count)[:size]
    return rng.choice(count, size, replace=False)


@lru_cache(maxsize=1)
def _deal(count: int, seed: int) -> Host:
    numbers, order = np.empty(count, np.int8), np.random.default_rng(seed).permutation(count)
    for number, positions in enumerate(np.array_split(order, min(FOLDS, count))):
        numbers[positions] = number
    return numbers


def fold_numbers(positions: Host, count: int, seed: int) -> Host:
    """The random fold of each of some positions among `count`."""
    return _deal(min(count, _MOST_SHUFFLED), seed)[positions % _MOST_SHUFFLED]


def uniform_from(start: int, count: int, seed: int) -> Host:
    """Those numbers of `default_rng(seed).random` that follow the first `start`."""
    return np.random.Generator(np.random.PCG64(seed).advance(start)).random(count)
