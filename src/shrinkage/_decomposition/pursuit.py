"""Principal component pursuit (`pursue`): a matrix as low rank, plus sparse, plus noise.

Minimise ‖L‖_* + λ‖S‖₁ + h(X − L − S) over the observed cells, where h forbids noise, is μ‖·‖, or
is ‖·‖²/2τ. The dual maximises ⟨Y, X⟩ − h*(Y) with σ_max(Y) ≤ 1, |Yᵢⱼ| ≤ λ and Y = 0 where missing.

The method is over-relaxed ADMM with penalty 1/t. Its state is the dual estimate Y and the matrix A
whose singular values are thresholded at t. The threshold removes W = AP, for an n × n matrix P, and
leaves L = A − W. At the solution W = tY. Both are held in blocks of rows, between which only n × n
matrices and a few sums pass.
"""

import copy
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from operator import attrgetter
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from shrinkage._base.certificate import Certificate, certify
from shrinkage._data.cluster import chunked_like, partitions_of
from shrinkage._data.partitions import Merge, Partitions, add_each
from shrinkage._utils.arrays import (
    EPS,
    TINY,
    Array,
    as_float64,
    is_numpy,
    namespace,
    on_cluster,
    precision_of,
    row_blocks,
    take,
    to_numpy,
)
from shrinkage._utils.errors import InputError
from shrinkage._utils.linalg import SMALL_EIGENPROBLEM, eigh, gram, svd, triangular_factor
from shrinkage._utils.resources import keeping_cores, parallel_map, parallel_reduce, require_memory

# Rules of thumb, usual for ADMM: the over-relaxation, and the most steps between checks of the gap.
_RELAXATION, _CHECK_EVERY = 1.6, 25
# Rule of thumb: each repair of the dual point costs a pass, and later ones gain little.
_MAX_REPAIRS = 2
# These were chosen on 30 problems: videos, tables and planted matrices. They are the step along S
# that starts a dual point, the share of the cost of rescaling it that a repair leaves, and the
# weight of the slack in the balance that sets t.
_DUAL_ASCENT, _REPAIR_LOSS, _SLACK_WEIGHT = 0.01, 0.1, 15
# Rules of thumb: the first t over the mean σ, and the steps in which t's freedom to change halves.
_FIRST_THRESHOLD, _ADAPTIVE_STEPS = 1.5, 15
# Two thin products take fewer operations than one square one below a rank of n/2, less overheads.
_THIN_SHARE = 0.4
# Rule of thumb: a cell this many times the upper quartile of the sizes is a gross outlier.
_GROSS = 30
# How far out a gross outlier lies does not change L. Its square must stay below float32's 3e38.
_FLOAT32_LIMIT = 1e15
_EPS32 = float(np.finfo(np.float32).eps)


@dataclass(frozen=True)
class PursuitFit:
    """For m × n data, in its dtype. `sparse` and `dual` are zero in the missing cells.

    `values` are the positive singular values of `low_rank`, descending, and `components` (rank × n)
    its right singular vectors. `dual` is the feasible point that gives the certificate's bound.
    """

    low_rank: Array
    sparse: Array
    dual: Array
    values: Array
    components: Array
    certificate: Certificate


