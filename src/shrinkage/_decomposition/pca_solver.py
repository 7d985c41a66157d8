"""The principal axes of Z, the weighted and centred rows, and how many of them to keep.

Start at `fit_pca`. The axes come from the smaller Gram matrix (`exact_axes`), or from block Lanczos
iteration where that is cheaper.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from shrinkage._data.dataset import (
    Centred,
    ColumnStats,
    Dataset,
    Moments,
    QRFactor,
    centre_on,
    centred,
    column_stats,
    concatenate_stats,
    merge_stats,
    rough_moments_of,
)
from shrinkage._data.partitions import (
    AnyDataset,
    DistributedDataset,
    add_each,
    is_sparse,
    over_blocks,
)
from shrinkage._data.products import for_blas
from shrinkage._decomposition.subspace import NoiseShape, Subspace, signal_rank, uneven_floor_start
from shrinkage._linear.factorisation import (
    column_multipliers,
    from_qr_factor,
    require_room,
)
from shrinkage._linear.sparse_products import MOST_VECTORS, SparseColumns, cores_for, gram_operator
from shrinkage._utils.arrays import (
    Array,
    as_float64,
    from_numpy,
    full,
    namespace,
    reciprocal,
    row_blocks,
    spans,
    take,
    to_numpy,
)
from shrinkage._utils.krylov import BLOCKS_HELD, SPARE_VECTORS, Eigenpairs, leading_eigenpairs
from shrinkage._utils.linalg import (
    ACCURATE_RATIO,
    RESOLVABLE_RATIO,
    SMALL_EIGENPROBLEM,
    eigh_descending,
    gram,
    orthonormalise_against,
    signs,
)
from shrinkage._utils.resources import keeping_cores, parallel_map, parallel_reduce, require_memory

# Whether the caller can do without accurate values past the first `strong`.
Enough: TypeAlias = Callable[[NDArray, int], bool]
Operator: TypeAlias = Callable[[Array], Array]
# `leading_eigenpairs`, given the statistics, the multipliers, the operator, its order and a width.
Iterate: TypeAlias = Callable[[ColumnStats, Array, Operator, int, int | None], Eigenpairs]

# Up to this order the whole spectrum takes seconds, so an open-ended choice sees all of it.
EXACT_ORDER = 4096
# Rules of thumb that bound the iterative solver's time: its automatic rank, and its steps.
MAX_AUTO_RANK, _MAX_STEPS = 256, 500
# Rules of thumb: below this order, or with time for fewer steps, iterating does not pay.
_MIN_ITERATIVE_ORDER, _MIN_STEPS = 512, 12
# With rounding amplified by less than this, a round still gains three of its seven decades.
_MAX_AMPLIFICATION = 1e4
# float32 errs by about 1e-7 of the first σ², so a σ² above this share keeps nearly five digits.
_FLOAT32_SPREAD = 3e-3
# `fit` keeps a summary for `partial_fit` up to this size, 8 MiB: a rule of thumb.
_SUMMARY_CELLS = 2**20


@dataclass(frozen=True)
class PrincipalAxes:
    """values: the positive σ², descending. leading(k): the first k rows of Vᵀ (k × d).

    Rows past the last value are zero. Unless `complete`, weaker directions exist that were not
    computed.
    """

    stats: ColumnStats
    multipliers: Array
    values: NDArray
    leading: Callable[[int], Array]
    complete: bool = True
    converged: bool = True


@dataclass(frozen=True)
class RankChoice:
    """A `count` of components, a `share` of the variance or, with neither, the signal's rank.

    `max_weight` is the greatest row weight over the mean, unless weights count as repeats.
    """

    count: int | None = None
    share: float | None = None
    max_weight: float = 1.0

    def is_decided(self, values: NDArray, strong: int) -> bool:
        """Whether the first `strong` values decide what is kept, and the noise beside it."""
        if self.count is not None:
            return self.count < strong
        if self.share is not None:
            return bool(values[: strong - 1].sum() > self.share * values.sum())
        return 20 * (len(values) - strong) < len(values)  # Too few to be a floor of noise.


@dataclass(frozen=True)
class PrincipalFit:
    """`summary` lets more rows be added. `hit_limit`: an automatic rank ran into its limit."""

    subspace: Subspace
    rank: int
    summary: QRFactor | None
    converged: bool
    hit_limit: bool


def fit_pca(rows: AnyDataset, keep: RankChoice, scale: bool = False, seed: int = 0) -> PrincipalFit:
    """The principal subspace of the rows. `seed` starts the iterative solver."""
    axes = find_axes(rows, keep, scale, seed)
    small = len(axes.values) * rows.width <= _SUMMARY_CELLS
    return _principal_fit(axes, keep, scale, _summary(axes) if axes.complete and small else None)


def fit_pca_summary(summary: QRFactor, keep: RankChoice, scale: bool = False) -> PrincipalFit:
    """`fit_pca` from the QR factor of the rows, as `partial_fit` keeps it."""
    whole = from_qr_factor(summary, summary.stats.multipliers(scale))
    values = to_numpy(whole.spectrum.values)
    axes = _from_right(summary.stats, whole.multipliers, values, whole.directions.mix)
    return _principal_fit(axes, keep, scale, summary)


class _TooManyError(Exception):
    """So many components are wanted that iterating has no advantage."""


def find_axes(rows: AnyDataset, keep: RankChoice, scale: bool, seed: int) -> PrincipalAxes:
    """By the exact solver, or by the iterative one while that is cheaper."""
    # On distributed data the passes cost most, and the exact solver needs the fewest.
    if isinstance(rows, DistributedDataset) and rows.width <= EXACT_ORDER:
        return exact_axes(rows, scale, enough=keep.is_decided)
    local = rows if isinstance(rows, Dataset) else None
    order, length = sorted((len(rows), rows.width)) if local else (rows.width, 0)
    cells = 8 * local.X.nnz if local and is_sparse(rows) else order * length
    # Estimated operations: `steps` of the iteration cost as much as the exact solver.
    block = (keep.count or MAX_AUTO_RANK // 8) + SPARE_VECTORS
    step_cost = (4 * block + 100) * cells + 400 * block**2 * order
    steps = int((cells * order + 12 * order**3) / step_cost)

    def exact() -> PrincipalAxes:
        small = rows.width <= EXACT_ORDER
        quick = local and keep.count and small and not scale and _float32_axes(local, keep.count)
        return quick or exact_axes(rows, scale, enough=keep.is_decided)

    pays = keep.count is not None and order >= _MIN_ITERATIVE_ORDER and steps >= _MIN_STEPS
    if order <= EXACT_ORDER and not pays:
        return exact()

    def wanted(stats: ColumnStats, multipliers: Array, values: NDArray) -> int:
        count = keep.count or MAX_AUTO_RANK // 16
        if len(values) and not keep.count:
            count = _component_count(_spectrum(stats, multipliers, values), stats, keep)
            count = min(count, 2 * len(values), MAX_AUTO_RANK if keep.share is None else count)
        held = (BLOCKS_HELD + 1) * (count + SPARE_VECTORS)
        if held > order:
            raise _TooManyError
        numbers = 2 * held * (order if is_sparse(rows) else rows.width) + length * count
        require_memory(numbers, f"Finding {count:,} components", "Lower n_components.")
        return count

    def iterate(
        stats: ColumnStats, multipliers: Array, apply: Operator, size: int, width: int | None
    ) -> Eigenpairs:
        rng = np.random.default_rng(seed)
        return leading_eigenpairs(
            apply,
            lambda count: from_numpy(rng.standard_normal((size, count)), multipliers),
            partial(wanted, stats, multipliers),
            steps if order <= EXACT_ORDER else _MAX_STEPS,
            width=width,
        )

    try:
        if local and is_sparse(local):
            with cores_for(local.X):
                axes = _sparse_axes(local, scale, iterate)
        else:
            axes = _iterative_axes(rows, scale, iterate)
    except _TooManyError:
        return exact()
    return axes if axes.converged or order > EXACT_ORDER else exact()


def exact_axes(
    rows: AnyDataset,
    scale: bool,
    multipliers: Array | None = None,
    enough: Enough = lambda values, strong: False,
) -> PrincipalAxes:
    """Through the smaller Gram matrix. `multipliers` imposes another fit's scaling."""
    require_room(rows)
    if isinstance(rows, DistributedDataset) or len(rows) > rows.width:
        moments = rows.reduce(Moments.of, Moments.merge)
        return _tall(rows, moments, column_multipliers(moments.stats, scale, multipliers), enough)
    return _wide(rows, scale, multipliers, enough)


