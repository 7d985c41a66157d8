"""The encodings that turn one column of numbers, dates or text into numeric features.

Each has `of`, which fits it, `features`, which applies it, and `parts`, which names the features.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from shrinkage._data.folds import Fold
from shrinkage._parsing.text import case_matters, cell_text, match_key
from shrinkage._utils.arrays import TINY

# Rules of thumb that trade detail for the number of features: the most categories that get an
# indicator, alone and beside a target encoding, and the most words that get one.
MOST_CATEGORIES, _MOST_INDICATORS, _MOST_WORDS = 200, 60, 60
# A rule of thumb: above this many categories, indicators are too sparse, and target encoding helps.
MANY_CATEGORIES = 20
# Rules of thumb that bound the features: the principal components of the targets that a category
# is encoded by, and those that are kept for free text.
_CATEGORY_COMPONENTS, _MOST_TARGET_COMPONENTS = 4, 20
# Rule of thumb: with this many folds, out-of-fold scores are nearly as good as those of new rows.
_FOLDS = 6
# Rules of thumb that bound its estimated smoothing: the overall mean counts as this many rows.
_PRIOR_ROWS = (1.0, 100.0)
# A rule of thumb: a word must be in this many rows, and absent from as many, to teach anything.
_FEWEST_WORD_ROWS = 5
_YES, _NO = ("1", "true", "yes"), ("0", "false", "no")
# In days: each cycle's period, and the span (1.5 to 3 periods) that tells it from a trend.
_CYCLES = {"day": (1.0, 2.0), "week": (7.0, 21.0), "year": (365.2425, 540.0)}
# People follow daylight saving time and the sun does not, so the daily cycle may come twice.
_LOCAL_DAY = "local day"


def group_sums(labels: NDArray, values: NDArray, count: int = 0) -> NDArray:
    """The sum of the rows of `values` that have each label, for at least `count` labels."""
    return np.column_stack([np.bincount(labels, column, count) for column in values.T])


def _earlier_sums(labels: NDArray, stages: NDArray, values: NDArray) -> NDArray:
    """For each row, the sum of the values of the rows with its label and an earlier stage."""
    keys = labels.astype(np.int64) * (stages.max() + 1) + stages
    order = np.argsort(keys)
    totals = np.vstack([np.zeros(values.shape[1]), values[order].cumsum(axis=0)])
    return (
        totals[np.searchsorted(keys[order], keys)]
        - totals[np.searchsorted(keys[order], keys - stages)]
    )


@dataclass(frozen=True)
class TargetEncoder:
    """Ordered target encoding: a category's feature is the smoothed mean of its rows' `targets`.

    A training row sees only the rows of an earlier one of the `stages`, outside its own group.
    Seeing all the other rows would leak its target, as the difference from the category's mean.
    """

    targets: NDArray
    weights: NDArray
    stages: NDArray
    groups: NDArray | None
    in_time: bool = False

    @classmethod
    def of(
        cls,
        Y: NDArray,
        weights: NDArray | None,
        folds: Sequence[Fold] | None,
        time_steps: NDArray | None,
        groups: NDArray | None,
        seed: int,
    ) -> "TargetEncoder":
        weights = np.ones(len(Y)) if weights is None else weights / weights.mean()
        centred = Y - np.average(Y, axis=0, weights=weights)
        variances, axes = np.linalg.eigh(centred.T @ centred)
        kept = np.clip(np.sum(variances > 1e-9 * variances[-1]), 1, _MOST_TARGET_COMPONENTS)
        axes = axes[:, -kept:]
        axes *= np.sign(np.arange(1, len(axes) + 1) ** 0.5 @ axes)
        rng = np.random.default_rng(seed)
        stages = rng.permutation(len(Y)) if time_steps is None else time_steps.copy()
        labels = np.full(len(Y), len(folds or []))
        for label, held in enumerate(folds or []):
            labels[held.test] = label
            if time_steps is not None:  # A period is forecast from its start.
                assert held.train is not None
                stages[held.test] = time_steps[held.train].max() + 1
        if time_steps is None and groups is None and folds:
            groups = np.where(labels < len(folds), labels, len(folds) + np.arange(len(Y)))
        return cls(centred @ axes, weights, stages, groups, time_steps is not None)

    def folds(self) -> tuple[NDArray, NDArray]:
        """For a model that must be refitted: the rows that train each fold, and each row's fold.

        In time, a row's fold trains on earlier rows, and the first fold on none.
        """
        if self.in_time:
            starts = np.unique(np.quantile(self.stages, np.arange(_FOLDS) / _FOLDS, method="lower"))
            return self.stages[:, None] < starts, np.searchsorted(starts, self.stages, "right") - 1
        units = self.stages if self.groups is None else np.unique_inverse(self.groups)[1]
        return units[:, None] % _FOLDS != np.arange(_FOLDS), units % _FOLDS

    def encode(self, labels: NDArray, count: int) -> tuple[NDArray, NDArray]:
        """Smoothed mean targets beside log(1 + frequency), twice over.

        First for each of `count` categories and an unseen one, and then for each training row.
        """
        targets = self.targets[:, -_CATEGORY_COMPONENTS:]
        values = self.weights[:, None] * np.column_stack([targets, np.ones(len(labels))])
        totals = group_sums(labels, values, count + 1)
        earlier = _earlier_sums(labels, self.stages, values)
        if self.groups is not None:
            keys = labels * (self.groups.max() + 1) + self.groups
            pairs = np.unique(keys, return_inverse=True)[1]
            earlier -= _earlier_sums(pairs, self.stages, values)
        prior = self._prior_rows(labels, targets, totals)
        sizes = np.log(1 + np.bincount(labels, minlength=count + 1))
        table, own = (sums[:, :-1] / (sums[:, -1:] + prior) for sums in (totals, earlier))
        return np.column_stack([table, sizes]), np.column_stack([own, sizes[labels]])

    def _prior_rows(self, labels: NDArray, targets: NDArray, totals: NDArray) -> float:
        """The variance within categories over that between them, from an analysis of variance."""
        sizes = totals[:, -1]
        means, present = totals[:, :-1] / np.maximum(sizes, TINY)[:, None], np.count_nonzero(sizes)
        within = self.weights @ np.sum((targets - means[labels]) ** 2, axis=1)
        within /= max(len(labels) - present, 1)
        between = (sizes @ np.sum(means**2, axis=1) - (present - 1) * within) / len(labels)
        return float(np.clip(within / max(between, 1e-12), *_PRIOR_ROWS))


def numeric(values: pd.Series) -> NDArray:
    """Numbers as they are, and dates as days since 1970."""
    zoned = isinstance(values.dtype, pd.DatetimeTZDtype)
    array = (values.dt.tz_convert(None) if zoned else values).to_numpy()
    if array.dtype.kind == "M":
        return days_since_1970(array)
    return array.astype(np.float64, copy=False)


def days_since_1970(dates: NDArray) -> NDArray:
    return (dates - np.datetime64("1970-01-01")) / np.timedelta64(1, "D")


@dataclass(frozen=True)
class NumericEncoding:
    """A number or a date: its value and, where they help, its cycles and a missing indicator.

    A missing value takes the `fill`, which is the median.
    """

    fill: float
    missing_indicator: bool
    cycles: tuple[str, ...] = ()

    @classmethod
    def of(cls, values: pd.Series) -> "NumericEncoding":
        numbers = numeric(values)
        present = np.sort(numbers[~np.isnan(numbers)])
        fill, missing_indicator = float(present[len(present) // 2]), len(present) < len(numbers)
        if values.dtype.kind == "M":
            cycles, ahead = _cycles(present), _local_time(values) - numbers
            changes = "day" in cycles and np.nanmax(ahead) - np.nanmin(ahead) > 0.01
            return cls(fill, missing_indicator, cycles + (_LOCAL_DAY,) * bool(changes))
        return cls(fill, missing_indicator)

    def parts(self) -> list[list[str]]:
        """The features' name endings, in groups that share one scale."""
        parts = [[""]]
        parts += [
            [f" (time of {cycle}, {wave})" for wave in ("sine", "cosine")] for cycle in self.cycles
        ]
        return parts + [[" (missing)"]] * self.missing_indicator

    def features(self, values: pd.Series) -> NDArray:
        numbers = numeric(values)
        local = _local_time(values) if _LOCAL_DAY in self.cycles else numbers
        return self.of_numbers(numbers, local)

    def of_numbers(self, numbers: NDArray, local: NDArray) -> NDArray:
        """Dates are in days, both in UTC and in `local` time."""
        missing = np.isnan(numbers)
        if not (self.cycles or self.missing_indicator or missing.any()):
            return numbers[:, None]
        numbers = np.where(missing, self.fill, numbers)
        features = [numbers]
        for cycle in self.cycles:
            turns = np.nan_to_num(local) if cycle == _LOCAL_DAY else numbers / _CYCLES[cycle][0]
            angle = 2 * np.pi * (turns % 1)
            features += [np.sin(angle) * ~missing, np.cos(angle) * ~missing]
        return np.column_stack(features + [missing] * self.missing_indicator)


