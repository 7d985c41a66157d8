"""The directions that robust PCA reports. Each set is columns × rank."""

import math

import numpy as np

from shrinkage._core.arrays import Host, as_float64
from shrinkage._core.cleaning_fit import Cleaning
from shrinkage._core.completion import LowRank
from shrinkage._core.linalg import svd
from shrinkage._core.pca import signs
from shrinkage._core.pursuit import Split

# Along a direction that the dual nearly admits, L can be several times the gap from the optimum.
_FLATNESS = 5


def exact_directions(split: Split, centred: bool) -> Host:
    """L's own, orthonormal, less the weakest, whose total the duality gap cannot tell from zero.

    Medians lie off the rows' subspace, so after centring by them L's mean is not a direction.
    """
    values, right = as_float64(split.values), as_float64(split.components.T)
    if centred and len(values):
        left = as_float64(split.low_rank @ split.components.T)
        matrix = LowRank.of_product(left - left.mean(axis=0), right)
        values, right = matrix.values, matrix.right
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


def orthonormal_rows(directions: Host, spare: Host, already: bool) -> Host:
    """At least one, taken from `spare` if need be, each with its largest entry positive."""
    if not directions.shape[1]:
        directions = spare[:1].T if len(spare) else np.eye(len(directions), 1)
    directions = as_float64(directions)
    rows = (directions if already else svd(directions)[0]).T
    return rows * signs(rows)[:, None]
