"""The iteration of robust PCA over blocks of rows: its step size, its precision and its end."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shrinkage._core.arrays import EPS, TINY, Array, precision_of
from shrinkage._core.linalg import eigh, svd, triangular_factor
from shrinkage._core.pursuit_block import Block, Step, Sums, total
from shrinkage._core.resources import parallel_map, parallel_reduce

_RELAXATION = 1.6
_CHECK_EVERY = 25


@dataclass(frozen=True)
class Penalty:
    """λ, μ (infinite unless the noise is unknown) and τ (zero unless it is known)."""

    sparsity: float
    radius: float
    softness: float

    def noise_cost(self, squares: float) -> float:
        """h(Z), given ‖Z‖²."""
        if self.radius < math.inf:
            return self.radius * math.sqrt(squares)
        return squares / (2 * self.softness) if self.softness else 0.0


class Progress(NamedTuple):
    objective: float
    slack: float  # The part of the relative gap that is due to S and the noise.
    motion: float  # The relative length of the step.


class Solver:
    """`spectrum` is σ (descending) and V of the blocks' stacked A; `threshold` is t."""

    spectrum: tuple[Array, Array]

    def __init__(self, blocks: list[Block], penalty: Penalty) -> None:
        self.blocks, self.penalty = blocks, penalty
        self.xp = blocks[0].xp
        self.iterations = 0
        self.softness = penalty.softness
        self._tame_cost = penalty.sparsity * sum(block.tame_size for block in blocks)
        self._sweep(lambda block: None, triangular=False)
        self.threshold = 0.5 * float(self.xp.mean(self.spectrum[0]))

    @property
    def cut(self) -> float:
        return self.penalty.sparsity * self.softness

    def raise_precision(self) -> None:
        if self.blocks[0].A.dtype == self.xp.float32:
            parallel_map(Block.raise_precision, self.blocks)

    def run(self, tol: float, max_iter: int) -> None:
        """Iterate until the gap seems to be within `tol`, or `max_iter` steps are spent."""
        # A bound costs half a step, so it waits until the steps are short enough to promise one.
        promising, due = 10 * tol, self.iterations + _CHECK_EVERY
        while self.iterations < max_iter:
            check = self.iterations >= min(due, max_iter - 1)
            progress = self._step(tol, check)
            if check:
                gap = 1 - self.lower_bound(exact=False)[0] / progress.objective
                if (error := max(gap, progress.slack)) <= tol:
                    return
                promising = progress.motion * max(tol / error, 0.1)
                due = self.iterations + _CHECK_EVERY
            elif progress.motion <= promising:
                due = self.iterations

    def _step(self, tol: float, keep_dual: bool) -> Progress:
        xp, penalty, threshold = self.xp, self.penalty, self.threshold
        values, right = self.spectrum
        largest = float(values[0])
        if precision_of(self.blocks[0].A) * largest > tol * threshold:
            self.raise_precision()
        removed = threshold / xp.clip(values, min=threshold)
        P = xp.astype((right * removed) @ right.T, self.blocks[0].A.dtype)
        gain = 1 / (threshold + self.softness)
        step = Step(penalty.sparsity, threshold, _RELAXATION, gain, self.cut)
        parts = parallel_map(lambda block: block.advance(P, step, keep_dual), self.blocks)
        sums = Sums(*np.sum(parts, axis=0).tolist())
        progress = self._progress(sums)
        if penalty.radius < math.inf:
            self.softness = self._softness_within_radius(sums)
        following = max(threshold * self._rebalancing(sums, progress), 1e-12 * largest)
        gain = 1 / (threshold + self.softness)
        # Through a Gram matrix, singular values near t have a relative error of about ε(σ₁/t)².
        triangular = EPS * largest**2 > min(1e-6, tol / 100) * following**2
        self._sweep(lambda b: b.settle(penalty.sparsity, gain, threshold + following), triangular)
        self.threshold, self.iterations = following, self.iterations + 1
        return progress

    def _progress(self, sums: Sums) -> Progress:
        penalty = self.penalty
        nuclear = total(self.xp.clip(self.spectrum[0] - self.threshold, min=0.0))
        noise_cost = penalty.noise_cost(sums.noise)
        cost = penalty.sparsity * sums.spikes + noise_cost
        slack = sums.waste + abs(noise_cost + penalty.softness * sums.size / 2 - sums.match)
        # One wild cell can be most of the objective, and would then let any L pass for optimal.
        scale = nuclear + min(cost, self._tame_cost)
        motion = math.sqrt((sums.primal_move + sums.dual_move) / (sums.size + TINY))
        return Progress(nuclear + cost, slack / scale, motion / (_RELAXATION * self.threshold))

    def _rebalancing(self, sums: Sums, progress: Progress) -> float:
        """The factor for t: a larger t speeds L up and Y down. It tends to 1, so ADMM converges.

        Balancing the two steps' lengths fails on wild cells, and balancing the two errors stalls on
        nearly noiseless data. Their product does neither.
        """
        lengths = math.sqrt((sums.primal_move + EPS**2) / (sums.dual_move + EPS**2))
        errors = (progress.motion + EPS) / (10 * progress.slack + EPS)
        limit = 1 + 15 / (15 + self.iterations)
        return float(min(max((lengths * errors) ** 0.15, 1 / limit), limit))

    def _softness_within_radius(self, sums: Sums) -> float:
        """μ‖Z‖ acts like ‖Z‖²/2τ for the τ that makes ‖Y‖ = μ. This is a Newton step towards it."""
        room = self.penalty.radius**2 - (sums.size - sums.free)
        growth = min(max(math.sqrt(sums.free / room), 0.5), 2.0) if room > 0 else 2.0
        return max(growth * (self.threshold + self.softness) - self.threshold, 0.0)

    def _sweep(self, update: Callable[[Block], None], triangular: bool) -> None:
        """Update each block, and factorise the new A."""
        xp = self.xp

        def summarise(block: Block) -> Array:
            update(block)
            return block.summary(triangular)

        def merge(one: Array, other: Array) -> Array:
            return triangular_factor(xp.concat([one, other])) if triangular else one + other

        summary = parallel_reduce(summarise, merge, self.blocks)
        if triangular:
            self.spectrum = svd(summary)[1:]
        else:
            squares, right = eigh(summary)
            self.spectrum = xp.flip(xp.sqrt(xp.clip(squares, min=0.0))), xp.flip(right, axis=1)

    def lower_bound(self, exact: bool) -> tuple[float, float]:
        """The dual objective at cD, for the kept estimate D, and the c that makes it feasible."""
        product, worth = parallel_reduce(
            lambda block: block.dual_summary(exact),
            lambda one, other: (one[0] + other[0], one[1] + other[1]),
            self.blocks,
        )
        linalg = self.xp.linalg
        size, largest = float(linalg.trace(product)), float(linalg.eigvalsh(product)[-1])
        shrink = 1 / max(1.0, math.sqrt(max(largest, 0.0)), math.sqrt(size) / self.penalty.radius)
        # The margin keeps the point feasible when it is rounded.
        shrink *= 1 - 2 * max(
            precision_of(self.blocks[0].dual), precision_of(self.blocks[0].source)
        )
        return shrink * worth - self.penalty.softness * shrink**2 * size / 2, shrink
