"""What `RobustPCA` finds among the cells of the matrix it was fitted on."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from shrinkage._core.base.arrays import Array, Host, moved, on_cluster
from shrinkage._core.base.devices import brought_home
from shrinkage._core.data.cluster import each_chunk
from shrinkage._core.robust.cleaning import Cleaner, Verdict
from shrinkage._core.robust.cleaning_fit import Cleaning, fit_cleaning
from shrinkage._core.robust.order_statistics import margins_of
from shrinkage._core.robust.tails import FLAG
from shrinkage._errors import DataWarning


def cleaned(X: Host, verdict: Verdict) -> Host:
    return np.where(verdict.wrong | np.isnan(X), verdict.expected, X)


@dataclass(frozen=True)
class Scoring:
    """`origin` is the middle of the clean rows."""

    cleaner: Cleaner
    origin: Host
    cell_scores: Array
    outliers: Array
    cleaned: Array
    notes: list[str]

    @classmethod
    def of(cls, X: Array, cleaning: Cleaning) -> Self:
        """The results are where X is. On a cluster they are lazy."""
        notes = []
        if cleaning.recall < 2 / 3:
            notes.append(
                "The columns are too weakly related for cleaning to work well: in a trial, only "
                f"{cleaning.recall:.0%} of the cells shifted by two deviations were found. Expect "
                "only gross errors to be flagged, and replacements to be rough."
            )
            warnings.warn(notes[0], DataWarning, stacklevel=3)
        cleaner = cleaning.cleaner
        if on_cluster(X):
            example = np.zeros((1, X.shape[1]), X.dtype)
            scores = each_chunk(lambda rows: cleaner.judge(rows).cell_scores, X, example)
            mended = each_chunk(lambda rows: cleaned(rows, cleaner.judge(rows)), X, example)
        else:
            verdict = cleaner.judge(rows := brought_home(X))
            scores, mended = moved(verdict.cell_scores, X), moved(cleaned(rows, verdict), X)
        return cls(cleaner, cleaning.origin, scores, scores > FLAG, mended, notes)


@dataclass(frozen=True)
class DeferredScoring:
    """The exact split is an answer in itself, and scoring its cells would double its cost."""

    X: Array
    low_rank: Array
    seed: int

    @cached_property
    def done(self) -> Scoring:
        cleaning = fit_cleaning(self.X, self.low_rank, margins_of(self.X), self.seed)
        return Scoring.of(self.X, cleaning)
