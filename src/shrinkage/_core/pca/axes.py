"""σ² and V of the weighted, centred, scaled rows Z = UΣVᵀ: exactly, or the leading ones only."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from shrinkage._core.base.arrays import (
    Array,
    Host,
    as_float64,
    full,
    like,
    namespace,
    row_blocks,
    spans,
    take,
    to_host,
)
from shrinkage._core.base.krylov import leading_eigenpairs
from shrinkage._core.base.linalg import (
    RESOLVABLE,
    SMALL_EIGENPROBLEM,
    TRUSTED,
    eigh_descending,
    gram,
)
from shrinkage._core.base.resources import keeping_cores, parallel_map, parallel_reduce
from shrinkage._core.data.pieces import add_each
from shrinkage._core.data.rows import Centred, Rows, centre_on
from shrinkage._core.data.scattered import AnyRows, Scattered, is_sparse, over_blocks
from shrinkage._core.data.summaries import (
    Moments,
    Totals,
    Triangle,
    centred,
    merge_totals,
    side_by_side,
    totals_of,
)
from shrinkage._core.data.varying import moments_of, rough_moments_of
from shrinkage._core.linear.factorisation import from_triangle, require_room, scaling

# Whether the caller can do without the digits of the values past the first `strong`.
Suffice: TypeAlias = Callable[[Host, int], bool]

_MOST_EXPOSURE = 100
_ROUGH_SPREAD = 3e-3


@dataclass(frozen=True)
class Axes:
    """values: the positive σ², descending. leading(k): the first k rows of Vᵀ (k × d).

    Rows past the last value are zero. Unless `complete`, weaker directions exist that were not
    computed.
    """

    totals: Totals
    multipliers: Array
    values: Host
    leading: Callable[[int], Array]
    complete: bool = True
    converged: bool = True


def exact_axes(
    rows: AnyRows,
    scale: bool,
    multipliers: Array | None = None,
    suffice: Suffice = lambda values, strong: False,
) -> Axes:
    """Through the smaller Gram matrix. `multipliers` imposes another fit's scaling."""
    require_room(rows)
    if isinstance(rows, Scattered) or len(rows) > rows.width:
        moments = rows.reduce(moments_of, Moments.merge)
        return _tall(rows, moments, scaling(moments.totals, scale, multipliers), suffice)
    return _wide(rows, scale, multipliers, suffice)


def summary_axes(summary: Triangle, scale: bool) -> Axes:
    whole = from_triangle(summary, summary.totals.multipliers(scale))
    values, vectors = to_host(whole.spectrum.values), whole.directions.mix
    values = values[: _resolved(values, summary.totals)]
    return Axes(summary.totals, whole.multipliers, values, _from_right(values, vectors))


def _resolved(values: Host, totals: Totals) -> int:
    positive = int((values > RESOLVABLE * values.max(initial=0)).sum())
    return min(positive, totals.count - totals.intercept)


def _look_again(
    values: Host, vectors: Array, gram_within: Callable[[Array], Array], suffice: Suffice
) -> tuple[Host, Array]:
    """Recompute, from the data, the eigenpairs that rounding in the Gram matrix has spoilt.

    They span the right subspace, and the data's Gram matrix within it is free of the strong
    directions' errors. Each round gains seven more decades.
    """
    xp, start = namespace(vectors), 0
    while values[start] > RESOLVABLE * values[0]:
        start += int((values[start:] > TRUSTED * values[start]).sum())
        if start == len(values) or suffice(values, start):
            break
        weak, rotation = eigh_descending(gram_within(vectors[:, start:]))
        values = np.r_[values[:start], np.minimum(weak, values[start - 1])]
        vectors = xp.concat([vectors[:, :start], vectors[:, start:] @ rotation], axis=1)
    return values, vectors


def _sum_over_blocks(rows: AnyRows, totals: Totals, term: Callable[[Centred], Array]) -> Array:
    return over_blocks(rows, lambda part: term(totals.inputs(part)), operator.add)


def _gram_along(rows: AnyRows, totals: Totals, directions: Array) -> Array:
    """(Z directions)ᵀ(Z directions), from the rows."""
    xp = namespace(directions)
    offset = bool(xp.any((totals.x_magnitudes**2 > 16 * totals.x_squares) & (totals.x_squares > 0)))
    if offset or is_sparse(rows):
        return _sum_over_blocks(rows, totals, lambda Z: gram(Z.times(directions)))
    centre = totals.x_mean @ directions

    def of_block(part: Rows) -> Array:  # With no offset to cancel, centring the products will do.
        return centre_on(as_float64(part.X) @ directions, centre, part.weights).column_gram()

    return over_blocks(rows, of_block, operator.add)


def rough_axes(rows: Rows, count: int) -> Axes | None:
    """From float32 products, if they leave the first `count` values and the next five digits."""
    if count >= rows.X.shape[1] // 2 or (moments := rough_moments_of(rows)) is None:
        return None
    axes = _tall(rows, moments, moments.totals.multipliers(False), lambda values, strong: True)
    values = axes.values
    return axes if count < len(values) and values[count] > _ROUGH_SPREAD * values[0] else None


