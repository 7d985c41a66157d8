"""Principal component analysis: how many axes to keep, and by which route to find them."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from shrinkage._core.base.arrays import (
    Array,
    Host,
    like,
    namespace,
    reciprocal,
    row_blocks,
    to_host,
)
from shrinkage._core.base.krylov import BLOCKS_HELD, SPARE_VECTORS
from shrinkage._core.base.linalg import RESOLVABLE, orthonormal_beside, signs
from shrinkage._core.base.resources import parallel_map, require_memory
from shrinkage._core.data.rows import Rows
from shrinkage._core.data.scattered import AnyRows, Scattered, is_sparse
from shrinkage._core.data.summaries import Totals, Triangle
from shrinkage._core.pca.axes import Axes, exact_axes, leading_axes, rough_axes, summary_axes
from shrinkage._core.pca.noise_floor import Shape, signal_rank, uneven_floor_start
from shrinkage._core.pca.subspace import Subspace

# Up to this order the whole spectrum takes seconds, so an open-ended choice sees all of it.
EXACT_ORDER = 4096
# The most components that an automatic rank looks for in anything larger.
MOST_AUTOMATIC = 256
_MOST_STEPS = 500
_SUMMARY_CELLS = 2**20


@dataclass(frozen=True)
class Keep:
    """A `count` of components, a `share` of the variance or, with neither, the signal's rank.

    `heaviest` is the greatest row weight over the mean, unless weights count as repeats.
    """

    count: int | None = None
    share: float | None = None
    heaviest: float = 1.0

    def is_settled(self, values: Host, strong: int) -> bool:
        """Whether the first `strong` values decide what is kept, and the noise beside it."""
        if self.count is not None:
            return self.count < strong
        if self.share is not None:
            return bool(values[: strong - 1].sum() > self.share * values.sum())
        return 20 * (len(values) - strong) < len(values)  # Too few to be a floor of noise.


@dataclass(frozen=True)
class PrincipalFit:
    """`summary` lets more rows be added. `cut_short`: an automatic rank ran into its limit."""

    subspace: Subspace
    rank: int
    summary: Triangle | None
    converged: bool = True
    cut_short: bool = False


def fit_pca(rows: AnyRows, keep: Keep, scale: bool = False, seed: int = 0) -> PrincipalFit:
    axes = find_axes(rows, keep, scale, seed)
    small = len(axes.values) * rows.width <= _SUMMARY_CELLS
    return _finish(axes, keep, scale, _summary(axes) if axes.complete and small else None)


def fit_pca_summary(summary: Triangle, keep: Keep, scale: bool = False) -> PrincipalFit:
    return _finish(summary_axes(summary, scale), keep, scale, summary)


class _TooManyError(Exception):
    """So many components are wanted that iterating has no advantage."""


def find_axes(rows: AnyRows, keep: Keep, scale: bool, seed: int) -> Axes:
    """Iterate only while that is cheaper than the exact route."""
    if isinstance(rows, Scattered) and rows.width <= EXACT_ORDER:  # Passes cost most.
        return exact_axes(rows, scale, suffice=keep.is_settled)
    here = rows if isinstance(rows, Rows) else None
    order, length = sorted((len(rows), rows.width)) if here else (rows.width, 0)
    cells = 8 * here.X.nnz if here and is_sparse(rows) else order * length
    block = (keep.count or MOST_AUTOMATIC // 8) + SPARE_VECTORS
    step_cost = (4 * block + 100) * cells + 400 * block**2 * order
    steps = int((cells * order + 12 * order**3) / step_cost)

    def exact() -> Axes:
        small = rows.width <= EXACT_ORDER
        rough = here and keep.count and small and not scale and rough_axes(here, keep.count)
        return rough or exact_axes(rows, scale, suffice=keep.is_settled)

    if order <= EXACT_ORDER and (keep.count is None or order < 512 or steps < 12):
        return exact()

    def wanted(totals: Totals, multipliers: Array, values: Host) -> int:
        count = keep.count or MOST_AUTOMATIC // 16
        if len(values) and not keep.count:
            count = _choose(_spectrum(totals, multipliers, values), totals, keep)
            count = min(count, 2 * len(values), MOST_AUTOMATIC if keep.share is None else count)
        held = (BLOCKS_HELD + 1) * (count + SPARE_VECTORS)
        if held > order:
            raise _TooManyError
        numbers = 3 * held * (order if is_sparse(rows) else rows.width)
        require_memory(numbers + length * count, f"Finding {count:,} components", "Ask for fewer.")
        return count

    try:
        limit = steps if order <= EXACT_ORDER else _MOST_STEPS
        axes = leading_axes(rows, scale, wanted, limit, seed)
    except _TooManyError:
        return exact()
    return axes if axes.converged or order > EXACT_ORDER else exact()


def _sides(totals: Totals) -> tuple[float, int]:
    return totals.repeats - totals.intercept, int((to_host(totals.multipliers(False)) > 0).sum())


def _spectrum(totals: Totals, multipliers: Array, leading: Host) -> Host:
    """All the positive σ², with those that were not computed at their mean."""
    total = float(to_host(totals.x_squares * multipliers**2).sum())
    unknown = min(totals.count - totals.intercept, _sides(totals)[1]) - len(leading)
    if unknown <= 0 or leading[-1] <= RESOLVABLE * leading[0]:
        return leading[leading > RESOLVABLE * leading[0]]
    left = total - leading.sum()
    level = min(left / unknown, leading[-1]) if left > 1e-13 * total else leading[-1]
    return np.r_[leading, np.full(unknown, level)]


def _choose(values: Host, totals: Totals, keep: Keep, scaled: Axes | None = None) -> int:
    """Standardising leaves each column its own noise level, which `scaled` axes allow for."""
    if keep.count is not None or len(values) == 0:
        return min(keep.count or 0, len(values))
    if keep.share is not None:
        left = np.cumsum(values[::-1])[::-1]
        return int((left > (1 - keep.share) * left[0]).sum())
    floor_start = None
    if scaled is not None:
        squares = totals.x_squares * scaled.multipliers**2
        floor_start = partial(
            uneven_floor_start, values, scaled.leading(len(scaled.values)), squares
        )
    return signal_rank(values, Shape(*_sides(totals), keep.heaviest), floor_start)


def _finish(axes: Axes, keep: Keep, scale: bool, summary: Triangle | None) -> PrincipalFit:
    totals, xp = axes.totals, namespace(axes.multipliers)
    width = axes.multipliers.shape[0]
    values = axes.values if axes.complete else _spectrum(totals, axes.multipliers, axes.values)
    chosen = _choose(values, totals, keep, axes if scale else None)
    cut_short = not (axes.complete or keep.count or keep.share) and chosen > MOST_AUTOMATIC
    chosen = min(chosen, MOST_AUTOMATIC if cut_short else len(axes.values))
    count = min(keep.count or max(chosen, 1), width)
    require_memory(3 * count * width, f"Keeping {count:,} components", "Ask for fewer.")
    real = min(count, len(axes.values))
    components, kept = axes.leading(count), np.r_[values[:real], np.zeros(count - real)]
    kept[_above_rounding(axes, components[:real, :]) :] = 0
    _orient(components[:real, :])
    if real < count:  # Any directions would do: these depend on the subspace, not on the solver.
        spare = like(np.random.default_rng(0).standard_normal((width, count - real)), components)
        spare = orthonormal_beside(components[:real, :].T, spare).T
        components[real:, :] = spare * signs(spare)[:, None]
    units = xp.where(axes.multipliers > 0, axes.multipliers, 1.0)
    rank = int(np.count_nonzero(kept))
    subspace = Subspace(totals, units, components, kept, float(values[rank:].sum()))
    return PrincipalFit(subspace, min(chosen, rank), summary, axes.converged, cut_short)


def _orient(components: Array) -> None:
    """Apply `signs` in place."""
    count, width = components.shape

    def flip(block: slice) -> None:
        components[block, :] *= signs(components[block, :])[:, None]

    parallel_map(flip, row_blocks(count, width, fewest=8))


def _above_rounding(axes: Axes, components: Array) -> int:
    """How many components are more than the rounding of the data itself, as in float32."""
    totals, (count, width) = axes.totals, components.shape
    error = totals.precision * (1 + (width / totals.count) ** 0.5) / 2
    rounding, values = (error * totals.x_magnitudes * axes.multipliers) ** 2, axes.values[:count]
    if count == 0 or values[-1] > to_host(rounding).max():
        return count
    return int(np.flatnonzero(values > to_host(components**2 @ rounding)).max(initial=-1)) + 1


def _summary(axes: Axes) -> Triangle:
    root = axes.leading(len(axes.values)) * like(np.sqrt(axes.values)[:, None], axes.multipliers)
    root = root * reciprocal(axes.multipliers, axes.multipliers > 0)
    return Triangle(axes.totals, root, root[:, :0], axes.multipliers[:0])
