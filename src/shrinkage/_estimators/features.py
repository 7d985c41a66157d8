"""How one column of numbers, dates or text becomes numeric features."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd

from shrinkage._cells.text import fold
from shrinkage._core.base.arrays import Host
from shrinkage._core.table.level_effects import History

MOST_CATEGORIES = 200
# With more categories than this, each is also described by its rows' targets.
MANY_CATEGORIES = 20
# Beside such a description, only this many need an indicator of their own.
_MOST_INDICATORS = 60
_MOST_WORDS = 60
# Each cycle's period, and the span of data, in days, from which it can be told from a trend.
_CYCLES = {"day": (1.0, 2.0), "week": (7.0, 21.0), "year": (365.2425, 540.0)}


def numeric(values: pd.Series) -> Host:
    """Numbers as they are, and dates as days since 1970."""
    array = values.to_numpy()
    if array.dtype.kind == "M":
        return (array - np.datetime64("1970-01-01")) / np.timedelta64(1, "D")
    return array.astype(np.float64, copy=False)


@dataclass(frozen=True)
class Quantity:
    """A number or a date: its value and, where they help, its cycles and a gap mark."""

    fill: float
    marks_gaps: bool
    cycles: tuple[str, ...] = ()

    @classmethod
    def of(cls, values: pd.Series) -> "Quantity":
        numbers = numeric(values)
        present = np.sort(numbers[~np.isnan(numbers)])
        fill, marks_gaps = float(present[len(present) // 2]), len(present) < len(numbers)
        if values.dtype.kind == "M":
            return cls(fill, marks_gaps, cycles=_cycles(present))
        return cls(fill, marks_gaps)

    def parts(self) -> list[list[str]]:
        """The features' name endings, in groups that share one scale."""
        parts = [[""]]
        parts += [
            [f" (time of {cycle}, {wave})" for wave in ("sine", "cosine")] for cycle in self.cycles
        ]
        return parts + [[" (missing)"]] * self.marks_gaps

    def features(self, values: pd.Series) -> Host:
        numbers = numeric(values)
        gaps = np.isnan(numbers)
        numbers = np.where(gaps, self.fill, numbers)
        features = [numbers]
        for cycle in self.cycles:
            angle = 2 * np.pi * (numbers / _CYCLES[cycle][0] % 1)
            features += [np.sin(angle) * ~gaps, np.cos(angle) * ~gaps]
        return np.column_stack(features + [gaps] * self.marks_gaps)


def _cycles(days: Host) -> tuple[str, ...]:
    def visible(period: float, span: float) -> bool:
        phases = np.unique(np.round(days / period % 1 * 48) % 48)
        return bool(days[-1] - days[0] >= span and len(phases) > 1 + (period > 7))

    return tuple(name for name, (period, span) in _CYCLES.items() if visible(period, span))


def _keys(values: pd.Series) -> tuple[Host, list[str]]:
    """Each row's position in a list of matching keys, in which a gap is the last, empty one."""
    codes, distinct = pd.factorize(values)
    return codes, [*map(fold, distinct), ""]


@dataclass(frozen=True)
class Categories:
    """One feature for each common category. A rare or unseen one sets none of them."""

    levels: tuple[str, ...]
    complete: bool

    @classmethod
    def of(cls, values: pd.Series, most: int = MOST_CATEGORIES) -> "Categories":
        counts = sorted(values.fillna("").value_counts().items(), key=lambda c: (-c[1], fold(c[0])))
        # In a handful of rows even a single example is worth having.
        fewest = 1 if len(counts) <= 10 else 2
        levels = [level for level, count in counts[:most] if count >= fewest]
        return cls(tuple(sorted(levels, key=fold)), len(levels) == len(counts))

    def parts(self) -> list[list[str]]:
        return [[f" = {level}" if level else " (missing)" for level in self.levels]]

    def features(self, values: pd.Series) -> Host:
        codes, keys = _keys(values)
        levels = {fold(level): position for position, level in enumerate(self.levels)}
        positions = np.array([levels.get(key, -1) for key in keys])[codes]
        return positions[:, None] == np.arange(len(self.levels))

    def unseen(self, values: pd.Series) -> Host:
        """Rows whose category training never showed, as far as that is known."""
        return self.complete & values.notna().to_numpy() & ~self.features(values).any(axis=1)


@dataclass(frozen=True)
class ManyCategories:
    """Indicators of the commonest categories and, for all of them, their effects on the targets.

    `effects` has a row for each of `keys`, then one for an unseen category.
    """

    commonest: Categories
    keys: tuple[str, ...]
    effects: Host

    @classmethod
    def of(cls, values: pd.Series, history: History) -> tuple["ManyCategories", Host]:
        """Also the training rows' features, in which no row sees its own target."""
        codes, keys = _keys(values)
        distinct, positions = np.unique(np.array(keys, object), return_inverse=True)
        effects, own = history.effects(positions[codes], len(distinct))
        commonest = Categories.of(values, _MOST_INDICATORS)
        features = np.hstack([commonest.features(values), own])
        return cls(commonest, tuple(distinct), effects), features

    def parts(self) -> list[list[str]]:
        names = [[f" (effect {k})"] for k in range(1, self.effects.shape[1])]
        return [*self.commonest.parts(), *names, [" (frequency)"]]

    def _positions(self, values: pd.Series) -> Host:
        codes, keys = _keys(values)
        return pd.Index(self.keys, object).get_indexer(pd.Index(keys, object))[codes]

    def features(self, values: pd.Series) -> Host:
        return np.hstack([self.commonest.features(values), self.effects[self._positions(values)]])

    def unseen(self, values: pd.Series) -> Host:
        """As for `Categories`: where training had lone examples, a new one is no surprise."""
        repeated = not np.any(self.effects[:-1, -1] == np.log(2))
        return repeated & (self._positions(values) < 0)


def _words(key: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]{2,}", key))


@dataclass(frozen=True)
class Words:
    """Free text: one feature for each of the words that best divide the rows."""

    words: tuple[str, ...]

    @classmethod
    def of(cls, values: pd.Series) -> "Words":
        codes, keys = _keys(values)
        counts = Counter(word for code in codes for word in _words(keys[code]))
        balance = {word: min(count, len(codes) - count) for word, count in counts.items()}
        ranked = sorted((w for w in balance if balance[w] >= 5), key=lambda w: (-balance[w], w))
        return cls(tuple(ranked[:_MOST_WORDS]))

    def parts(self) -> list[list[str]]:
        return [[f" (has the word {word})"] for word in self.words]

    def features(self, values: pd.Series) -> Host:
        codes, keys = _keys(values)
        found = [[word in words for word in self.words] for words in map(_words, keys)]
        return np.array(found)[codes]


Encoding = Quantity | Categories | ManyCategories | Words
