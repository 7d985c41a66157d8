"""Judging rows with settings that were tuned without them, so that tuning cannot flatter."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shrinkage._core.arrays import Host
from shrinkage._core.folds import Fold, held_out_positions

_PARTS = 3
# With fewer rows or folds than this for each tuned setting, tuning overfits noticeably.
_EVIDENCE_PER_SETTING = 50


@dataclass(frozen=True)
class Part:
    """`judged` marks some of the held-out residuals: those of the folds `inside`, if any.

    Their settings may be tuned on the `rows` and the folds `outside`.
    """

    judged: Host
    rows: Host
    inside: list[Fold] | None = None
    outside: list[Fold] | None = None


def parts(
    count: int, folds: Sequence[Fold] | None, bandwidths: int, rng: np.random.Generator
) -> list[Part]:
    """None if there is evidence enough to tune on everything, or too little to spare any."""
    scarce = count < _EVIDENCE_PER_SETTING * bandwidths
    if not folds:
        numbers = rng.permutation(count) % _PARTS
        found = [Part(numbers == k, np.flatnonzero(numbers != k)) for k in range(_PARTS)]
    else:
        scarce |= len(folds) < _EVIDENCE_PER_SETTING
        numbers = np.repeat(np.arange(len(folds)) % _PARTS, [len(fold.test) for fold in folds])
        found = []
        for k in range(min(_PARTS, len(folds))):
            inside = list(folds[k::_PARTS])
            outside = [fold for position, fold in enumerate(folds) if position % _PARTS != k]
            rows = np.delete(np.arange(count), held_out_positions(inside))
            found.append(Part(numbers == k, rows, inside, outside))
    return found if scarce and len(found) > 1 and all(len(p.rows) > 5 for p in found) else []