def pursue(
    X: Array,
    observed: Array | None = None,
    *,
    noise: float | None = None,
    sparsity: float | None = None,
    tol: float = 1e-3,
    max_iter: int = 1000,
) -> PursuitFit:
    """Split X (m × n), ignoring the cells where `observed` is False.

    `noise` is its standard deviation σ, giving τ = σ√(2 max(m,n)); 0 for the exact split; or None
    if it is unknown, giving μ = √(min(m,n)/2). `sparsity` is λ, by default 1/√max(m,n). The caller
    warns if the certificate has not converged.
    """
    xp = namespace(X)
    wide = X.shape[0] < X.shape[1]
    tall = X.T if wide else X
    mask = observed.T if wide and observed is not None else observed
    rows, width = tall.shape
    require_memory(
        8 * width**2 if on_cluster(X) else rows * width * (5 + xp.finfo(X.dtype).bits // 16),
        f"Robust PCA of {X.shape[0]:,} × {X.shape[1]:,} cells",
        "Use fewer rows or columns.",
    )
    unit = _working_unit(X if observed is None else xp.where(observed, X, 0.0))
    if unit == 0:
        L, S, Y = (xp.zeros_like(X) for _ in range(3))
        return PursuitFit(L, S, Y, L[0, :0], L[:0, :], certify(0.0, 0.0, 0.0, tol, 0))

    penalty = _PursuitPenalty(
        sparsity=1 / math.sqrt(rows) if sparsity is None else float(sparsity),
        radius=math.sqrt(width / 2) if noise is None else math.inf,
        tau=float(noise or 0) * math.sqrt(2 * rows) / unit,
    )
    quick_steps = is_numpy(X) and width <= SMALL_EIGENPROBLEM
    with keeping_cores(len(_blocks_of(rows, width)) if quick_steps else 1):
        partitions = partitions_of(tall, mask).map(partial(PursuitPartition.of, unit)).keep()
        solver = _ADMM(partitions, penalty, precision_of(X))
        while True:
            solver.run(tol, max_iter)
            split = _solution(solver, X, unit, tol)
            if split.certificate.converged or solver.iterations >= max_iter:
                return split
            solver.raise_precision()


def _working_unit(X: Array) -> float:
    """The largest |Xᵢⱼ|, unless that is a gross outlier."""
    xp = namespace(X)
    largest = max(float(xp.max(X)), -float(xp.min(X)))
    if not math.isfinite(largest):
        raise InputError("Robust PCA needs finite values in the observed cells.")
    sample = np.abs(to_numpy(X[:: -(-X.shape[0] // 128), :: -(-X.shape[1] // 128)]))
    if not sample.any():
        return largest
    return min(largest, _GROSS * float(np.quantile(sample[sample > 0], 0.75)))


@dataclass(frozen=True)
class _PursuitPenalty:
    """λ, μ (infinite unless the noise is unknown) and τ (zero unless it is known)."""

    sparsity: float
    radius: float
    tau: float

    def noise_cost(self, squares: float) -> float:
        """h(Z), given ‖Z‖²."""
        if self.radius < math.inf:
            return self.radius * math.sqrt(squares)
        return squares / (2 * self.tau) if self.tau else 0.0


class _StepScalars(NamedTuple):
    """What a block needs to know for one step."""

    sparsity: float  # λ
    threshold: float  # t
    relaxation: float
    gain: float  # 1/(t + τ), where the noise costs ‖·‖²/2τ.
    noise_bound: float  # λτ: this much of each residual is noise, and the rest is sparse.


class _StepSums(NamedTuple):
    """What a block reports of one step."""

    sparse_l1: float  # ‖S‖₁
    slackness: float  # λ‖S‖₁ − ⟨Y, S⟩
    noise_squares: float  # ‖Z‖², for Z = X − L − S.
    dual_dot_noise: float  # ⟨Y, Z⟩
    dual_squares: float  # ‖Y‖²
    interior: float  # The part of ‖Y‖² in cells where |Y| < λ.
    primal_step: float  # The squared length of the step in the estimate of L.
    dual_step: float  # The same for tY.


def _clip(values: Array, bound: float) -> Array:
    return namespace(values).clip(values, -bound, bound)


def _total(values: Array) -> float:
    xp = namespace(values)
    return float(xp.sum(values, dtype=xp.float64))


def _blocks_of(rows: int, width: int) -> list[slice]:
    """Each block is taller than the n × n summary that it passes on."""
    return row_blocks(rows, width, 2 * width)


class _RowBlock:
    """Rows of a tall X, divided by `unit`: a cell above 1 is then a gross outlier."""

    def __init__(self, source: Array, observed: Array | None, unit: float) -> None:
        self.source, self.unit = source, unit
        self.observed = None if observed is None else self._copy(observed, self.xp.bool)
        self.X = self._copy(_clip(self.exact_rows(), _FLOAT32_LIMIT), self.xp.float32)
        self.A = _clip(self.X, 1.0)
        self.Y, self.dual = self.xp.zeros_like(self.X), self.xp.zeros_like(self.X)
        self.clipped_l1 = _total(self.xp.abs(self.A))

    @property
    def xp(self) -> Any:
        return namespace(self.source)

    def copy(self) -> "_RowBlock":
        """Only A and Y are ever changed in place."""
        duplicate = copy.copy(self)
        duplicate.A, duplicate.Y = self.A.copy(), self.Y.copy()
        return duplicate

    def _copy(self, values: Array, dtype: object) -> Array:
        if is_numpy(values):
            return values.astype(dtype, order="C")
        return self.xp.astype(values, dtype)

    def masked(self, values: Array) -> Array:
        """With 0 in the missing cells."""
        return values if self.observed is None else self.xp.where(self.observed, values, 0.0)

    def exact_rows(self) -> Array:
        """The rows in float64."""
        return self.masked(self._copy(self.source, self.xp.float64)) / self.unit

    def raise_precision(self) -> None:
        self.X, self.A, self.Y = self.exact_rows(), as_float64(self.A), as_float64(self.Y)

    def summary(self, triangular: bool) -> Array:
        """AᵀA, or R of A = QR. In float32 the first singular value would drown the small ones."""
        return (triangular_factor if triangular else gram)(as_float64(self.A))

    def deflated_summary(self, axis: NDArray) -> NDArray:
        """The Gram matrix of [A − a axisᵀ, a], with a = A axis.

        With A's leading axis set apart like this, float32 is often precise enough.
        """
        from shrinkage._decomposition import loops

        return as_float64(gram(loops.deflated(self.A, axis)))

    def begin_step(
        self, removal: Callable[[Array], Array], step: _StepScalars, keep_dual: bool
    ) -> NDArray:
        """The first half of a step. Returns `_StepSums` for the Y that `step.gain` would give."""
        W = removal(self.A)
        if keep_dual:
            # W/t meets the spectral constraint, and is a better start than Y. It loses most by
            # falling short of ±λ where S is large, which a short step along S mends.
            residual = self.X - (self.A - W)
            moved = W + _DUAL_ASCENT * (residual - _clip(residual, step.noise_bound))
            self.dual = self.masked(_clip(moved / step.threshold, step.sparsity))
        if is_numpy(W):
            from shrinkage._decomposition import loops

            numbers = np.array(step, dtype=W.dtype)
            return loops.begin_step(self.X, self.observed, self.A, self.Y, W, numbers)
        xp = self.xp
        residual = self.masked(self.X - (self.A - W))
        noise_part = _clip(residual, step.noise_bound)
        change = step.relaxation * (W - step.threshold * self.Y)
        self.A = self.A - 2 * step.threshold * self.Y - change
        unclipped = self.masked(step.gain * (self.X - self.A))
        Y = _clip(unclipped, step.sparsity)
        shift = step.threshold * (Y - self.Y)
        sparse_l1 = xp.abs(residual - noise_part)
        slackness = (step.sparsity - xp.sign(residual) * Y) * sparse_l1
        interior = xp.where(unclipped == Y, Y * Y, 0.0)
        terms = [sparse_l1, slackness, noise_part**2, Y * noise_part, Y * Y, interior]
        terms += [(shift - change) ** 2, shift**2]
        return to_numpy(xp.stack([xp.sum(term, dtype=xp.float64) for term in terms]))

    def finish_step(self, sparsity: float, gain: float, both_thresholds: float) -> None:
        """The second half of a step. `both_thresholds` is this step's t plus the next one's."""
        if is_numpy(self.A):
            from shrinkage._decomposition import loops

            numbers = np.array([sparsity, gain, both_thresholds], dtype=self.A.dtype)
            loops.finish_step(self.X, self.observed, self.A, self.Y, numbers)
        else:
            self.Y = self.masked(_clip(gain * (self.X - self.A), sparsity))
            self.A = self.A + both_thresholds * self.Y

    def trim_dual(self, axes: Array, excess: Array, sparsity: float) -> None:
        """Take the share `excess` off the kept dual estimate along each of the orthonormal axes."""
        axes, excess = (self.xp.astype(part, self.dual.dtype) for part in (axes, excess))
        self.dual = self.masked(_clip(self.dual - (self.dual @ axes * excess) @ axes.T, sparsity))

    def dual_summary(self, exact: bool) -> tuple[Array, float]:
        """DᵀD and ⟨D, X⟩ for the kept dual estimate D."""
        D, X = (as_float64(self.dual), self.exact_rows()) if exact else (self.dual, self.X)
        return as_float64(gram(D)), _total(D * X)


class PursuitPartition:
    """The blocks of one partition of the rows."""

    def __init__(self, blocks: list[_RowBlock]) -> None:
        self.blocks = blocks

    @classmethod
    def of(cls, unit: float, partition: tuple[int, Array, Array | None]) -> Self:
        _, X, observed = partition

        def block(span: slice) -> _RowBlock:
            mask = None if observed is None else take(observed, span)
            return _RowBlock(take(X, span), mask, unit)

        return cls(parallel_map(block, _blocks_of(*X.shape)))

    def copy(self) -> "PursuitPartition":
        return PursuitPartition([block.copy() for block in self.blocks])

    def reduce(self, function: Callable[[_RowBlock], Any], merge: Merge) -> Any:
        return parallel_reduce(function, merge, self.blocks)

    def __sizeof__(self) -> int:
        """A cluster's workers decide by this what to move to disk."""
        return sum(block.source.nbytes + 4 * block.A.nbytes for block in self.blocks)


class _StepProgress(NamedTuple):
    objective: float
    slack: float  # The part of the relative gap that is due to S and the noise.
    step_length: float  # The relative length of the step.


class _ADMM:
    """The iteration. `spectrum` is σ (descending) and V of the stacked A, and `threshold` is t.

    The functions sent to the blocks may be pickled, so none of them refers to the solver.
    """

    spectrum: tuple[Array, Array]

    def __init__(self, partitions: Partitions, penalty: _PursuitPenalty, precision: float) -> None:
        """`precision` is that of the data."""
        self.partitions, self.penalty = partitions, penalty
        self._data_precision, self._precision, self._dual_precision = precision, _EPS32, _EPS32
        self.iterations = 0
        self.tau = penalty.tau
        self._clipped_cost = penalty.sparsity * self._visit(lambda b: b.clipped_l1, operator.add)
        self._sweep(None, triangular=False)
        self.xp = namespace(self.spectrum[0])
        self.threshold = _FIRST_THRESHOLD * float(self.xp.mean(self.spectrum[0]))

    @property
    def noise_bound(self) -> float:
        return self.penalty.sparsity * self.tau

    def _visit(self, function: Callable[[_RowBlock], Any], merge: Merge) -> Any:
        return self.partitions.reduce(
            partial(PursuitPartition.reduce, function=function, merge=merge), merge
        )

    def _update(
        self, function: Callable[[_RowBlock], Any], merge: Merge = lambda a, b: None
    ) -> Any:
        return self.partitions.update(
            partial(PursuitPartition.reduce, function=function, merge=merge), merge
        )

    def raise_precision(self) -> None:
        if self._precision == _EPS32:
            self._update(_RowBlock.raise_precision)
            self._precision = EPS

    def run(self, tol: float, max_iter: int) -> None:
        """Iterate until the duality gap seems to be within `tol`, or `max_iter` steps are spent."""
        # A bound costs half a step, so it waits until the steps are short enough to promise one.
        short_step, due = 10 * tol, self.iterations + _CHECK_EVERY
        while self.iterations < max_iter:
            check = self.iterations >= min(due, max_iter - 1)
            progress = self._step(tol, check)
            if check:
                gap = self._gap(progress.objective, tol)
                if (error := max(gap, progress.slack)) <= tol:
                    break
                short_step = progress.step_length * max(math.sqrt(tol / error), 0.1)
                due = self.iterations + _CHECK_EVERY
            elif progress.step_length <= short_step:
                due = self.iterations
        if self._deflated:  # The answer and its certificate need the spectrum in full precision.
            self._sweep(None, triangular=False)

    def _gap(self, objective: float, tol: float) -> float:
        """The duality gap of the kept dual estimate, repaired first if that could meet `tol`.

        Only a few of its singular values exceed 1. Cutting those loses less than scaling them all.
        If `tol` is out of reach, this is the gap that a repair would be likely to leave.
        """
        for repairs in range(_MAX_REPAIRS + 1):
            product, linear_term = self._dual_summary(exact=False)
            squares, right = eigh(product)
            gap = 1 - self._bound(squares, linear_term)[0] / objective
            at_best = 1 - self._bound(self.xp.clip(squares, max=1.0), linear_term)[0] / objective
            likely = at_best + _REPAIR_LOSS * (gap - at_best)
            if gap <= tol or repairs == _MAX_REPAIRS:
                break
            if likely > tol:
                return likely
            first = squares.shape[0] - int(self.xp.count_nonzero(squares > 1))
            # Clipping the cells again undoes part of the cut, so the cut is made 20% deeper.
            excess = 1.2 * (1 - 1 / self.xp.sqrt(squares[first:]))
            trim = partial(_RowBlock.trim_dual, axes=right[:, first:], excess=excess)
            self._update(partial(trim, sparsity=self.penalty.sparsity))
        return gap

    def _step(self, tol: float, keep_dual: bool) -> _StepProgress:
        penalty, threshold = self.penalty, self.threshold
        largest = float(self.spectrum[0][0])
        if self._precision * largest > tol * threshold:
            self.raise_precision()
        removal = self._removal()
        gain = 1 / (threshold + self.tau)
        step = _StepScalars(penalty.sparsity, threshold, _RELAXATION, gain, self.noise_bound)
        totals = self._update(lambda block: block.begin_step(removal, step, keep_dual), np.add)
        sums = _StepSums(*totals.tolist())
        if keep_dual:
            self._dual_precision = self._precision
        progress = self._progress(sums)
        if penalty.radius < math.inf:
            self.tau = self._tau_within_radius(sums)
        next_threshold = max(threshold * self._rebalancing(sums, progress), 1e-12 * largest)
        gain = 1 / (threshold + self.tau)
        # Through a Gram matrix, singular values near t have a relative error of about ε(σ₁/t)².
        triangular = EPS * largest**2 > min(1e-6, tol / 100) * next_threshold**2

        def finish_step(block: _RowBlock) -> None:
            block.finish_step(penalty.sparsity, gain, threshold + next_threshold)

        if not triangular and self._can_deflate(tol * next_threshold**2):
            self._sweep_deflated(finish_step)
        else:
            self._sweep(finish_step, triangular)
        self.threshold, self.iterations = next_threshold, self.iterations + 1
        return progress

    def _removal(self) -> Callable[[Array], Array]:
        """A ↦ AP. While the rank is low, it is cheaper to form L from two thin factors."""
        xp, (values, right) = self.xp, self.spectrum
        dtype = xp.float32 if self._precision == _EPS32 else xp.float64
        removed = self.threshold / xp.clip(values, min=self.threshold)
        rank = int(xp.count_nonzero(values > self.threshold))
        if rank > _THIN_SHARE * values.shape[0]:
            P = xp.astype((right * removed) @ right.T, dtype)
            return lambda A: A @ P
        axes = xp.astype(right[:, :rank], dtype)
        back = xp.astype((right[:, :rank] * (removed[:rank] - 1)).T, dtype)

        def removal(A: Array) -> Array:
            W = (A @ axes) @ back
            W += A
            return W

        return removal

    def _progress(self, sums: _StepSums) -> _StepProgress:
        penalty = self.penalty
        nuclear = _total(self.xp.clip(self.spectrum[0] - self.threshold, min=0.0))
        noise_cost = penalty.noise_cost(sums.noise_squares)
        cost = penalty.sparsity * sums.sparse_l1 + noise_cost
        noise_slack = noise_cost + penalty.tau * sums.dual_squares / 2 - sums.dual_dot_noise
        slack = sums.slackness + abs(noise_slack)
        # One gross outlier can be most of the objective, and would let any L pass for optimal.
        scale = nuclear + min(cost, self._clipped_cost)
        length = math.sqrt((sums.primal_step + sums.dual_step) / (sums.dual_squares + TINY))
        return _StepProgress(nuclear + cost, slack / scale, length / (_RELAXATION * self.threshold))

    def _rebalancing(self, sums: _StepSums, progress: _StepProgress) -> float:
        """The factor for t: a larger t speeds L up and Y down. It tends to 1, so ADMM converges.

        Balancing the two steps' lengths fails on gross outliers, and balancing the two errors
        stalls on nearly noiseless data. Their product does neither.
        """
        lengths = math.sqrt((sums.primal_step + EPS**2) / (sums.dual_step + EPS**2))
        errors = (progress.step_length + EPS) / (_SLACK_WEIGHT * progress.slack + EPS)
        limit = 1 + _ADAPTIVE_STEPS / (_ADAPTIVE_STEPS + self.iterations)
        return float(min(max((lengths * errors) ** 0.2, 1 / limit), limit))

    def _tau_within_radius(self, sums: _StepSums) -> float:
        """μ‖Z‖ acts like ‖Z‖²/2τ for the τ that makes ‖Y‖ = μ. This is a Newton step towards it."""
        room = self.penalty.radius**2 - (sums.dual_squares - sums.interior)
        growth = min(max(math.sqrt(sums.interior / room), 0.5), 2.0) if room > 0 else 2.0
        return max(growth * (self.threshold + self.tau) - self.threshold, 0.0)

    def _sweep(self, update: Callable[[_RowBlock], None] | None, triangular: bool) -> None:
        """Update each block, and factorise the new A."""
        self._deflated = False

        def summarise(block: _RowBlock) -> Array:
            if update:
                update(block)
            return block.summary(triangular)

        def merge(one: Array, other: Array) -> Array:
            if triangular:
                return triangular_factor(namespace(one).concat([one, other]))
            return one + other

        summary = (self._update if update else self._visit)(summarise, merge)
        if triangular:
            self.spectrum = svd(summary)[1:]
        else:
            self._factorise(summary)

    def _can_deflate(self, allowed: float) -> bool:
        """Whether float32 gives σ² to within `allowed`, once the leading axis is set apart."""
        values = self.spectrum[0]
        if not is_numpy(values) or self._precision != _EPS32 or values.shape[0] < 2:
            return False
        return _EPS32 * float(values[1]) ** 2 < allowed

    def _sweep_deflated(self, update: Callable[[_RowBlock], None]) -> None:
        """`_sweep` with the products in float32, which takes half as long."""
        axis, self._deflated = self.spectrum[1][:, 0].astype(np.float32), True

        def summarise(block: _RowBlock) -> Array:
            update(block)
            return block.deflated_summary(axis)

        restore = np.vstack([np.eye(len(axis)), axis])
        self._factorise(restore.T @ self._update(summarise, np.add) @ restore)

    def _factorise(self, product: Array) -> None:
        xp, (squares, right) = namespace(product), eigh(product)
        self.spectrum = xp.flip(xp.sqrt(xp.clip(squares, min=0.0))), xp.flip(right, axis=1)

    def lower_bound(self) -> tuple[float, float]:
        """The dual objective at cD, for the kept estimate D, and the c that makes it feasible."""
        product, linear_term = self._dual_summary(exact=True)
        return self._bound(self.xp.linalg.eigvalsh(product), linear_term)

    def _dual_summary(self, exact: bool) -> tuple[Array, float]:
        return self._visit(lambda block: block.dual_summary(exact), add_each)

    def _bound(self, squares: Array, linear_term: float) -> tuple[float, float]:
        """`lower_bound`, from the ascending eigenvalues of DᵀD and from ⟨D, X⟩."""
        size, largest = _total(squares), float(squares[-1])
        shrink = 1 / math.sqrt(max(1.0, largest, size / self.penalty.radius**2))
        # The margin keeps the point feasible when it is rounded.
        shrink *= 1 - 2 * max(self._dual_precision, self._data_precision)
        return shrink * linear_term - self.penalty.tau * shrink**2 * size / 2, shrink


@dataclass(frozen=True)
class _PartitionSolution:
    """A partition's rows of L, S, the dual point and L's left singular vectors; ‖S‖₁ and ‖Z‖²."""

    parts: list[Array]
    sums: tuple[float, float]

    @classmethod
    def of(
        cls,
        to_left: Array,
        from_left: Array,
        noise_bound: float,
        shrink: float,
        partition: PursuitPartition,
    ) -> Self:
        first = partition.blocks[0]
        xp, unit, dtype = first.xp, first.unit, first.source.dtype
        ends = list(accumulate(block.A.shape[0] for block in partition.blocks))
        arrays = [
            xp.empty((ends[-1], width), dtype=dtype, device=first.A.device)
            for width in [first.A.shape[1]] * 3 + [to_left.shape[1]]
        ]

        def fill(position: int) -> tuple[float, float]:
            block = partition.blocks[position]
            rows = slice(ends[position] - block.A.shape[0], ends[position])
            codes = as_float64(block.A) @ to_left
            fitted = codes @ from_left
            residual = block.masked(block.exact_rows() - fitted)
            noise_part = _clip(residual, noise_bound) if noise_bound else residual[:0, :]
            sparse = residual - noise_part if noise_bound else residual
            parts = unit * fitted, unit * sparse, shrink * as_float64(block.dual), codes
            for whole, part in zip(arrays, parts, strict=True):
                whole[rows, :] = xp.astype(part, dtype, copy=False)
            return _total(xp.abs(sparse)), _total(noise_part * noise_part)

        sparse_l1, noise = zip(*parallel_map(fill, range(len(ends))), strict=True)
        return cls(arrays, (sum(sparse_l1), sum(noise)))

    def part(self, which: int) -> Array:
        return self.parts[which]

    def __sizeof__(self) -> int:
        return sum(part.nbytes for part in self.parts)


def _solution(solver: _ADMM, X: Array, unit: float, tol: float) -> PursuitFit:
    """The solver's result in the layout and units of X, with a certificate in float64."""
    xp, penalty, threshold = solver.xp, solver.penalty, solver.threshold
    values, right = solver.spectrum
    rank = int(xp.count_nonzero(values > threshold))
    values, right = values[:rank], right[:, :rank]
    bound, shrink = solver.lower_bound()
    maps = right / values, (right * (values - threshold)).T
    solve = partial(_PartitionSolution.of, *maps, solver.noise_bound, shrink)
    solutions = solver.partitions.map(solve).keep()
    sparse_l1, noise = solutions.reduce(attrgetter("sums"), add_each)
    nuclear = _total(values - threshold)
    objective = nuclear + penalty.sparsity * sparse_l1 + penalty.noise_cost(noise)
    certificate = certify(objective, bound, 0.0, tol, solver.iterations).times(unit)
    low_rank, sparse, dual, left = (
        solutions.stacked(partial(_PartitionSolution.part, which=which), (width,), X.dtype)
        for which, width in enumerate([min(X.shape)] * 3 + [rank])
    )
    if wide := X.shape[0] < X.shape[1]:
        low_rank, sparse, dual = (chunked_like(part.T, X) for part in (low_rank, sparse, dual))
    components = (left if wide else xp.astype(right, X.dtype)).T
    values = xp.astype(unit * (values - threshold), X.dtype)
    return PursuitFit(low_rank, sparse, dual, values, components, certificate)