def _local_time(dates: pd.Series) -> NDArray:
    return numeric(dates.dt.tz_localize(None))


def _cycles(days: NDArray) -> tuple[str, ...]:
    def visible(period: float, span: float) -> bool:
        phases = np.unique(np.round(days / period % 1 * 48) % 48)
        return bool(days[-1] - days[0] >= span and len(phases) > 1 + (period > 7))

    return tuple(name for name, (period, span) in _CYCLES.items() if visible(period, span))


def as_text(values: pd.Series) -> pd.Series:
    """Categories, which may be numbers, with "" for a missing value."""
    codes, distinct = pd.factorize(values)
    return pd.Series(np.array([*map(cell_text, distinct), ""], object)[codes], dtype=object)


def digest(text: str, cased: bool = False) -> str:
    """What a model file holds in place of a category or a word: enough to recognise it again."""
    key = match_key(text, cased).encode(errors="surrogatepass")
    return hashlib.blake2b(key, digest_size=8).hexdigest() if key else ""


def matching_keys(values: pd.Series, cased: bool = False) -> tuple[NDArray, list[str]]:
    """Each row's position in a list of keys to match by. The last, empty one is for missing."""
    codes, distinct = pd.factorize(values)
    return codes, [*(match_key(cell_text(value), cased) for value in distinct), ""]


