"""The group-ℓ1 problem of a ReLU layer: ½‖Σ ±D_pZu − y‖² + α Σ‖u‖, with (2D_p − I)Zu ≥ 0.

Each pattern p gives two groups, one for each sign. A group's pull is the length of the projection
of ±ZᵀD_pV/α on its cone. Adding any non-negative mix of the cone's wall normals gives a vector at
least that long, so the last mix found for each group screens it, and proves V feasible.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from shrinkage._core.base.arrays import EPS, TINY, Host, row_squares
from shrinkage._core.base.certificate import relative_gap
from shrinkage._core.base.resources import require_memory
from shrinkage._core.penalised.lengths import FEWEST_ENTRANTS, Standing
from shrinkage._core.relu.cone_ridge import Face, non_negative_fit, push_into_cone, ridge_in_cones

_PINNED = 1e-7
_SWEEPS = 8
_BATCH = 3 * FEWEST_ENTRANTS


@dataclass(frozen=True)
class Design:
    """Z (n × d), the roots of the rows' weights, and whether the output has a bias."""

    Z: Host
    roots: Host
    intercept: bool

    def centred(self, weighted: Host) -> Host:
        """What the bias leaves of weighted values, whose last axis is the rows."""
        if not self.intercept:
            return weighted
        return (
            weighted - (weighted @ self.roots / (self.roots @ self.roots))[..., None] * self.roots
        )


@dataclass(frozen=True)
class _Point:
    """The ridge fit at some `lengths`. `units` holds u for each of the `active` groups.

    It is solved for u/`scales`, from `columns`. `pulls` holds the projections found so far.
    """

    lengths: Host
    active: Host
    units: Host
    residual: Host
    value: float
    products: Host
    pulls: dict[int, Host]
    columns: Host
    scales: Host
    face: Face | None


def _best_multiples(products: Host, pushes: Host) -> Host:
    along = np.maximum(-np.einsum("ij,ij->i", products, pushes), 0)
    return pushes * (along / np.maximum(row_squares(pushes), TINY))[:, None]