def _resolved(values: NDArray, stats: ColumnStats) -> NDArray:
    """The leading σ² that can be told from zero."""
    positive = int((values > RESOLVABLE_RATIO * values.max(initial=0)).sum())
    return values[: min(positive, stats.count - stats.intercept)]


def _refine_weak(
    values: NDArray,
    vectors: Array,
    gram_within: Callable[[Array], tuple[Array, float]],
    enough: Enough,
) -> tuple[NDArray, Array]:
    """Recompute, from the data, the eigenpairs that rounding in the Gram matrix has spoilt.

    They span the right subspace, and the data's Gram matrix within it is free of the strong
    directions' errors. Each round gains up to seven more decades. `gram_within` also gives the size
    that its rounding follows, if that may be more than its largest eigenvalue.
    """
    xp, start, size = namespace(vectors), 0, 0.0
    while values[start] > RESOLVABLE_RATIO * values[0]:
        start += int((values[start:] > ACCURATE_RATIO * max(values[start], size)).sum())
        if start == len(values) or enough(values, start):
            break
        within, size = gram_within(vectors[:, start:])
        weak, rotation = eigh_descending(within)
        values = np.r_[values[:start], np.minimum(weak, values[start - 1])]
        vectors = xp.concat([vectors[:, :start], vectors[:, start:] @ rotation], axis=1)
    return values, vectors