def _other_spellings(key: str) -> list[str]:
    """What a program may have made of a category on its way: True is 1, and 01 is 1."""
    if key == "-0":
        return ["0"]
    for same in _YES, _NO:
        if key in same:
            return [*same, *_other_spellings(same[0].zfill(2))]
    whole = re.fullmatch(r"0*(\d+)(\.0*)?", key)
    return [whole[1].zfill(width) for width in range(1, 13)] if whole else []


def _matches(keys: Sequence[str], known: Mapping[str, int], hashed: bool, cased: bool) -> list[int]:
    """Each key's position among the `known` levels, which are keys or their digests, or −1."""

    def position(key: str) -> int:
        return known.get(digest(key, cased) if hashed else key, -1)

    found = list(map(position, keys))
    # Where both spellings occur, as 01 and 1 may, they are two categories.
    taken = set(found)
    for j, key in enumerate(keys):
        if found[j] < 0:
            others = (at for at in map(position, _other_spellings(key)) if at not in taken)
            found[j] = next(others, -1)
    return found


def _recognised(
    digests: Iterable[str], texts: Iterable[str], cased: bool = False
) -> tuple[str, ...]:
    known = {digest(text, cased): text for text in texts}
    return tuple(known.get(own, own and f"#{own[:6]}") for own in digests)


@dataclass(frozen=True)
class OneHotEncoding:
    """An indicator for each frequent category. An infrequent or unseen one sets none of them.

    The `levels` are `complete` if none was infrequent, and `cased` if some differ in case alone.
    Those of a loaded model are `hashed`.
    """

    levels: tuple[str, ...]
    complete: bool
    hashed: bool = False
    cased: bool = False

    @classmethod
    def of(cls, values: pd.Series, most: int = MOST_CATEGORIES) -> "OneHotEncoding":
        counts = sorted(
            as_text(values).value_counts().items(), key=lambda c: (-c[1], match_key(c[0]))
        )
        # In a handful of rows even a single example is worth having.
        fewest = 1 if len(counts) <= 10 else 2
        levels = [level for level, count in counts[:most] if count >= fewest]
        cased = case_matters([level for level, _ in counts if level])
        complete = len(levels) == len(counts)
        return cls(tuple(sorted(sorted(levels), key=match_key)), complete, cased=cased)

    def parts(self) -> list[list[str]]:
        return [[f" = {level}" if level else " (missing)" for level in self.levels]]

    def named(self, values: pd.Series) -> "OneHotEncoding":
        """With the names of the levels that occur among the values."""
        if not self.hashed:
            return self
        levels = _recognised(self.levels, as_text(values).unique(), self.cased)
        return replace(self, levels=levels, hashed=False)

    @cached_property
    def _known(self) -> dict[str, int]:
        return {match_key(level, self.cased): j for j, level in enumerate(self.levels)}

    def _positions(self, values: pd.Series) -> NDArray:
        codes, keys = matching_keys(values, self.cased)
        return np.array(_matches(keys, self._known, self.hashed, self.cased))[codes]

    def of_text(self, text: str) -> list[float] | None:
        """One category's `features`, or None if it may be unseen. A missing value is ""."""
        indicators = self.indicators_of(text)
        return None if self.complete and text and not any(indicators) else indicators

    def indicators_of(self, text: str) -> list[float]:
        keys, found = [match_key(text, self.cased), ""], [0.0] * len(self.levels)
        if (at := _matches(keys, self._known, self.hashed, self.cased)[0]) >= 0:
            found[at] = 1.0
        return found

    def features(self, values: pd.Series) -> NDArray:
        return self._positions(values)[:, None] == np.arange(len(self.levels))

    def knows(self, values: pd.Series) -> NDArray:
        return values.notna().to_numpy() & (self._positions(values) >= 0)

    def unseen(self, values: pd.Series) -> NDArray:
        """Rows whose category training never showed, as far as that is known."""
        return self.complete & values.notna().to_numpy() & ~self.knows(values)


