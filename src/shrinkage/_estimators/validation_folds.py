"""From `cv`, `groups` and `time` to the folds that tuning holds out."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import GroupKFold, check_cv

from shrinkage._core.base.arrays import Host, to_host
from shrinkage._core.data.copies import copy_labels
from shrinkage._core.data.folds import Fold, few_folds, random_folds, restrict
from shrinkage._core.data.rows import Rows
from shrinkage._errors import InputError
from shrinkage._estimators import settings

_TIME_FOLDS = 5
# A smaller share of copies changes no choice, and holding out single rows is faster.
_FEW_COPIES = 0.01


def per_row(name: str, values: Any, count: int) -> Host:
    """One value for each row, coded as whole numbers from 0 in sorted order."""
    array = to_host(values)
    if array.shape != (count,):
        raise InputError(f"{name} needs one value per row ({count}), but has shape {array.shape}.")
    codes = pd.factorize(array, sort=True)[0]
    if (gaps := int((codes < 0).sum())) > 0:
        raise InputError(f"{name} is missing for {gaps} of the rows. Fill it in or drop them.")
    return codes


def copies_among(rows: Rows) -> Host | None:
    """A label that each row shares with its copies, in no order. None if there are few."""
    labels = copy_labels(rows.X, rows.Y)
    if labels is None or not 2 < labels.max() + 1 < (1 - _FEW_COPIES) * len(labels):
        return None
    return np.random.default_rng(0).permutation(labels.max() + 1)[labels]


def folds_for(
    rows: Rows, cv: Any, y: Any, groups: Any, kept: Host, classifier: bool
) -> list[Fold] | None:
    """`make_folds`, with each of the kept `rows` on the same side as its copies.

    Splits that the caller listed stay as they are.
    """
    folds = make_folds(cv, y, groups, kept, classifier)
    if groups is not None or isinstance(cv, Iterable) or (labels := copies_among(rows)) is None:
        return folds
    if folds is None:
        return _each_group(labels)
    originals = np.unique(labels, return_index=True)[1][labels]
    sides = ((fold.test, fold.training_rows(len(rows))) for fold in folds)
    marked = (Fold.marked(*(np.isin(originals, side) for side in both)) for both in sides)
    return list(filter(None, marked)) or folds


def _each_group(codes: Host) -> list[Fold]:
    order = np.argsort(codes, kind="stable")
    return [Fold(test) for test in np.split(order, np.cumsum(np.bincount(codes))[:-1])]


def make_folds(cv: Any, y: Any, groups: Any, kept: Host, classifier: bool) -> list[Fold] | None:
    """Folds over the rows at positions `kept`, or None for leave-one-out.

    A splitter sees all the rows, so that explicit positions mean what the caller meant.
    """
    count = len(y)
    if cv is None and groups is None:
        return None
    codes = None if groups is None else per_row("groups", groups, count)
    if codes is not None and len(np.unique(codes[kept])) < 2:
        raise InputError("groups has a single value. Holding groups out needs at least two.")
    if cv is None:
        assert codes is not None
        folds = _each_group(codes)
    else:
        grouped = codes is not None and isinstance(cv, Integral)
        splitter = GroupKFold(cv) if grouped else check_cv(cv, y, classifier=classifier)
        splits = splitter.split(np.empty((count, 1)), y, codes)
        folds = [_fold(train, test, count) for train, test in splits]
    if not (folds := restrict(folds, kept, count)):
        raise InputError("cv gives no split with rows on both sides.")
    return folds


def search_folds(
    rows: Rows | None, cv: Any, groups: Any, kept: Host, y: Host, random_state: Any
) -> list[Fold]:
    """`cv`'s folds, else a few of whole groups, else five drawn at random.

    The `rows` are given if they are in memory.
    """
    if isinstance(cv, Integral) and not 2 <= int(cv) <= len(y):
        raise InputError(f"cv must be from 2 to n_samples={len(y)} folds, not {cv}.")
    asked = cv, y, groups, kept, False
    if (folds := make_folds(*asked) if rows is None else folds_for(rows, *asked)) is None:
        return random_folds(len(kept), settings.seed(random_state))
    return few_folds(folds) if cv is None else folds


def _fold(train: Any, test: Any, count: int) -> Fold:
    try:
        train, test = np.arange(count)[train], np.arange(count)[test]
    except IndexError as error:
        raise InputError(f"cv must give positions among the {count} rows: {error}") from None
    partition = (np.bincount(np.r_[train, test], minlength=count) == 1).all()
    return Fold(test, None if partition else train)


def period_starts(moments: Host, slices: int | None = None) -> Host:
    """Never the first moment, which has nothing before it."""
    ordered = np.sort(moments)
    places = np.linspace(len(ordered) / 2, len(ordered), (slices or _TIME_FOLDS) + 1)[:-1]
    second = ordered[ordered > ordered[0]].min(initial=ordered[-1] + 1)
    return np.unique(np.maximum(ordered[places.astype(int)], second))


def time_folds(moments: Host, groups: Host | None, slices: int | None = None) -> list[Fold]:
    """Successive slices of the later half of the rows, each predicted from what came before.

    Rows of one moment stay together. With groups, a row's own group is never trained on either.
    """
    starts, folds = period_starts(moments, slices), []
    for start, stop in zip(starts, [*starts[1:], np.inf], strict=True):
        past, present = moments < start, (moments >= start) & (moments < stop)
        if groups is None:
            sides = [(past, present)]
        else:
            names = np.unique(groups[present])
            halves = [np.isin(groups, names[first::2]) for first in (0, 1)]
            sides = [(past & ~half, present & half) for half in halves]
        folds += [
            Fold(np.flatnonzero(test), np.flatnonzero(train))
            for train, test in sides
            if train.any() and test.any()
        ]
    if not folds:
        raise InputError("time leaves no rows with earlier ones to learn from. Check its values.")
    return folds
