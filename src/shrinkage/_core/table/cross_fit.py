"""Judging rows with settings that were tuned without them, so that tuning cannot flatter."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shrinkage._core.base.arrays import Host
from shrinkage._core.data.folds import Fold, held_out_positions

_PARTS = 3
# With fewer rows or folds than this for each tuned setting, tuning overfits noticeably.
_EVIDENCE_PER_SETTING = 50
_MOST_JUDGED = 50_000
_FEW_FOLDS = 12


@dataclass(frozen=True)
class Part:
    """`judged` marks some of the held-out residuals: those of the folds `inside`, if any.

    Their settings may be tuned on the `rows` and the folds `outside`.
    """

    judged: Host
    rows: Host
    inside: Sequence[Fold] | None = None
    outside: Sequence[Fold] | None = None


def is_scarce(count: int, folds: Sequence[Fold] | None, settings: int) -> bool:
    return count < _EVIDENCE_PER_SETTING * settings or 0 < len(folds or []) < _EVIDENCE_PER_SETTING


def thirds(count: int, folds: Sequence[Fold] | None, rng: np.random.Generator) -> list[Part]:
    """Parts that between them judge every row, or none if there are too few rows to spare any."""
    numbers = np.arange(len(folds)) % _PARTS if folds else rng.permutation(count) % _PARTS
    return _usable([_part(count, folds, numbers == k) for k in np.unique(numbers)])


def one_part(count: int, folds: Sequence[Fold] | None, rng: np.random.Generator) -> list[Part]:
    """A quarter of the rows or folds. Of few folds, half, among them the last."""
    if not folds:
        return _usable([_part(count, folds, rng.permutation(count) < min(count / 4, _MOST_JUDGED))])
    every = 2 if len(folds) < _FEW_FOLDS else 4
    return _usable([_part(count, folds, np.arange(len(folds))[::-1] % every == 0)])


def judged_shares(parts: Sequence[Part]) -> list[Host]:
    """Marks on the judged residuals, in shares, each to be blended with the others' weights."""
    if len(parts) != 1:
        return [part.judged for part in parts]
    sizes = [len(fold.test) for fold in parts[0].inside or []]
    count = int(parts[0].judged.sum())
    return every_third(
        np.repeat(np.arange(len(sizes)), sizes) if len(sizes) > 1 else np.arange(count)
    )


def every_third(units: Host) -> list[Host]:
    return [units % _PARTS == k for k in np.unique(units % _PARTS)]


def _part(count: int, folds: Sequence[Fold] | None, chosen: Host) -> Part:
    if not folds:
        return Part(chosen, np.flatnonzero(~chosen))
    inside, outside = (
        [folds[k] for k in np.flatnonzero(side).tolist()] for side in (chosen, ~chosen)
    )
    rows = np.delete(np.arange(count), held_out_positions(inside))
    return Part(np.repeat(chosen, [len(fold.test) for fold in folds]), rows, inside, outside)


def _usable(parts: list[Part]) -> list[Part]:
    return parts if all(len(part.rows) > 5 and part.outside != [] for part in parts) else []
