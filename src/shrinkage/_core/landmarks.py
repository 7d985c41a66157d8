"""Kernel ridge among the functions spanned by a few landmarks, by conjugate gradients.

With the landmarks' kernel matrix LLᵀ, this is ridge on the features Φ = K(X, landmarks) L⁻ᵀ.
Φ is never formed for all rows: that of a sample preconditions the iterations and bounds the gap.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy.linalg

from shrinkage._core.arrays import (
    EPS,
    TINY,
    Array,
    Host,
    column_squares,
    full,
    like,
    namespace,
    reciprocal,
    row_blocks,
    spans,
    take,
    to_host,
)
from shrinkage._core.certificate import EXACT_FIT, Certificate, certify
from shrinkage._core.folds import Fold
from shrinkage._core.kernel_ridge import KernelProblem
from shrinkage._core.kernels import Anchors, Expansion
from shrinkage._core.linalg import eigh, gram, require_finite
from shrinkage._core.resources import parallel_reduce, spare_numbers
from shrinkage._core.rows import Rows
from shrinkage._errors import InputError

TOLERANCE = 1e-4
_MOST_ITERATIONS = 200
_RESTARTS = 3
# A landmark is dropped if the others explain all but this share of its variance.
_REDUNDANT = 1e-10
_MOST_CACHED = 2**28


def sample_size(count: int, landmarks: int) -> int:
    """A larger sample saves iterations, which is worth more the more rows each one visits."""
    return min(count, int(np.clip(count // 20, 5 * landmarks, 40 * landmarks)))


@dataclass(frozen=True)
class LandmarkBasis:
    """`positions` are the landmarks' rows, and `whitener` is L⁻ᵀ.

    `features` holds Φ for the rows at `sample`, which include the landmarks.
    """

    positions: Host
    anchors: Anchors
    whitener: Array
    sample: Host
    features: Array

    @classmethod
    def of(
        cls, problem: KernelProblem, count: int, rng: np.random.Generator, every_row: bool = False
    ) -> "LandmarkBasis":
        """With `every_row`, the sample is all the rows, in their order."""
        X = problem.rows.X
        drawn = rng.permutation(len(problem.rows))[: sample_size(len(problem.rows), count)]
        sample = np.arange(len(problem.rows)) if every_row else drawn
        matrix = to_host(problem.anchors[drawn[:count]].square())
        require_finite(matrix)
        if matrix.diagonal().min() < 0:
            raise InputError("The kernel is not positive semi-definite.")
        floor = max(_REDUNDANT * matrix.diagonal().max(), TINY)
        factor, pivots, rank, _ = scipy.linalg.lapack.dpstrf(matrix.T, tol=floor, overwrite_a=True)
        upper = np.triu(factor[:rank, :rank]) if rank else np.ones((1, 1))
        whitener = like(scipy.linalg.lapack.dtrtri(upper)[0], X)
        positions = drawn[pivots[: len(upper)] - 1]
        anchors = problem.anchors[positions]
        features = anchors.matrix(take(X, sample))
        for tile in reversed(spans(len(upper), 512)):  # In place, skipping the triangle's zeros.
            features[:, tile] = features[:, : tile.stop] @ whitener[: tile.stop, tile]
        return cls(positions, anchors, whitener, sample, features)

    def unexplained(self) -> float:
        """The mean variance that the landmarks miss, for a kernel whose diagonal is 1."""
        squares = namespace(self.features).sum(column_squares(self.features))
        return 1 - float(squares) / len(self.sample)


@dataclass(frozen=True)
class LandmarkFit:
    """`residuals` (n × (1 + folds) × t): of the fit to all rows, then of each fold's fit."""

    expansion: Expansion
    residuals: Array
    certificate: Certificate


