"""What the trees split on: the features, and differences and ratios of closely related columns.

Where two columns nearly agree, such as a price and a list price, the information is in how they
differ. A split on either one cannot see that. The pairs are chosen without the target.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy
from numpy.typing import NDArray

from shrinkage._tabular.encoder import Encoder
from shrinkage._tabular.features import NumericEncoding
from shrinkage._utils.arrays import TINY, evenly_spaced

# Rules of thumb: columns with this rank correlation are a pair. There are as many pairs as numeric
# columns, within these bounds, and they are sought among at most this many columns.
_RELATED, _PAIRS, _MOST_COLUMNS = 0.8, (10, 100), 500
# Rule of thumb: a pair is in the same units if its difference has under this share of their spread.
_SAME_UNITS = 0.7
# So many rows give a correlation to about 0.01.
_SAMPLE_ROWS = 2000
# Undoing the standardisation leaves errors far below this share of a column's scale.
_ROUNDING = 1e-11


@dataclass(frozen=True)
class TreeInputs:
    """The features at `columns`, then one for each row of `pairs`, which are positions among them.

    A column is NaN where the feature at its entry of `indicators`, if not −1, is over its cutoff.
    A pair gives a ratio if it `divides`, and else a difference, in the units that `centres` and
    `scales` restore.
    """

    columns: NDArray
    indicators: NDArray
    cutoffs: NDArray
    centres: NDArray
    scales: NDArray
    pairs: NDArray
    divides: NDArray

    @classmethod
    def of(cls, X: NDArray, encoder: Encoder, used: NDArray, paired: NDArray) -> Self:
        """From the features that are `used`. Only those marked `paired` may be in a pair."""
        indicators, numeric, used = np.full(len(used), -1), np.zeros(len(used), bool), used.copy()
        for item, group in encoder.features_by_input():
            if isinstance(item.encoding, NumericEncoding):
                numeric[group[0]] = paired[group[0]]
                if item.encoding.missing_indicator:
                    indicators[group[0]], used[group[-1]] = group[-1], False
        columns = np.flatnonzero(used)
        centres, scales = encoder.centres[columns], encoder.scales[columns]
        candidates = np.flatnonzero(numeric[columns])
        candidates = candidates[evenly_spaced(len(candidates), _MOST_COLUMNS)]
        sample = X[evenly_spaced(len(X), _SAMPLE_ROWS)][:, columns[candidates]]
        pairs, divides = _related_pairs(sample * scales[candidates] + centres[candidates])
        marks = indicators[columns]
        cutoffs = (0.5 - encoder.centres[marks]) / encoder.scales[marks]
        return cls(columns, marks, cutoffs, centres, scales, candidates[pairs], divides)

    @property
    def sources(self) -> NDArray:
        """For each output, the two features that it is made from. They may be the same."""
        return np.vstack([np.column_stack([self.columns] * 2), self.columns[self.pairs]])

    def apply(self, X: NDArray) -> NDArray:
        kept = X[:, self.columns]
        if len(some := np.flatnonzero(self.indicators >= 0)):
            missing = X[:, self.indicators[some]] > self.cutoffs[some]
            kept[:, some] = np.where(missing, np.nan, kept[:, some])
        if not len(self.pairs):
            return kept
        centres, scales = self.centres[self.pairs], self.scales[self.pairs]
        return np.hstack([kept, self.combined(kept[:, self.pairs] * scales + centres)])

    def combined(self, values: NDArray) -> NDArray:
        """From the pairs' values (… × pairs × 2). Equal ones must give exactly 0, or exactly 1."""
        noise = _ROUNDING * (self.scales + np.abs(self.centres))[self.pairs]
        values = np.where(np.abs(values) < noise, 0.0, values)
        first, second = values[..., 0], values[..., 1]
        difference = np.where(np.abs(first - second) < noise.sum(axis=1), 0.0, first - second)
        ratio = first / np.where(second == 0, np.nan, second)
        # Seven digits, so that rounding does not tell equal values apart.
        with np.errstate(over="ignore"):
            return np.where(self.divides, ratio, difference).astype(np.float32)


def _related_pairs(values: NDArray) -> tuple[NDArray, NDArray]:
    """The most closely related pairs of columns, and whether each is in different units."""
    ranks = scipy.stats.rankdata(values, axis=0) - (len(values) + 1) / 2
    ranks /= np.maximum(np.linalg.norm(ranks, axis=0), TINY)
    first, second = np.triu_indices(values.shape[1], 1)
    correlations = (ranks.T @ ranks)[first, second].round(9)
    best = np.argsort(-correlations, kind="stable")[: np.clip(values.shape[1], *_PAIRS)]
    best = best[correlations[best] > _RELATED]
    left, right = values[:, first[best]], values[:, second[best]]
    apart = _spread(left - right) >= _SAME_UNITS * np.minimum(_spread(left), _spread(right))
    return np.column_stack([first[best], second[best]]), apart


def _spread(values: NDArray) -> NDArray:
    """The mean distance from the median, with the largest tenth capped."""
    distances = np.abs(values - np.median(values, axis=0))
    return np.minimum(distances, np.quantile(distances, 0.9, axis=0)).mean(axis=0)