def _tall(rows: AnyRows, moments: Moments, multipliers: Array, suffice: Suffice) -> Axes:
    xp, totals = namespace(multipliers), moments.totals
    varies = to_host(multipliers) > 0
    used = np.flatnonzero(varies)
    if used.size == 0:
        return Axes(totals, multipliers, np.zeros(0), _from_right(np.zeros(0), moments.xx))
    scaled = moments.xx * multipliers * multipliers[:, None]
    values, vectors = eigh_descending(take(take(scaled, used), used, axis=1))
    vectors = take(vectors, np.maximum(np.cumsum(varies) - 1, 0))
    vectors = xp.where(multipliers[:, None] > 0, vectors, 0.0)

    def gram_within(weak: Array) -> Array:
        directions = multipliers[:, None] * weak
        # Rounding in ZᵀZ follows the columns' norms, so directions in faint columns have escaped.
        within = directions.T @ moments.xx @ directions
        exposure = xp.max(xp.sqrt(totals.x_squares) @ xp.abs(directions)) ** 2
        if float(exposure) < _MOST_EXPOSURE * float(xp.max(xp.linalg.diagonal(within))):
            return within
        return _gram_along(rows, totals, directions)

    values, vectors = _look_again(values, vectors, gram_within, suffice)
    values = values[: _resolved(values, totals)]
    return Axes(totals, multipliers, values, _from_right(values, vectors))


def _wide(rows: Rows, scale: bool, imposed: Array | None, suffice: Suffice) -> Axes:
    """Z is held in strips of columns, each centred and multiplied while it is in a core's cache."""
    xp, count, width = namespace(rows.Y), len(rows), rows.width
    strips = [slice(0, width)] if is_sparse(rows) else row_blocks(width, count, 2 * count)

    def summarise(strip: slice) -> tuple[list[Totals], list[Centred], Array]:
        totals, Z, _ = centred(replace(rows, X=rows.X[:, strip]))
        own = scaling(totals, scale, None if imposed is None else imposed[strip])
        if not bool(xp.all((own == 1) | (totals.x_squares == 0))):
            Z = Z.scaled(own)
        return [totals], [Z], Z.row_products(Z)

    with keeping_cores(len(strips) if count <= SMALL_EIGENPROBLEM else 1):
        each_totals, parts, product = parallel_reduce(summarise, add_each, strips)
        values, left = eigh_descending(product)

    def gram_within(weak: Array) -> Array:
        few = spans(weak.shape[1], 2**22 // strips[0].stop)

        def image(Z: Centred) -> Array:
            return xp.concat([Z.times(Z.transposed_times(weak[:, some])) for some in few], axis=1)

        return weak.T @ parallel_reduce(image, operator.add, parts)

    def transposed_times(mix: Array) -> Array:
        product = full((mix.shape[1], width), 0, mix)

        def fill(position: int) -> None:
            product[:, strips[position]] = parts[position].transposed_times(mix).T

        parallel_map(fill, range(len(strips)))
        return product.T

    totals = side_by_side(each_totals)
    most = count - rows.intercept  # Centring leaves one value zero, which needs no second look.
    values, left = _look_again(
        values, left, gram_within, lambda found, strong: strong >= most or suffice(found, strong)
    )
    values = values[: _resolved(values, totals)]
    leading = _from_left(transposed_times, values, left)
    return Axes(totals, scaling(totals, scale, imposed), values, leading)


def _first(vectors: Array, known: int, count: int) -> Array:
    """The first `count` columns, with zeros for those past the `known` ones."""
    if count <= known:
        return vectors[:, :count]
    zeros = full((vectors.shape[0], count - known), 0, vectors)
    return namespace(vectors).concat([vectors[:, :known], zeros], axis=1)


def _from_right(values: Host, right: Array) -> Callable[[int], Array]:
    return lambda count: _first(right, len(values), count).T


def _from_left(
    transposed_times: Callable[[Array], Array], values: Host, left: Array
) -> Callable[[int], Array]:
    """Vᵀ = Σ⁻¹UᵀZ."""

    def leading(count: int) -> Array:
        real = min(count, len(values))
        mix = left[:, :real] * like(values[:real] ** -0.5, left)
        right = transposed_times(_first(mix, real, count))
        if real and values[real - 1] < TRUSTED * values[0]:
            # Dividing by a tiny σ magnified the traces of the stronger directions.
            right[:, :real] = namespace(right).linalg.qr(right[:, :real])[0]
        return right.T

    return leading


def leading_axes(
    rows: AnyRows,
    scale: bool,
    wanted: Callable[[Totals, Array, Host], int],
    most_steps: int,
    seed: int,
) -> Axes:
    """By products with Z alone. `wanted` sees the totals, the multipliers and the values so far."""
    count, width = len(rows), rows.width
    whole, rng = None, np.random.default_rng(seed)
    if isinstance(rows, Rows) and is_sparse(rows):
        totals, whole, _ = centred(rows)
    else:
        totals = rows.reduce(totals_of, merge_totals)
    multipliers = totals.multipliers(scale)
    Z, column = whole and whole.scaled(multipliers), multipliers[:, None]
    by_rows = Z is not None and count < width

    def apply(vectors: Array) -> Array:
        if Z is None:  # One pass over the rows, with no centred copy of them.
            scaled = column * vectors
            return column * _sum_over_blocks(
                rows, totals, lambda block: block.transposed_times(block.times(scaled))
            )
        first, second = (Z.transposed_times, Z.times) if by_rows else (Z.times, Z.transposed_times)
        # SciPy's products use one core, and a few vectors at a time stay in its cache.
        parts = spans(vectors.shape[1], 8)
        return np.hstack(parallel_map(lambda part: second(first(vectors[:, part])), parts))

    pairs = leading_eigenpairs(
        apply,
        lambda k: like(rng.standard_normal((count if by_rows else width, k)), multipliers),
        lambda values: wanted(totals, multipliers, values),
        most_steps,
    )
    values = pairs.values[: _resolved(pairs.values, totals)]
    if Z and by_rows:
        leading = _from_left(Z.transposed_times, values, pairs.vectors)
    else:
        leading = _from_right(values, pairs.vectors)
    complete = len(values) < len(pairs.values)
    return Axes(totals, multipliers, values, leading, complete, pairs.converged)