class ConeProblem:
    """Group p has the pattern p and a positive output, and group p + len(patterns) a negative."""

    def __init__(self, design: Design, patterns: Host, target: Host) -> None:
        """`target` is weighted and centred."""
        self.design, self.patterns, self.target = design, patterns, target
        self.count, Z = 2 * len(patterns), design.Z
        self._masks, self._weighted = patterns.astype(float), design.roots[:, None] * Z
        self._sides = np.tile(2 * patterns.astype(np.int8) - 1, (2, 1))
        self._normals = np.ascontiguousarray(Z.T / np.linalg.norm(Z, axis=1))
        # What earlier fits and projections learnt about each group: any values are valid.
        self._pushes = np.zeros((self.count, Z.shape[1]))
        self._walls: dict[int, Host] = defaultdict(lambda: np.zeros(0, int))
        self._built = np.zeros(0, int), np.zeros((0, len(Z))), np.zeros((0, 0))

    def signs(self, groups: Host) -> Host:
        return np.where(groups < len(self.patterns), 1.0, -1.0)

    def strongest(self) -> float:
        products, best = self._products(self.target), 0.0
        bounds = np.sqrt(row_squares(products))
        for group in np.argsort(-bounds):
            if bounds[group] <= best:
                break
            best = max(best, float(np.linalg.norm(self._project(group, products[group]))))
        return best

    def fit(self, alpha: float, lengths: Host) -> _Point:
        active, width = np.flatnonzero(lengths), self.design.Z.shape[1]
        columns, gram = self._columns(active)
        scales = np.repeat(np.sqrt(lengths[active] / alpha), width)
        amounts, residual, face = np.zeros(0), self.target, None
        if len(active):
            walls = [self._walls[group] for group in active.tolist()]
            blocks = np.repeat(np.arange(len(active)), [len(rows) for rows in walls])
            system = gram * scales * scales[:, None] + np.eye(len(scales))
            right, guess = scales * (columns @ self.target), (blocks, np.concatenate(walls))
            sides = self._sides[active]
            found, pushes, face = ridge_in_cones(system, right, self.design.Z, sides, *guess)
            # A step of refinement wins back what the Gram matrix lost.
            amounts = found.ravel()
            slopes = scales * (columns @ (self.target - (scales * amounts) @ columns))
            amounts = amounts + face.solve(slopes + pushes.ravel() - amounts)
            residual = self.design.centred(self.target - (scales * amounts) @ columns)
            self._pushes[active] = pushes
            self._walls.update(
                {g: face.rows[face.blocks == k] for k, g in enumerate(active.tolist())}
            )
        units, products = (scales * amounts).reshape(-1, width), self._products(residual) / alpha
        pulls = dict(zip(active, units / lengths[active, None], strict=True))
        # A group that is pinned at its cone's tip has no use for a length.
        lengths = lengths.copy()
        lengths[[group for group in active if pulls[group] @ pulls[group] < _PINNED**2]] = 0
        value = (residual @ residual + amounts @ amounts + alpha * lengths.sum()) / 2
        return _Point(
            lengths, active, units, residual, value, products, pulls, columns, scales, face
        )

    def assess(self, alpha: float, point: _Point) -> Standing:
        norms, pulls = np.zeros(self.count), np.zeros(self.count)
        norms[point.active] = np.sqrt(row_squares(point.units))
        pulls[point.active] = [np.linalg.norm(point.pulls[group]) for group in point.active]
        bounds = self._bounds(point.products, point.lengths == 0)
        loose = bounds[point.active] > np.maximum(pulls[point.active], 1) + 1e-10
        for group in point.active[loose]:
            bounds[group] = np.linalg.norm(self._project(group, point.products[group]))
        suspects = np.flatnonzero((bounds > 1) & (point.lengths == 0))
        seen, entrants = [point.pulls[group] for group in point.active], 0
        # Once enough groups are known to enter, the others' bounds can stay loose.
        for tried, group in enumerate(suspects[np.argsort(-bounds[suspects])]):
            if tried >= _BATCH and entrants >= FEWEST_ENTRANTS:
                break
            pull = self._pull(point, group)
            bounds[group] = np.sqrt(pull @ pull)
            # Neighbouring cones share faces, and so offer the same unit many times over.
            if bounds[group] > 1 and not (seen and row_squares(seen - pull).min() < 1e-20):
                pulls[group], entrants = bounds[group], entrants + 1
                seen.append(pull)
        dual = point.residual / max(float(bounds.max()), 1.0)
        objective = point.residual @ point.residual / 2 + alpha * norms.sum()
        bound, baseline = dual @ (self.target - dual / 2), self.target @ self.target / 2
        gap = relative_gap(float(objective), float(bound), float(baseline))
        return Standing(norms, pulls, dual, gap)

    def hessian(self, point: _Point, working: Host) -> Host:
        """Fᵀ(I + BBᵀ)⁻¹F, for the pulls' outputs F and the scaled columns B on their faces."""
        pulls = np.array([self._pull(point, group) for group in working])
        outputs = self._masks[working % len(self.patterns)] * (pulls @ self._weighted.T)
        outputs = self.design.centred(self.signs(working)[:, None] * outputs)
        amounts = np.zeros((0, len(working)))
        if point.face is not None:
            amounts = point.face.solve(point.scales[:, None] * (point.columns @ outputs.T))
            outputs -= (amounts.T * point.scales) @ point.columns
        return outputs @ outputs.T + amounts.T @ amounts

    def step(self, hessian: Host, descent: Host, now: Host) -> Host:
        """Solved exactly, as neighbouring cones are too alike to guess which of them drop out."""
        lower, failed = lapack.dpotrf(hessian, lower=True)
        if failed:
            return now
        return non_negative_fit(lower.T, now @ lower + lapack.dtrtrs(lower, descent, lower=True)[0])

    def falls(self, alpha: float, point: _Point, moved: _Point) -> bool:
        if abs(moved.value - point.value) > 1e6 * EPS * point.value:
            return moved.value < point.value
        # The difference is lost in rounding, but the step is short enough to judge by its slopes.
        change = moved.lengths - point.lengths
        groups = np.flatnonzero(change)
        overlap = [self._pull(point, group) @ self._pull(moved, group) for group in groups.tolist()]
        return bool(change[groups] @ (1 - np.array(overlap)) < -1e2 * EPS**2 * point.lengths.sum())

    def _products(self, residual: Host) -> Host:
        """±ZᵀD_pV, for each group."""
        products = self._masks @ (residual[:, None] * self._weighted)
        return np.vstack([products, -products])

    def _bounds(self, products: Host, idle: Host) -> Host:
        """No pull is longer than this: each product, with the best multiple of its last push.

        Where that is above 1, `idle` groups push against their worst wall a few times, all at once.
        """
        self._pushes = _best_multiples(products, self._pushes)
        bounds = np.sqrt(row_squares(products + self._pushes))
        for _ in range(_SWEEPS):
            if len(groups := np.flatnonzero(idle & (bounds > 1))) < FEWEST_ENTRANTS:
                break
            sides, pushes = self._sides[groups], self._pushes[groups]
            heights = (products[groups] + pushes) @ self._normals
            heights *= sides
            worst = np.arange(len(groups)), heights.argmin(axis=1)
            depths = np.maximum(-heights[worst], 0) * sides[worst]
            pushes += depths[:, None] * self._normals.T[worst[1]]
            self._pushes[groups] = pushes = _best_multiples(products[groups], pushes)
            bounds[groups] = np.sqrt(row_squares(products[groups] + pushes))
        return bounds

    def _pull(self, point: _Point, group: int) -> Host:
        if group not in point.pulls:
            point.pulls[group] = self._project(group, point.products[group])
        return point.pulls[group]

    def _project(self, group: int, product: Host) -> Host:
        sides, guess = self._sides[group], self._walls[group]
        push, self._walls[group] = push_into_cone(product, self._normals, sides, guess)
        self._pushes[group] = push
        return product + push

    def _columns(self, groups: Host) -> tuple[Host, Host]:
        """The rows of (±D_pZ)ᵀ, weighted and centred, and their Gram matrix."""
        (built, columns, gram), (count, width) = self._built, self.design.Z.shape
        if np.array_equal(built, groups):
            return columns, gram
        if np.isin(groups, built).all():
            kept = np.repeat(np.isin(built, groups), width)
            columns, gram = columns[kept], gram[kept][:, kept]
        else:
            size = len(groups) * width
            if size * (count + size) > 1e7:
                job = f"Fitting {len(groups):,} hidden units to {count:,} rows"
                require_memory(4 * size * (count + 2 * size), job, "Use a smaller n_patterns.")
            masks = self.signs(groups)[:, None] * self._masks[groups % len(self.patterns)]
            columns = self.design.centred((masks[:, None] * self._weighted.T).reshape(-1, count))
            gram = columns @ columns.T
        self._built = groups, columns, gram
        return columns, gram
