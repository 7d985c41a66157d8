"""What `RobustPCA` finds among the cells of the matrix it was fitted on."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from shrinkage._core.arrays import Host
from shrinkage._core.cleaning import Cleaner, Verdict
from shrinkage._core.cleaning_fit import Cleaning, fit_cleaning
from shrinkage._core.tails import Margins
from shrinkage._errors import DataWarning


def cleaned(X: Host, verdict: Verdict) -> Host:
    return np.where(verdict.cell_flags | np.isnan(X), verdict.expected, X)


@dataclass(frozen=True)
class Scoring:
    """`origin` is the middle of the clean rows."""

    cleaner: Cleaner
    origin: Host
    cell_scores: Host
    outliers: Host
    cleaned: Host
    notes: list[str]

    @classmethod
    def of(cls, X: Host, cleaning: Cleaning) -> Self:
        notes = []
        if cleaning.recall < 2 / 3:
            notes.append(
                "The columns are too weakly related for cleaning to work well: in a trial, only "
                f"{cleaning.recall:.0%} of the cells shifted by two deviations were found. Expect "
                "only gross errors to be flagged, and replacements to be rough."
            )
            warnings.warn(notes[0], DataWarning, stacklevel=3)
        verdict = cleaning.cleaner.judge(X)
        cells = verdict.cell_scores, verdict.cell_flags, cleaned(X, verdict)
        return cls(cleaning.cleaner, cleaning.origin, *cells, notes)


@dataclass(frozen=True)
class DeferredScoring:
    """The exact split is an answer in itself, and scoring its cells would double its cost."""

    X: Host
    low_rank: Host
    seed: int

    @cached_property
    def done(self) -> Scoring:
        cleaning = fit_cleaning(self.X, self.low_rank, Margins.of(self.X), self.seed)
        return Scoring.of(self.X, cleaning)