class _Equations:
    """The normal equations of every fold and target at once, one column for each.

    A column's unknowns are the weights of the centred features, then the intercept.
    """

    def __init__(
        self, rows: Rows, basis: LandmarkBasis, alpha: Host, folds: Sequence[Fold]
    ) -> None:
        xp = self.xp = namespace(rows.Y)
        self.rows, self.basis, self.fits = rows, basis, 1 + len(folds)
        trains = np.zeros((len(rows), self.fits), bool)
        trains[:, 0] = True
        for column, fold in enumerate(folds, 1):
            trains[fold.training_rows(len(rows)), column] = True
        self.weights = like(trains * to_host(rows.all_weights)[:, None], rows.Y)
        self.y_mean = rows.centre(rows.Y)[1]

        sampled = replace(rows, X=rows.Y)[basis.sample]
        centred, self.mean = sampled.centre(basis.features)
        values, self.vectors = eigh(gram(centred.dense()))
        self.values = xp.clip(values, min=0.0)[:, None]
        self.sample_weight = sampled.total_weight
        targets, weakest = rows.Y.shape[1], max(1e3 * EPS * float(xp.max(self.values)), TINY**0.25)
        self.alpha = like(np.tile(np.maximum(alpha, weakest), self.fits), rows.Y)
        self.scale = like(np.repeat(to_host(xp.sum(self.weights, axis=0)), targets), rows.Y)
        self.scale /= self.sample_weight

        width = len(basis.anchors)
        self.blocks = row_blocks(len(rows), width, fewest=min(max(64, rows.X.shape[1]), 512))
        cached = min(min(_MOST_CACHED, spare_numbers() // 4) // width, len(rows))
        self.cache = basis.anchors.matrix(rows.X[:cached, :]) if 2 * cached > len(rows) else None

    def _kernel(self, block: slice) -> Array:
        if self.cache is not None and block.stop <= self.cache.shape[0]:
            return self.cache[block, :]
        return self.basis.anchors.block(self.rows.X, block)

    def expansion(self, unknowns: Array) -> tuple[Array, Array]:
        """Coefficients of the landmarks' kernel functions, and intercepts for the centred Y."""
        weights = unknowns[:-1, :]
        return self.basis.whitener @ weights, unknowns[-1, :] - self.mean @ weights

    def descent(self, unknowns: Array, with_targets: bool, residuals: Array | None = None) -> Array:
        """Minus half the objective's gradient; without the targets, its linear part alone."""
        xp, (coef, intercept) = self.xp, self.expansion(unknowns)

        def sums(block: slice) -> Array:
            values = self._kernel(block)
            errors = -xp.reshape(values @ coef + intercept, (values.shape[0], self.fits, -1))
            if with_targets:
                errors += (self.rows.Y[block, :] - self.y_mean)[:, None, :]
            if residuals is not None:
                residuals[block, ...] = errors
            pulls = xp.reshape(errors * self.weights[block, :, None], (values.shape[0], -1))
            return xp.concat([pulls.T @ values, xp.sum(pulls, axis=0)[:, None]], axis=1)

        if callable(self.basis.anchors.kernel.function):  # It need not be thread-safe.
            totals = sum(map(sums, self.blocks[1:]), sums(self.blocks[0]))
        else:
            totals = parallel_reduce(sums, xp.add, self.blocks)
        level = totals[:, -1]
        along = (totals[:, :-1] @ self.basis.whitener).T - self.mean[:, None] * level
        along -= self.alpha * unknowns[:-1, :]
        return xp.concat([along, level[None, :] * float(self.rows.intercept)])

    def precondition(self, descent: Array) -> tuple[Array, Array]:
        """A step towards the optimum, and a bound on how far above it each objective is.

        The sample's equations are part of the whole, so solving with them unscaled gives the
        value of a dual point: the residuals, corrected on the sample alone.
        """
        xp, along = self.xp, self.vectors.T @ descent[:-1, :]
        level = descent[-1:, :] / self.sample_weight
        step = self.vectors @ (along / (self.scale * self.values + self.alpha))
        excess = (
            xp.sum(along**2 / (self.values + self.alpha), axis=0) + (level * descent[-1:, :])[0, :]
        )
        return xp.concat([step, level / self.scale]), excess


def fit_landmarks(
    rows: Rows, basis: LandmarkBasis, alpha: Host, folds: Sequence[Fold]
) -> LandmarkFit:
    """Fit all the rows and, in the same passes over them, the training rows of each fold."""
    equations, xp = _Equations(rows, basis, alpha, folds), namespace(rows.Y)
    targets, baselines = rows.Y.shape[1], to_host(column_squares(rows.centre(rows.Y)[0].dense()))
    unknowns = full((len(basis.anchors) + 1, equations.fits * targets), 0, rows.Y)
    residuals = full((len(rows), equations.fits, targets), 0, rows.Y)
    descent, objectives, iterations = equations.descent(unknowns, True), baselines, 0
    # The iterations' running gradient drifts, which matters when the fit is nearly exact.
    for _ in range(_RESTARTS):
        allowed = _MOST_ITERATIONS - iterations
        change, steps = _conjugate_gradients(equations, descent, objectives, baselines, allowed)
        unknowns, iterations = unknowns + change, iterations + steps
        descent = equations.descent(unknowns, True, residuals)
        penalties = equations.alpha * column_squares(unknowns[:-1, :])
        objectives = to_host(rows.all_weights @ residuals[:, 0, :] ** 2 + penalties[:targets])
        objective = float(objectives.sum())
        bound = objective - float(xp.sum(equations.precondition(descent)[1][:targets]))
        certificate = certify(objective, bound, float(baselines.sum()), TOLERANCE, iterations)
        if certificate.converged:
            break
    coef, intercept = equations.expansion(unknowns[:, :targets])
    return LandmarkFit(
        Expansion(basis.anchors, coef, intercept + equations.y_mean),
        residuals,
        replace(certificate, problem=f"{len(basis.anchors):,} landmarks"),
    )


def _conjugate_gradients(
    equations: _Equations, descent: Array, objectives: Host, baselines: Host, most_steps: int
) -> tuple[Array, int]:
    """The change in the unknowns that brings each target within tolerance, and the steps taken."""
    xp, targets = equations.xp, len(objectives)
    direction, excess = equations.precondition(descent)
    energy, change = xp.sum(descent * direction, axis=0), xp.zeros_like(descent)
    for steps in range(most_steps):
        allowed = TOLERANCE / 2 * np.maximum(objectives, EXACT_FIT * baselines)
        # The folds need no proof, so for them the step's own estimate of the excess will do.
        estimates = to_host(energy).reshape(-1, targets)
        if np.all(to_host(excess)[:targets] <= allowed) and np.all(estimates <= 10 * allowed):
            return change, steps
        response = equations.descent(direction, with_targets=False)
        curvature = -xp.sum(direction * response, axis=0)
        length = energy * reciprocal(curvature, curvature > 0)
        change, descent = change + length * direction, descent + length * response
        objectives = objectives - to_host(length * energy)[:targets]
        step, excess = equations.precondition(descent)
        previous, energy = energy, xp.sum(descent * step, axis=0)
        direction = step + direction * energy * reciprocal(previous, previous > 0)
    return change, most_steps
