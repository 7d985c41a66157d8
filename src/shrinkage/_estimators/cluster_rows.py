"""From Dask arrays of inputs, targets and weights to scattered rows, and back to each row."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.utils import check_array

from shrinkage._core.base.arrays import Array, Host, on_cluster
from shrinkage._core.data.cluster import OnCluster, by_rows, in_chunks, pieces_of
from shrinkage._core.data.pieces import Pieces
from shrinkage._core.data.rows import Rows
from shrinkage._core.data.scattered import Piece, Scattered
from shrinkage._errors import InputError
from shrinkage._estimators import settings
from shrinkage._estimators.placement import FLOATS, as_dask_array, fetched

# A chunk's targets and weights to its columns Y and final weights.
Encode = Callable[[Any, Host | None], tuple[Host, Host | None]]


def beside(X: Array, name: str, values: Any) -> Array:
    """Values for each row, from anywhere, in the chunks of X."""
    if values is None:
        return None
    if isinstance(values, Real):
        import dask.array as da

        return as_dask_array(da.full(X.shape[0], values, chunks=X.chunks[:1]))
    values = by_rows(as_dask_array(values)) if on_cluster(values) else np.asarray(fetched(values))
    if values.shape[:1] != X.shape[:1] or values.ndim > (2 if name == "y" else 1):
        raise InputError(f"{name} has shape {values.shape}, but there are {X.shape[0]} rows.")
    return in_chunks(values, X.chunks[0])


def no_columns(X: Array) -> Array:
    """Targets for rows that have none, which can be visited without reading X."""
    import dask.array as da

    return as_dask_array(da.zeros((X.shape[0], 0), chunks=(X.chunks[0], (0,))))


def _numbers(y: Host, weights: Host | None) -> tuple[Host, Host | None]:
    Y = check_array(y, ensure_2d=False, dtype=np.float64, ensure_min_features=0, input_name="y")
    return (Y[:, None] if Y.ndim == 1 else Y), weights


def weight_by_label(y: Array, weights: Array) -> tuple[Host, Host]:
    """The distinct labels, and the total weight of each, in a pass over those alone."""

    def totals(labels: Host, weights: Host | None) -> tuple[Host, Host]:
        distinct, which = np.unique(labels, return_inverse=True)
        return distinct, np.bincount(which, weights).astype(float)

    def of_piece(piece: tuple[int, Host, Host | None]) -> tuple[Host, Host]:
        if pd.isna(piece[1]).any():
            raise InputError("y has a missing label. Drop the rows that have none.")
        labels = check_array(piece[1], ensure_2d=False, dtype=None, input_name="y")
        return totals(labels, settings.row_weights(piece[2], len(labels)))

    return pieces_of(y, weights).reduce(
        of_piece, lambda a, b: totals(*map(np.concatenate, zip(a, b, strict=True)))
    )


@dataclass(frozen=True)
class ClusterRows:
    """`rows` are those of positive weight, and `everything` is `Rows` for each chunk of X."""

    rows: Scattered
    everything: OnCluster
    targets: int
    heaviest: float
    dtype: Any

    @classmethod
    def of(
        cls, X: Array, y: Array, weights: Array, intercept: bool, encode: Encode = _numbers
    ) -> Self:
        """y may have no columns."""
        example, weighed = encode(np.zeros((1, *y.shape[1:]), y.dtype), None)
        counts, total, whole, heaviest = X.chunks[0], float(X.shape[0]), True, 1.0
        if weighed is not None or weights is not None:
            census = pieces_of(y, weights).reduce(partial(_census, encode), operator.add)
            counts, totals, wholes, heaviests = zip(*census, strict=True)
            total, whole, heaviest = sum(totals), all(wholes), max(heaviests)
            settings.weighted_positions(np.array(counts))
        everything = pieces_of(X, y, weights).map(partial(_rows, encode, intercept))
        assert isinstance(everything, OnCluster)
        pieces, count = everything.zipped(_kept, np.cumsum([0, *counts[:-1]]).tolist()), sum(counts)
        rows = Scattered(pieces, count, X.shape[1], intercept, total, total if whole else count)
        return cls(rows, everything, example.shape[1], heaviest, X.dtype)

    def kept(self) -> Host:
        """The positions of `rows`."""
        if len(self.rows) == sum(self.everything.counts):
            return np.arange(len(self.rows))
        return np.flatnonzero(np.concatenate(list(self.everything.map(_counts))))

    def each_row(self, results: Pieces, unweighted: Callable[[Rows], Host] | None = None) -> Array:
        """The pieces' results as a lazy array like Y. Rows of weight 0 get `unweighted`, or 0."""
        assert isinstance(results, OnCluster)
        restored = self.everything.zipped(partial(_restored, unweighted), results.tasks())
        return restored.stacked(partial(np.asarray, dtype=self.dtype), (self.targets,), self.dtype)


def _census(encode: Encode, piece: tuple[Any, ...]) -> list[tuple[int, float, bool, float]]:
    _, y, given = piece
    weights = encode(y, settings.row_weights(given, len(y)))[1]
    assert weights is not None
    return [(int(np.count_nonzero(weights)), weights.sum(), not (weights % 1).any(), weights.max())]


def _rows(encode: Encode, intercept: bool, piece: tuple[Any, ...]) -> Rows:
    _, X, y, weights = piece
    X = check_array(X, accept_sparse="csr", dtype=FLOATS, input_name="X")
    Y, weights = encode(y, settings.row_weights(weights, X.shape[0]))
    return Rows(X, Y, weights, intercept)


def _counts(rows: Rows) -> Host:
    return rows.all_weights > 0


def _kept(rows: Rows, start: int) -> Piece | None:
    if rows.weights is None or rows.weights.all():
        return Piece(rows, start)
    return Piece(rows[np.flatnonzero(rows.weights)], start) if rows.weights.any() else None


def _restored(unweighted: Callable[[Rows], Host] | None, rows: Rows, result: Host | None) -> Host:
    if result is not None and len(result) == len(rows):
        return result
    whole = unweighted(rows) if unweighted else np.zeros_like(rows.Y)
    if result is not None:
        whole[rows.all_weights > 0] = result
    return whole
