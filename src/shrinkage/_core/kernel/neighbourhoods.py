"""Exact kernel fits on overlapping neighbourhoods, each answering for its own cell."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shrinkage._core.base.arrays import Array, Host, full, namespace, take, to_host
from shrinkage._core.base.certificate import Certificate, worst
from shrinkage._core.data.folds import Fold
from shrinkage._core.data.rows import Rows
from shrinkage._core.kernel.kernel_ridge import fit_kernel_ridge
from shrinkage._core.kernel.kernels import Anchors, Kernel
from shrinkage._core.kernel.partition import Partition
from shrinkage._core.kernel.problem import KernelProblem
from shrinkage._core.linear.selection import Request


def in_row_order(pieces: Sequence[Array], positions: Sequence[Host]) -> Array:
    """One array from pieces that hold the rows at `positions`."""
    return take(namespace(pieces[0]).concat(pieces), np.argsort(np.concatenate(positions)))


@dataclass(frozen=True)
class Patches:
    """For each cell, the dual coefficients (cells × size × t) of its neighbourhood's anchors."""

    anchors: Anchors
    partition: Partition
    duals: Array

    def predict(self, X: Array) -> Array:
        routes = self.partition.route(to_host(self.anchors.kernel.prepare(X)))

        def piece(route: tuple[int, Host]) -> Array:
            cell, positions = route
            anchors = self.anchors[self.partition.members[cell]]
            return anchors.expand(take(X, positions), self.duals[cell, ...])

        return in_row_order(self.anchors.kernel.map(piece, routes), [rows for _, rows in routes])


class _Sides:
    """Which rows each fold holds out and trains on, quick to look up for a few rows at a time."""

    def __init__(self, folds: Sequence[Fold], count: int) -> None:
        self.tests, self.trains = np.zeros((2, count, len(folds)), bool)
        for column, fold in enumerate(folds):
            self.tests[fold.test, column] = self.trains[fold.training_rows(count), column] = True

    def within(self, rows: Host) -> dict[int, Fold]:
        """The folds that have both sides among the rows, by their numbers."""
        folds = map(Fold.marked, self.tests[rows].T, self.trains[rows].T)
        return {number: fold for number, fold in enumerate(folds) if fold}


def fit_patches(
    problem: KernelProblem,
    cells: tuple[Partition, Host],
    residuals: Array,
    alpha: Host,
    folds: Sequence[Fold],
    one_at_a_time: bool,
) -> tuple[Patches, Array, Certificate]:
    """Fit what an earlier model left: `residuals` (n × (1 + folds) × t), as `LandmarkFit` has them.

    Also gives what then remains of each fold's residuals (n × folds × t), on the fold's own rows.
    Those are held out together, or `one_at_a_time`, which loses fewer of their neighbours.
    """
    (tree, cores), rows, xp = cells, problem.rows, namespace(residuals)
    _, fits, targets = residuals.shape
    sides = None if one_at_a_time else _Sides(folds, len(rows))

    def fit_cell(cell: int) -> tuple[Array, Array, Certificate]:
        members, own = tree.members[cell], int(cores[cell])
        left, weights = take(residuals, members), rows.weights
        matrix = problem.anchors[members].square()
        weights = None if weights is None else take(weights, members)
        part = Rows(matrix, xp.reshape(left, (len(members), -1)), weights, intercept=False)
        inside = {} if sides is None else sides.within(members)
        request = Request(np.tile(alpha, fits), folds=list(inside.values()))
        fit = fit_kernel_ridge(KernelProblem.of(part, Kernel("precomputed")), request)
        held = fit.choice.held_out
        if one_at_a_time and held is not None:
            left = xp.reshape(held.residuals, left.shape)
        start, remaining = 0, [left[:, column, :] for column in range(1, fits)]
        for column, fold in inside.items():
            assert held is not None
            found = xp.reshape(held.residuals, (-1, fits, targets))[:, 1 + column, :]
            spread = np.zeros(len(members), int)
            spread[fold.test] = start + np.arange(len(fold.test))
            remaining[column], start = take(found, spread), start + len(fold.test)
        kept = (
            xp.stack(remaining, axis=1)[:own, ...]
            if remaining
            else full((own, 0, targets), 0, left)
        )
        return xp.asarray(fit.dual[:, :targets], copy=True), kept, fit.certificate

    duals, remaining, proofs = zip(
        *problem.anchors.kernel.map(fit_cell, range(len(cores))), strict=True
    )
    positions = [members[:own] for members, own in zip(tree.members, cores, strict=True)]
    proof = worst(proofs)
    return (
        Patches(problem.anchors, tree, xp.stack(duals)),
        in_row_order(remaining, positions),
        proof,
    )
