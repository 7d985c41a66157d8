"""Choosing a kernel's bandwidth: one by held-out loss, or one for each column by the evidence."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

from shrinkage._base.losses import RegressionLoss
from shrinkage._data.dataset import Dataset, column_stats, merge_stats
from shrinkage._data.folds import held_out_positions, random_positions, restrict_folds
from shrinkage._data.partitions import AnyDataset
from shrinkage._kernel.evidence import Evidence
from shrinkage._kernel.exact import KernelProblem, search_by_eigh
from shrinkage._kernel.glm import KernelSpace
from shrinkage._kernel.kernels import Kernel, Radial
from shrinkage._linear.glm_path import tune
from shrinkage._linear.newton import GlmProblem
from shrinkage._linear.selection import AlphaChoice, AlphaSearch
from shrinkage._utils.arrays import (
    Array,
    as_float64,
    from_numpy,
    to_numpy,
)
from shrinkage._utils.resources import parallel_map

# Rule of thumb: bandwidths are chosen on so many blocks of so many rows, at a cost of rows³ each.
_BLOCKS, _BLOCK_ROWS = 2, 1000
# Rule of thumb: a search by held-out loss stays within about 2⁸ times the typical distance.
_MOST_DOUBLINGS = 8

# A weak prior: the standard deviation of a log bandwidth about the mean of them all.
_PRIOR_STD = 1.0
# Rules of thumb: alpha, beside the kernel's diagonal of 1, starts at 5% and stays within these.
_FIRST_ALPHA, _ALPHA_BOUNDS = 0.05, (1e-7, 1e3)
# Rule of thumb: at e⁷ ≈ 1,000 times its first bandwidth, a column is as good as dropped.
_LOG_BANDWIDTH_BOUNDS = (-7.0, 7.0)
# Thirty evaluations of the evidence were enough in trials on 14 public tables.
_EVALUATIONS = 30


def choose_bandwidth(
    rows: AnyDataset,
    kernel: Kernel,
    options: AlphaSearch,
    stds: NDArray,
    per_feature: bool,
    seed: int,
) -> Any:
    """A number, or with `per_feature` one for each column. `stds` are those of the columns.

    Only a radial kernel has the gradient that learning each one takes. For another they stay in
    proportion to the `stds`.
    """
    samples, radial = _sample_blocks(len(rows), np.random.default_rng(seed)), kernel.radial
    power = radial.power if radial else 2
    bandwidth: Any = typical_distance(stds, power)
    if per_feature:
        bandwidth = np.where(stds > 0, stds, 1.0) * typical_distance(1.0 * (stds > 0), power)
    if per_feature and radial:
        bandwidth = _maximise_evidence([rows[sample] for sample in samples], radial, bandwidth)
        if not options.folds:
            return bandwidth
    trials = BandwidthTrials.of(rows, kernel, options, samples[0])
    return bandwidth * 2 ** line_search(partial(trials.loss, bandwidth))


def choose_glm_bandwidth(
    rows: Dataset,
    kernel: Kernel,
    loss: RegressionLoss,
    offset: NDArray | None,
    options: AlphaSearch,
    per_feature: bool,
    seed: int,
) -> Any:
    """`choose_bandwidth`, by another loss's held-out deviance on a sample.

    With `per_feature`, the proportions maximise the evidence of the working least-squares problem
    at a first fit's held-out predictions.
    """
    stds, radial = means_and_stds(rows)[1], kernel.radial
    power = radial.power if radial else 2
    bandwidth: Any = typical_distance(stds, power)
    if per_feature:
        bandwidth = np.where(stds > 0, stds, 1.0) * typical_distance(1.0 * (stds > 0), power)
    sample = _sample_blocks(len(rows), np.random.default_rng(seed))[0]
    sampled, offset = rows[sample], None if offset is None else offset[sample]
    if len(sample) < 2 or not loss.has_minimum(sampled.Y[:, 0]):
        return bandwidth
    folds = restrict_folds(options.folds, sample, len(rows)) if options.folds else None
    options = replace(options, folds=folds)

    def problem(bandwidth: Any, loss: RegressionLoss) -> GlmProblem:
        space = KernelSpace.of(KernelProblem.of(sampled, replace(kernel, bandwidth=bandwidth)))
        return GlmProblem.of(space, sampled, loss, offset)

    # Deviances compare only at one power or threshold, so a first fit sets that.
    first, trial, _ = tune(problem(bandwidth, loss), options, rough=True)
    if per_feature and radial:
        at = trial.positions
        response, weights = first.loss.stable_working(first.y[at], trial.held_out)
        response = (response - first.offset[at])[:, None]
        working = Dataset(sampled.X[at], response, weights * first.weights[at], rows.intercept)
        bandwidth = _maximise_evidence([working], radial, bandwidth)

    def held_out_loss(doublings: float) -> float:
        """Less the part that gross outliers add at any bandwidth, which would hide a gain."""
        best = tune(problem(bandwidth * 2**doublings, first.loss), options, rough=True)[1]
        return best.loss - trial.loss + trial.scatter

    return bandwidth * 2 ** line_search(held_out_loss)


def means_and_stds(rows: AnyDataset) -> tuple[Array, NDArray]:
    """Each column's weighted mean and standard deviation, which is 0 for a constant one."""
    stats = rows.reduce(lambda part: column_stats(replace(part, intercept=True)), merge_stats)
    variances = to_numpy(stats.x_squares * stats.multipliers(False)) / stats.weight
    return stats.x_mean, np.sqrt(variances)


def typical_distance(stds: NDArray, power: int) -> float:
    """Between two rows: the bandwidth at which they are about 1 apart."""
    return float(np.sum((math.sqrt(2) * stds) ** power) ** (1 / power)) or 1.0


