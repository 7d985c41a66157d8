"""The activation patterns of a ReLU unit on some rows: which rows z have z·u > 0."""

from itertools import combinations
from math import comb

import numpy as np

from shrinkage._core.base.arrays import Host, spans
from shrinkage._core.base.linalg import svd

# A row this close to a hyperplane, in whitened units, lies on it.
_FLAT = 1e-10


def most_patterns(count: int, rank: int) -> int:
    """Cover's count, which rows in general position reach."""
    return 2 * sum(comb(count - 1, k) for k in range(rank))


def whitened(Z: Host) -> Host:
    """Rows of length 1 with the same patterns as Z's, in as many columns as its rank."""
    left, values, _ = svd(Z)
    left = left[:, values > _FLAT * values[0]]
    return left / np.linalg.norm(left, axis=1, keepdims=True)


def distinct(patterns: Host) -> Host:
    """The first of each, in their order."""
    packed = np.ascontiguousarray(np.packbits(patterns, axis=1))
    first = np.unique(packed.view(f"V{packed.shape[1]}"), return_index=True)[1]
    return patterns[np.sort(first)]


def every_pattern(Z: Host) -> Host:
    """One for each region into which the rows' hyperplanes cut the space (patterns × rows).

    Every region has an edge, where rank − 1 independent hyperplanes meet. Around an edge, the rows
    off it keep their signs and the rows on it take each of their own patterns.
    """
    known: dict[bytes, Host] = {}

    def among(members: Host, points: Host) -> Host:
        count, rank = points.shape
        if count == rank:
            return _every_choice(count)
        if rank == 1:
            return np.array([points[:, 0] > 0, points[:, 0] < 0])
        subsets, found = np.array(list(combinations(range(count), rank - 1))), []
        for part in spans(len(subsets), max(2**24 // (count << rank), 1)):
            _, values, axes = svd(points[subsets[part]], complete=True)
            axes = axes.mT[values[:, -1] > _FLAT]
            heights = axes[:, -1] @ points.T
            on, above = np.abs(heights) <= _FLAT, heights > 0
            plain = on.sum(axis=1) == rank - 1
            pieces = [_around(above[plain], on[plain], _every_choice(rank - 1))]
            for edge in np.flatnonzero(~plain):
                if (key := members[on[edge]].tobytes()) not in known:
                    known[key] = among(members[on[edge]], points[on[edge]] @ axes[edge, :-1].T)
                pieces.append(_around(above[edge, None], on[edge, None], known[key]))
            found.append(distinct(np.vstack(pieces)))
        return distinct(np.vstack([*found, *(~piece for piece in found)]))

    return among(np.arange(len(Z)), whitened(Z))


def _every_choice(count: int) -> Host:
    return (np.arange(2**count)[:, None] >> np.arange(count)) % 2 == 1


def _around(above: Host, on: Host, choices: Host) -> Host:
    """Each edge's signs, with each of the choices for the rows on it."""
    patterns = np.repeat(above[None], len(choices), axis=0)
    patterns[:, on] = np.tile(choices, len(above))
    return patterns.reshape(-1, above.shape[1])
