"""The directions that robust PCA reports. Each set is columns × rank."""

import math

import numpy as np

from shrinkage._core.base.arrays import Array, Host, as_float64, on_cluster, to_host
from shrinkage._core.base.linalg import signs, svd
from shrinkage._core.data.cluster import pieces_of
from shrinkage._core.data.rows import unlabelled
from shrinkage._core.data.summaries import Triangle
from shrinkage._core.robust.cleaning_fit import Cleaning
from shrinkage._core.robust.pursuit import Split

# Along a direction that the dual nearly admits, L can be several times the gap from the optimum.
_FLATNESS = 5


def exact_directions(split: Split, centred: bool) -> Host:
    """L's own, orthonormal, less the weakest, whose total the duality gap cannot tell from zero.

    Medians lie off the rows' subspace, so after centring by them L's mean is not a direction.
    """
    values, right = (as_float64(to_host(part)) for part in (split.values, split.components.T))
    if centred and len(values):
        axes = to_host(split.components.T) if on_cluster(split.components) else split.components.T

        def summary(piece: tuple[int, Array]) -> Triangle:
            return Triangle.of(unlabelled(as_float64(piece[1] @ axes), None))

        root = pieces_of(split.low_rank).reduce(summary, Triangle.merge).root
        _, values, turn = svd(to_host(root))
        right = right @ turn
    doubt = _FLATNESS * max(split.certificate.gap, 1e-6) * split.certificate.objective
    kept = np.cumsum(values[::-1])[::-1] > doubt
    return right[:, kept]


def with_origin(cleaning: Cleaning, rows: int) -> Host:
    """The directions of uncentred rows: their mean is one more, unless noise explains it."""
    model, deviation = cleaning.cleaner.cell_model, cleaning.cleaner.margins.deviation
    whiten = 1 / (np.sqrt(model.noise) * deviation)
    both = np.column_stack([cleaning.directions, cleaning.origin])
    _, values, turn = svd(both * whiten[:, None])
    edge = 1 + math.sqrt(len(whiten) / rows)
    rank = max(cleaning.directions.shape[1], int(np.count_nonzero(values > edge)))
    return both @ turn[:, :rank]


def orthonormal_rows(directions: Host, spare: Array, already: bool) -> Host:
    """At least one, taken from `spare` if need be, each with its largest entry positive."""
    if not directions.shape[1]:
        directions = to_host(spare[:1, :]).T if spare.shape[0] else np.eye(len(directions), 1)
    directions = as_float64(directions)
    rows = (directions if already else svd(directions)[0]).T
    return rows * signs(rows)[:, None]
