"""Choosing a radial kernel's bandwidths from samples of the rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from shrinkage._core.base.arrays import Array, Host, to_host
from shrinkage._core.base.draws import draw
from shrinkage._core.base.resources import parallel_map
from shrinkage._core.data.folds import Fold, restrict
from shrinkage._core.data.scattered import AnyRows
from shrinkage._core.data.summaries import merge_totals, totals_of
from shrinkage._core.kernel.evidence import Hyperparameters, learn_bandwidths
from shrinkage._core.kernel.kernel_ridge import search
from shrinkage._core.kernel.kernels import RADIAL, Kernel
from shrinkage._core.kernel.problem import KernelProblem
from shrinkage._core.linear.selection import Request

BLOCK_ROWS = 1000
_WIDEST_STEP = 8


def middle_and_spreads(rows: AnyRows) -> tuple[Array, Host]:
    """Each column's weighted mean and deviation, which is 0 for a constant one."""
    totals = rows.reduce(lambda part: totals_of(replace(part, intercept=True)), merge_totals)
    variances = to_host(totals.x_squares * totals.multipliers(False)) / totals.weight
    return totals.x_mean, np.sqrt(variances)


def natural_bandwidth(deviations: Host, name: str) -> float:
    """The one bandwidth at which two typical rows are about 1 apart."""
    power = RADIAL[name].power
    return float(np.sum((math.sqrt(2) * deviations) ** power) ** (1 / power)) or 1.0


def natural_bandwidths(deviations: Host, name: str) -> Host:
    """The same with every column counting equally."""
    varies = deviations > 0
    return np.where(varies, deviations, 1.0) * natural_bandwidth(1.0 * varies, name)


def sample_blocks(count: int, blocks: int, size: int, rng: np.random.Generator) -> list[Host]:
    """Up to `blocks` random sets of `size` row positions, which overlap only if they must."""
    if count <= 1.2 * size:
        return [np.arange(count)]
    blocks = min(blocks, -(-count // size))
    order = draw(count, min(count, blocks * size), rng)
    starts = np.linspace(0, min(count, blocks * size) - size, blocks).astype(int)
    return [np.sort(order[start : start + size]) for start in starts]


def per_feature(rows: AnyRows, name: str, samples: Sequence[Host], start: Host) -> Hyperparameters:
    blocks = [rows[sample] for sample in samples]
    blocks = [replace(block, X=block.X - blocks[0].X[0, :]) for block in blocks]
    return learn_bandwidths(blocks, RADIAL[name], start)


def stretch_by_held_out_loss(
    rows: AnyRows, kernel: Kernel, request: Request, sample: Host
) -> float:
    """The multiple of the kernel's bandwidths that does best on a sample."""
    folds: Sequence[Fold] | None = None
    if request.folds:
        folds = restrict(request.folds, sample, len(rows)) or None
    sampled = rows[sample]
    alphas = request.alphas if request.alpha is None else np.unique(request.alpha)
    request = Request(alphas=alphas, folds=folds, per_target=request.per_target)

    def trial(step: float) -> float:
        scaled = replace(kernel, bandwidth=kernel.bandwidth * 2**step)
        choice = search(KernelProblem.of(sampled, scaled), request)[0]
        return 0.0 if choice.path is None else float(choice.path.loss.min(axis=0).mean())

    return 2 ** _descend(trial)


def _descend(loss: Callable[[float], float]) -> float:
    """A minimum near 0: walk downhill in steps of 2, then look between the steps."""
    losses: dict[float, float] = {}

    def best_of(steps: Sequence[float], current: float) -> float:
        fresh = [step for step in (*steps, current) if step not in losses]
        losses.update(zip(fresh, parallel_map(loss, fresh), strict=True))
        best = min(steps, key=losses.__getitem__)
        # A gain this small may be rounding, and must not decide.
        return best if losses[best] < losses[current] * (1 - 1e-4) else current

    step = best_of([-4.0, -2.0, 2.0], 0.0)
    while abs(step) < _WIDEST_STEP and (moved := best_of([step - 2, step + 2], step)) != step:
        step = moved
    for stride in (1.0, 0.5):
        step = best_of([step - stride, step + stride], step)
    return step