def _gram_along(rows: AnyDataset, stats: ColumnStats, directions: Array) -> Array:
    """(Z directions)ᵀ(Z directions), from the rows."""
    if stats.has_offsets or is_sparse(rows):
        return over_blocks(
            rows, lambda part: gram(stats.inputs(part).times(directions)), operator.add
        )
    centre = stats.x_mean @ directions

    def of_block(part: Dataset) -> Array:
        # With no offset to cancel, it is enough to centre the products.
        products = (directions.T @ as_float64(part.X).T).T  # BLAS is faster in this order.
        return centre_on(products, centre, part.weights).column_gram()

    return over_blocks(rows, of_block, operator.add)


def _float32_axes(rows: Dataset, count: int) -> PrincipalAxes | None:
    """From float32 products, if the first `count` + 1 values keep five digits. Else None."""
    if count >= rows.X.shape[1] // 2 or (moments := rough_moments_of(rows)) is None:
        return None
    axes = _tall(rows, moments, moments.stats.multipliers(False), lambda values, strong: True)
    values = axes.values
    return axes if count < len(values) and values[count] > _FLOAT32_SPREAD * values[0] else None


def _tall(rows: AnyDataset, moments: Moments, multipliers: Array, enough: Enough) -> PrincipalAxes:
    """From ZᵀZ, for more rows than columns."""
    xp, stats = namespace(multipliers), moments.stats
    varies = to_numpy(multipliers) > 0
    used = np.flatnonzero(varies)
    if used.size == 0:
        return _from_right(stats, multipliers, np.zeros(0), moments.xx)
    scaled = moments.xx * multipliers * multipliers[:, None]
    values, vectors = eigh_descending(take(take(scaled, used), used, axis=1))
    vectors = take(vectors, np.maximum(np.cumsum(varies) - 1, 0))
    vectors = xp.where(multipliers[:, None] > 0, vectors, 0.0)

    def gram_within(weak: Array) -> tuple[Array, float]:
        directions = multipliers[:, None] * weak
        # Rounding in ZᵀZ follows the columns' norms, so it spares directions in small columns.
        within = directions.T @ moments.xx @ directions
        size = float(xp.max(xp.sqrt(stats.x_squares) @ xp.abs(directions))) ** 2
        if size < _MAX_AMPLIFICATION * float(xp.max(xp.linalg.diagonal(within))):
            return within, size
        return _gram_along(rows, stats, directions), 0.0

    return _from_right(stats, multipliers, *_refine_weak(values, vectors, gram_within, enough))