@dataclass(frozen=True)
class TargetEncoding:
    """Indicators of the most frequent categories, and a target encoding of them all.

    `values` has a row for each of `keys`, then one for an unseen category.
    """

    one_hot: OneHotEncoding
    keys: tuple[str, ...]
    values: NDArray
    hashed: bool = False

    @classmethod
    def of(cls, values: pd.Series, encoder: TargetEncoder) -> tuple["TargetEncoding", NDArray]:
        """Also the training rows' features, in which no row sees its own target."""
        one_hot = OneHotEncoding.of(values, _MOST_INDICATORS)
        codes, keys = matching_keys(values, one_hot.cased)
        distinct, positions = np.unique(np.array(keys, object), return_inverse=True)
        table, training = encoder.encode(positions[codes], len(distinct))
        features = np.hstack([one_hot.features(values), training])
        return cls(one_hot, tuple(distinct), table), features

    def parts(self) -> list[list[str]]:
        names = [[f" (target encoding {k})"] for k in range(1, self.values.shape[1])]
        return [*self.one_hot.parts(), *names, [" (frequency)"]]

    def named(self, values: pd.Series) -> "TargetEncoding":
        return replace(self, one_hot=self.one_hot.named(values))

    @cached_property
    def _known(self) -> dict[str, int]:
        return {key: j for j, key in enumerate(self.keys)}

    def _positions(self, values: pd.Series) -> NDArray:
        codes, keys = matching_keys(values, cased := self.one_hot.cased)
        return np.array(_matches(keys, self._known, self.hashed, cased))[codes]

    def of_text(self, text: str) -> list[float] | None:
        """One category's `features`, or None if it may be unseen. A missing value is ""."""
        keys = [match_key(text, cased := self.one_hot.cased), ""]
        if (at := _matches(keys, self._known, self.hashed, cased)[0]) < 0:
            return None
        return self.one_hot.indicators_of(text) + self.values[at].tolist()

    def features(self, values: pd.Series) -> NDArray:
        return np.hstack([self.one_hot.features(values), self.values[self._positions(values)]])

    def knows(self, values: pd.Series) -> NDArray:
        return values.notna().to_numpy() & (self._positions(values) >= 0)

    def unseen(self, values: pd.Series) -> NDArray:
        """Rows with a new category. If some occurred only once in training, that is no surprise."""
        repeated = not np.any(self.values[:-1, -1] == np.log(2))
        return repeated & (self._positions(values) < 0)


def _words(key: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]{2,}", key))


@dataclass(frozen=True)
class BagOfWords:
    """Free text: an indicator for each of the words that divide the rows most evenly."""

    words: tuple[str, ...]
    hashed: bool = False

    @classmethod
    def of(cls, values: pd.Series) -> "BagOfWords":
        codes, keys = matching_keys(values)
        counts = Counter(word for code in codes for word in _words(keys[code]))
        balance = {word: min(count, len(codes) - count) for word, count in counts.items()}
        useful = (word for word in balance if balance[word] >= _FEWEST_WORD_ROWS)
        ranked = sorted(useful, key=lambda word: (-balance[word], word))
        return cls(tuple(ranked[:_MOST_WORDS]))

    def parts(self) -> list[list[str]]:
        return [[f" (has the word {word})"] for word in self.words]

    def named(self, values: pd.Series) -> "BagOfWords":
        if not self.hashed:
            return self
        return BagOfWords(_recognised(self.words, _words(" ".join(matching_keys(values)[1]))))

    def features(self, values: pd.Series) -> NDArray:
        codes, keys = matching_keys(values)
        present = list(map(_words, keys))
        spelt = {digest(word): word for word in set().union(*present)} if self.hashed else {}
        vocabulary = [spelt.get(word, "") for word in self.words] if self.hashed else self.words
        return np.array([[word in words for word in vocabulary] for words in present])[codes]


Categorical = OneHotEncoding | TargetEncoding
Encoding = NumericEncoding | Categorical | BagOfWords