def _sample_blocks(count: int, rng: np.random.Generator) -> list[NDArray]:
    """Random sets of row positions, which overlap only if they must."""
    if count <= 1.2 * _BLOCK_ROWS:
        return [np.arange(count)]
    order = random_positions(count, min(count, _BLOCKS * _BLOCK_ROWS), rng)
    starts = np.linspace(0, len(order) - _BLOCK_ROWS, _BLOCKS).astype(int)
    return [np.sort(order[start : start + _BLOCK_ROWS]) for start in starts]


@dataclass(frozen=True)
class BandwidthTrials:
    """Held-out errors on a sample of the rows, at any bandwidth and the best alpha for it."""

    rows: Dataset
    kernel: Kernel
    search: AlphaSearch
    found: dict[bytes, AlphaChoice] = field(default_factory=dict)

    @classmethod
    def of(cls, rows: AnyDataset, kernel: Kernel, search: AlphaSearch, sample: NDArray) -> Self:
        folds = restrict_folds(search.folds, sample, len(rows)) if search.folds else None
        alphas = search.alphas if search.alpha is None else np.unique(search.alpha)
        search = AlphaSearch(alphas=alphas, folds=folds, per_target=search.per_target)
        return cls(rows[sample], kernel, search)

    def _choice(self, bandwidth: Any) -> AlphaChoice:
        if (key := np.asarray(bandwidth).tobytes()) not in self.found:
            problem = KernelProblem.of(self.rows, replace(self.kernel, bandwidth=bandwidth))
            self.found[key] = search_by_eigh(problem, self.search)[0]
        return self.found[key]

    def loss(self, bandwidth: Any, doublings: float) -> float:
        path = self._choice(bandwidth * 2**doublings).path
        return 0.0 if path is None else float(path.loss.min(axis=0).mean())

    @property
    def positions(self) -> NDArray:
        """The rows that are held out."""
        folds = self.search.folds
        return held_out_positions(folds) if folds else np.arange(len(self.rows))

    def errors(self, bandwidth: Any) -> NDArray:
        """The weighted squared errors at `positions`, m × t."""
        held = self._choice(bandwidth).held_out
        assert held is not None
        return to_numpy(self.rows.all_weights)[held.positions, None] * to_numpy(held.residuals) ** 2


def line_search(loss: Callable[[float], float], start: float | None = None) -> float:
    """A minimum near 0: walk downhill in steps of 2, then look between the steps.

    From a `start` that is known to be near, walk in the shortest steps alone.
    """
    losses: dict[float, float] = {}

    def best_of(steps: Sequence[float], current: float) -> float:
        fresh = [step for step in (*steps, current) if step not in losses]
        losses.update(zip(fresh, parallel_map(loss, fresh), strict=True))
        best = min(steps, key=losses.__getitem__)
        # A gain this small may be rounding, and must not decide.
        return best if losses[best] < losses[current] * (1 - 1e-4) else current

    stride, finer = (2.0, (1.0, 0.5)) if start is None else (0.5, ())
    step = best_of([-4.0, -2.0, 2.0], 0.0) if start is None else start
    while abs(step) < _MOST_DOUBLINGS:
        if (moved := best_of([step - stride, step + stride], step)) == step:
            break
        step = moved
    for stride in finer:
        step = best_of([step - stride, step + stride], step)
    return step


def _maximise_evidence(blocks: Sequence[Dataset], radial: Radial, start: NDArray) -> NDArray:
    """The bandwidths under which independent blocks of rows are likeliest, by L-BFGS from `start`.

    The variables are log alpha, the mean log bandwidth, and each column's offset from that. The
    mean is far better determined than the offsets, and converges much sooner when it moves alone.
    """
    blocks = [replace(block, X=as_float64(block.X - blocks[0].X[0, :])) for block in blocks]
    count = sum(len(block) for block in blocks)
    mean_weight = sum(block.total_weight for block in blocks) / count
    size = count * blocks[0].Y.shape[1]

    def bandwidths(variables: NDArray) -> NDArray:
        return start * np.exp(variables[1] + variables[2:])

    def objective(variables: NDArray) -> tuple[float, NDArray]:
        trial, offsets = (
            (bandwidths(variables), mean_weight * math.exp(variables[0])),
            variables[2:],
        )
        parts = parallel_map(lambda block: negative_log_evidence(block, radial, *trial), blocks)
        value, by_bandwidth, by_alpha = (sum(terms) for terms in zip(*parts, strict=True))
        value += offsets @ offsets / (2 * _PRIOR_STD**2)
        gradient = np.r_[by_alpha, np.sum(by_bandwidth), by_bandwidth + offsets / _PRIOR_STD**2]
        return value / size, gradient / size

    result = minimize(
        objective,
        np.r_[math.log(_FIRST_ALPHA), np.zeros(len(start) + 1)],
        jac=True,
        method="L-BFGS-B",
        bounds=[tuple(map(math.log, _ALPHA_BOUNDS))] + [_LOG_BANDWIDTH_BOUNDS] * (len(start) + 1),
        options={"maxfun": _EVALUATIONS - 1, "maxcor": 20, "ftol": 1e-5, "gtol": 1e-6},
    )
    return bandwidths(result.x)


def negative_log_evidence(
    rows: Dataset, radial: Radial, bandwidth: NDArray, alpha: float
) -> tuple[float, NDArray, float]:
    """`Evidence.loss`, and its derivatives by each log bandwidth and by log α."""
    points = replace(rows, X=rows.X / from_numpy(bandwidth, rows.X))
    evidence = Evidence.of(points, radial, np.ones(len(bandwidth)), alpha)
    gradient = evidence.gradient()
    return evidence.loss, -radial.power * gradient[1:], gradient[0]