def _wide(rows: Dataset, scale: bool, imposed: Array | None, enough: Enough) -> PrincipalAxes:
    """From ZZᵀ. Z is held in strips of columns, each centred and multiplied while in cache."""
    xp, count, width = namespace(rows.Y), len(rows), rows.width
    strips = [slice(0, width)] if is_sparse(rows) else row_blocks(width, count, 2 * count)

    def summarise(strip: slice) -> tuple[list[ColumnStats], list[Centred], Array]:
        stats, Z, _ = centred(replace(rows, X=rows.X[:, strip]))
        own = column_multipliers(stats, scale, None if imposed is None else imposed[strip])
        if not bool(xp.all((own == 1) | (stats.x_squares == 0))):
            Z = Z.scaled(own)
        return [stats], [Z], Z.row_products(Z)

    with keeping_cores(len(strips) if count <= SMALL_EIGENPROBLEM else 1):
        each_totals, parts, product = parallel_reduce(summarise, add_each, strips)
        values, left = eigh_descending(product)

    def gram_within(weak: Array) -> tuple[Array, float]:
        few = spans(weak.shape[1], 2**22 // strips[0].stop)

        def image(Z: Centred) -> Array:
            return xp.concat([Z.times(Z.transposed_times(weak[:, some])) for some in few], axis=1)

        return weak.T @ parallel_reduce(image, operator.add, parts), 0.0

    def transposed_times(mix: Array) -> Array:
        product = full((mix.shape[1], width), 0, mix)

        def fill(position: int) -> None:
            product[:, strips[position]] = parts[position].transposed_times(mix).T

        parallel_map(fill, range(len(strips)))
        return product.T

    stats = concatenate_stats(each_totals)
    most = count - rows.intercept  # Centring leaves one value zero, which needs no refining.
    values, left = _refine_weak(
        values, left, gram_within, lambda found, strong: strong >= most or enough(found, strong)
    )
    return _from_left(
        stats, column_multipliers(stats, scale, imposed), values, left, transposed_times
    )


def _padded(vectors: Array, known: int, count: int) -> Array:
    """The first `count` columns, with zeros for those past the `known` ones."""
    if count <= known:
        return vectors[:, :count]
    zeros = full((vectors.shape[0], count - known), 0, vectors)
    return namespace(vectors).concat([vectors[:, :known], zeros], axis=1)


def _from_right(
    stats: ColumnStats, multipliers: Array, values: NDArray, right: Array
) -> PrincipalAxes:
    """From σ² and V."""
    values = _resolved(values, stats)
    return PrincipalAxes(stats, multipliers, values, lambda k: _padded(right, len(values), k).T)


def _from_left(
    stats: ColumnStats,
    multipliers: Array,
    values: NDArray,
    left: Array,
    transposed_times: Callable[[Array], Array],
) -> PrincipalAxes:
    """From σ² and U, as Vᵀ = Σ⁻¹UᵀZ."""
    values = _resolved(values, stats)

    def leading(count: int) -> Array:
        computed = min(count, len(values))
        mix = left[:, :computed] * from_numpy(values[:computed] ** -0.5, left)
        right = transposed_times(_padded(mix, computed, count))
        if computed and values[computed - 1] < ACCURATE_RATIO * values[0]:
            # Dividing by a tiny σ magnified the traces of the stronger directions.
            right[:, :computed] = namespace(right).linalg.qr(right[:, :computed])[0]
        return right.T

    return PrincipalAxes(stats, multipliers, values, leading)


def _iterative_axes(rows: AnyDataset, scale: bool, iterate: Iterate) -> PrincipalAxes:
    """By products with Z alone, each in one pass over the rows and with no centred copy of them."""
    stats = rows.reduce(column_stats, merge_stats)
    multipliers = stats.multipliers(scale)
    column, centre_products = multipliers[:, None], not (stats.has_offsets or is_sparse(rows))

    def apply(vectors: Array) -> Array:
        scaled = column * vectors
        centre = stats.x_mean @ scaled

        def of_block(part: Dataset) -> Array:
            if not centre_products:
                Z = stats.inputs(part)
                return Z.transposed_times(Z.times(scaled))
            X = for_blas(as_float64(part.X))
            return (((scaled.T @ X.T - centre[:, None]) * part.all_weights) @ X).T

        return column * over_blocks(rows, of_block, operator.add, fewest=512)

    pairs = iterate(stats, multipliers, apply, rows.width, None)
    return _with_outcome(_from_right(stats, multipliers, pairs.values, pairs.vectors), pairs)


def _sparse_axes(rows: Dataset, scale: bool, iterate: Iterate) -> PrincipalAxes:
    """`_iterative_axes` for sparse rows in memory, on ZᵀZ or ZZᵀ, whichever is smaller."""
    columns = SparseColumns.of(rows)
    X, stats, weights = columns.matrix, columns.stats, rows.all_weights
    multipliers, mean = stats.multipliers(scale), columns.mean
    column = multipliers[:, None]
    if len(rows) >= rows.width:
        product = gram_operator(X, weights, mean)
        pairs = iterate(
            stats, multipliers, lambda V: column * product(column * V), rows.width, MOST_VECTORS
        )
        return _with_outcome(_from_right(stats, multipliers, pairs.values, pairs.vectors), pairs)
    # Z = C X diag(multipliers), where C centres and weights the rows.
    product = gram_operator(X.T.tocsr(), multipliers**2, np.zeros(len(rows)))
    roots, shares = rows.root_weights[:, None], weights * (rows.intercept / stats.weight)

    def before(vectors: NDArray) -> NDArray:
        return roots * vectors - shares[:, None] * (roots.T @ vectors)

    def apply(vectors: NDArray) -> NDArray:
        image = product(before(vectors))
        return roots * (image - shares @ image)

    pairs = iterate(stats, multipliers, apply, len(rows), MOST_VECTORS)
    axes = _from_left(
        stats, multipliers, pairs.values, pairs.vectors, lambda mix: column * (X.T @ before(mix))
    )
    return _with_outcome(axes, pairs)


def _with_outcome(axes: PrincipalAxes, pairs: Eigenpairs) -> PrincipalAxes:
    return replace(axes, complete=len(axes.values) < len(pairs.values), converged=pairs.converged)


def _degrees_of_freedom(stats: ColumnStats) -> tuple[float, int]:
    """Of the rows, and of the columns that vary."""
    return stats.repeats - stats.intercept, int((to_numpy(stats.multipliers(False)) > 0).sum())


def _spectrum(stats: ColumnStats, multipliers: Array, leading: NDArray) -> NDArray:
    """All the positive σ², with those that were not computed at their mean."""
    total = float(to_numpy(stats.x_squares * multipliers**2).sum())
    unknown = min(stats.count - stats.intercept, _degrees_of_freedom(stats)[1]) - len(leading)
    if unknown <= 0 or leading[-1] <= RESOLVABLE_RATIO * leading[0]:
        return leading[leading > RESOLVABLE_RATIO * leading[0]]
    left = total - leading.sum()
    level = min(left / unknown, leading[-1]) if left > 1e-13 * total else leading[-1]
    return np.r_[leading, np.full(unknown, level)]


def _component_count(
    values: NDArray, stats: ColumnStats, keep: RankChoice, scaled: PrincipalAxes | None = None
) -> int:
    """How many to keep. With `scaled` axes, each column may have its own level of noise."""
    if keep.count is not None or len(values) == 0:
        return min(keep.count or 0, len(values))
    if keep.share is not None:
        left = np.cumsum(values[::-1])[::-1]
        return int((left > (1 - keep.share) * left[0]).sum())
    floor_start = None
    if scaled is not None:
        squares = stats.x_squares * scaled.multipliers**2
        floor_start = partial(
            uneven_floor_start, values, scaled.leading(len(scaled.values)), squares
        )
    return signal_rank(
        values, NoiseShape(*_degrees_of_freedom(stats), keep.max_weight), floor_start
    )


def _principal_fit(
    axes: PrincipalAxes, keep: RankChoice, scale: bool, summary: QRFactor | None
) -> PrincipalFit:
    """Keep the chosen axes, with their signs fixed, and pad them to the count asked for."""
    stats, xp = axes.stats, namespace(axes.multipliers)
    width = axes.multipliers.shape[0]
    values = axes.values if axes.complete else _spectrum(stats, axes.multipliers, axes.values)
    chosen = _component_count(values, stats, keep, axes if scale else None)
    hit_limit = not (axes.complete or keep.count or keep.share) and chosen > MAX_AUTO_RANK
    chosen = min(chosen, MAX_AUTO_RANK if hit_limit else len(axes.values))
    count = min(keep.count or max(chosen, 1), width)
    require_memory(3 * count * width, f"Keeping {count:,} components", "Lower n_components.")
    computed = min(count, len(axes.values))
    components, kept = axes.leading(count), np.r_[values[:computed], np.zeros(count - computed)]
    kept[_above_rounding(axes, components[:computed, :]) :] = 0
    _orient(components[:computed, :])
    if (
        computed < count
    ):  # Any directions would do: these depend on the subspace, not on the solver.
        spare = from_numpy(
            np.random.default_rng(0).standard_normal((width, count - computed)), components
        )
        spare = orthonormalise_against(components[:computed, :].T, spare).T
        components[computed:, :] = spare * signs(spare)[:, None]
    units = xp.where(axes.multipliers > 0, axes.multipliers, 1.0)
    rank = int(np.count_nonzero(kept))
    subspace = Subspace(stats, units, components, kept, float(values[rank:].sum()))
    return PrincipalFit(subspace, min(chosen, rank), summary, axes.converged, hit_limit)


def _orient(components: Array) -> None:
    """Apply `signs` in place."""
    count, width = components.shape

    def flip(block: slice) -> None:
        components[block, :] *= signs(components[block, :])[:, None]

    parallel_map(flip, row_blocks(count, width, fewest=8))


def _above_rounding(axes: PrincipalAxes, components: Array) -> int:
    """How many components are more than the rounding of the data itself, as in float32."""
    stats, (count, width) = axes.stats, components.shape
    error = stats.precision * (1 + (width / stats.count) ** 0.5) / 2
    rounding, values = (error * stats.x_magnitudes * axes.multipliers) ** 2, axes.values[:count]
    if count == 0 or values[-1] > to_numpy(rounding).max():
        return count
    return int(np.flatnonzero(values > to_numpy(components**2 @ rounding)).max(initial=-1)) + 1


def _summary(axes: PrincipalAxes) -> QRFactor:
    """The QR factor of the rows, rebuilt from their complete axes."""
    root = axes.leading(len(axes.values)) * from_numpy(
        np.sqrt(axes.values)[:, None], axes.multipliers
    )
    root = root * reciprocal(axes.multipliers, axes.multipliers > 0)
    return QRFactor(axes.stats, root, root[:, :0], axes.multipliers[:0])
