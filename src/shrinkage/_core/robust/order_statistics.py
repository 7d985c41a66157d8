"""Exact medians and deviations of columns that are on a device, or in pieces on a cluster."""

from functools import partial

import numpy as np

from shrinkage._core.base.arrays import Array, Host, like, namespace, on_cluster, on_device, to_host
from shrinkage._core.data.cluster import pieces_of
from shrinkage._core.data.pieces import Pieces
from shrinkage._core.robust.tails import (
    Margins,
    centres_and_steps,
    deviation_by,
    quantile_by,
    sorted_columns,
)

_DIGITS = np.arange(256, dtype=np.uint64)
_INFINITY = int(np.float64(np.inf).view(np.int64))
_STEP_CELLS = 2**20


def medians_on_device(X: Array) -> Host:
    xp = namespace(X)
    gaps = xp.isnan(X)
    ordered = xp.sort(xp.where(gaps, xp.inf, X).T, axis=1, stable=False)

    def pick(ranks: Host) -> Host:
        return to_host(xp.take_along_axis(ordered, like(ranks, X), axis=1))

    return quantile_by(pick, X.shape[0] - to_host(xp.count_nonzero(gaps, axis=0)), 0.5)


def margins_of(X: Array) -> Margins:
    """On a cluster, the steps of a tall table come from evenly spaced rows."""
    if not on_cluster(X):
        return Margins.of(to_host(X) if on_device(X) else X)
    if X.shape[0] < X.shape[1]:
        parts = pieces_of(X.T).map(lambda piece: centres_and_steps(piece[1].T))
        return Margins.around(*map(np.concatenate, zip(*parts, strict=True)))
    columns = pieces_of(X).map(lambda piece: sorted_columns(piece[1])[0]).keep()
    counts = _at_most(columns, np.full((X.shape[1], 1), np.inf))[:, 0]
    median = quantile_by(partial(_at_ranks, columns), counts, 0.5)
    columns = columns.map(lambda part: np.sort(np.abs(part - median[:, None].astype(part.dtype))))
    columns = columns.keep()
    ties = _at_most(columns, np.zeros((X.shape[1], 1)))[:, 0]
    deviation = deviation_by(partial(_at_ranks, columns), counts, ties)
    stride = -(-X.shape[0] // max(_STEP_CELLS // X.shape[1], 1000))
    step = centres_and_steps(to_host(X[::stride]))[2]
    missed = (counts > 0) & ((step == 0) | (step == np.inf))
    return Margins.around(median, deviation, np.where(missed, deviation, step))


def _at_most(columns: Pieces, probes: Host) -> Host:
    """How many of each column's values are no greater than each of its probes."""

    def count(ordered: Host) -> Host:
        pairs = zip(ordered, probes, strict=True)
        return np.array([np.searchsorted(values, own, side="right") for values, own in pairs])

    return columns.reduce(count, np.add)


def _at_ranks(columns: Pieces, ranks: Host) -> Host:
    """Each pass settles another byte of every answer, so there are eight whatever the data."""
    keys = np.zeros(ranks.shape, np.uint64)
    for shift in np.arange(56, -1, -8).astype(np.uint64):
        ends = keys[..., None] + (_DIGITS << shift) + ((np.uint64(1) << shift) - np.uint64(1))
        counts = _at_most(columns, _floats(ends).reshape(len(ranks), -1)).reshape(ends.shape)
        keys += (counts > ranks[..., None]).argmax(axis=-1).astype(np.uint64) << shift
    return _floats(keys)


def _floats(keys: Host) -> Host:
    """The floats in order, numbered so that zero is 2⁶³."""
    signed = np.clip((keys ^ np.uint64(2**63)).view(np.int64), -_INFINITY, _INFINITY)
    return np.sign(signed) * np.abs(signed).view(np.float64)
