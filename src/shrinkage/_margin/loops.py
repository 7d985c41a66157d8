"""Compiled loops that update a model one row at a time. Importing this module imports Numba.

The `matrix` is Φ and the `state` is w or, if `is_dual`, they are K and the rows' scores. Either
way, an update adds a row of the matrix to the state.
"""

import pickle
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.core.cgutils import ir
from numba.extending import intrinsic
from numpy.typing import NDArray

from shrinkage._base.losses import MAX_EXPONENT, Loss
from shrinkage._utils.compiled import compiled

# The values, columns and row starts of a CSR matrix. A dense one has no columns. Positions are
# unsigned, which spares Numba a check for negative ones at each entry.
FlatMatrix = tuple[NDArray, NDArray, NDArray]

# Rule of thumb. In dual form, reading a row is far cheaper than updating it, so a row is updated
# only if it offers this share of the best gain.
_MIN_GAIN_SHARE = 0.2
# A hinge's dual then moves this many times as far as is best for it alone. On four data sets that
# saved 4% to 26% of the updates.
_OVER_RELAXATION = 1.2
# In primal form a dual repeats this share of its last change. On nine sparse problems, 0.5 saved
# up to two thirds of the sweeps and never added a tenth. At 0.7 some took twice as many.
_MOMENTUM = 0.45
# Rule of thumb: a row at a bound is set aside once it is this many times further from the kink
# than is typical of the rows that move.
_SHRINKING = 3.0
# Rules of thumb. In primal form a round ends at this share of its first gap, or after the work of
# so many passes over the rows: by then, rows that it set aside may need to move.
_ROUND_GAP_SHARE, _ROUND_PASSES = 0.005, 8
# Rule of thumb: how many rows ahead of its turn a row's entries are fetched into the cache.
_LOOKAHEAD = 4
# Rule of thumb: later sweeps correct a coordinate that is solved only to this change of margin.
# The limit on the steps is enough for bisection alone, as float64 has 53 bits.
_MARGIN_TOL, _MAX_COORDINATE_STEPS = 0.03, 60
# Any value far from float64's underflow would do. Below it, a pending decay is applied.
_MIN_SCALE = 1e-50

# For the work on one row, where a call would cost as much, and so would counting references to the
# arrays. It takes on its caller's other options.
_INLINED: dict[str, Any] = {"forceinline": True, "_nrt": False}
_inlined = numba.njit(**_INLINED)


class CompiledLoss(NamedTuple):
    """A `Loss` with C function pointers, so that one cached build of a loop serves every loss."""

    gradient: Callable[[float], float]
    curvature: Callable[[float], float]
    lowest: float
    highest: float
    dual_at_zero: float
    is_hinge_like: bool
    is_squared_error: bool


@cache
def compile_loss(loss: Loss) -> CompiledLoss:
    gradient = curvature = _function_pointer(loss.gradient, f"{loss.name}_gradient")
    if loss.curvature and not loss.is_squared_error:  # For the others, no loop calls it.
        curvature = _function_pointer(loss.curvature, f"{loss.name}_curvature")
    lowest, highest, at_zero = map(float, (*loss.dual_range, loss.dual(0.0)))
    return CompiledLoss(
        gradient, curvature, lowest, highest, at_zero, loss.is_hinge_like, loss.is_squared_error
    )


def _function_pointer(function: Any, name: str) -> Any:
    # Numba links cached code by the function's name, which all lambdas share.
    named = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    named.__qualname__ = name
    try:
        return numba.cfunc("float64(float64)", cache=not function.__closure__)(named).ctypes
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):  # The cache is unusable.
        return numba.cfunc("float64(float64)")(named).ctypes


@compiled
def _best_dual(loss: CompiledLoss, margin: float, dual: float, influence: float) -> float:
    """The dual's maximum along one coordinate: the a with a = −ℓ′(margin + influence (a − dual)).

    Where there is no closed form, by Newton's method on the margin, within a bracket. For a
    hinge, a little beyond the maximum.
    """
    if loss.is_hinge_like:
        step = _OVER_RELAXATION * (1 - margin) / influence
        return min(max(dual + step, loss.lowest), loss.highest)
    without = margin - influence * dual
    if loss.is_squared_error:
        return 2 * (1 - without) / (1 + 2 * influence)
    low, high = without + influence * loss.lowest, without + influence * loss.highest
    if low == -np.inf:
        low = min(without, 0.0)
    if high == np.inf:
        high = max(without, 0.0) + influence * loss.dual_at_zero
    margin = min(max(margin, low), high)
    for _ in range(_MAX_COORDINATE_STEPS):
        dual = -loss.gradient(margin)
        curvature = loss.curvature(dual)
        step = (without + influence * dual - margin) / (1 + influence * curvature)
        if abs(step) < _MARGIN_TOL or margin > MAX_EXPONENT:
            return min(max(dual - curvature * step, loss.lowest), loss.highest)
        low, high = (margin, high) if step > 0 else (low, margin)
        margin = margin + step if low < margin + step < high else (low + high) / 2
    return dual


def _type_prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    """Asks the processor to fetch `array[index]` into its cache, without waiting for it."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        start = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(start, [arguments[1]]), ir.IntType(8).as_pointer())
        flag = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, flag, flag, flag])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        builder.call(function, [address, flag(0), flag(3), flag(1)])  # To read, to keep, data.

    return numba.void(array, index), generate


_prefetch: Any = intrinsic(_type_prefetch)


@_inlined
def _score(matrix: FlatMatrix, is_dual: bool, row: int, state: NDArray) -> float:
    if is_dual:
        return state[row]
    values, columns, starts = matrix
    start, stop, total = starts[row], starts[row + 1], 0.0
    if len(columns):
        for k in range(start, stop):
            total += values[k] * state[columns[k]]
    else:
        for k in range(stop - start):
            total += values[start + k] * state[k]
    return total


@_inlined
def _add_row(matrix: FlatMatrix, row: int, amount: float, state: NDArray) -> None:
    values, columns, starts = matrix
    start, stop = starts[row], starts[row + 1]
    if len(columns):
        for k in range(start, stop):
            state[columns[k]] += amount * values[k]
    else:
        for k in range(stop - start):
            state[k] += amount * values[start + k]


@_inlined
def _add_four_rows(matrix: NDArray, rows: NDArray, amounts: NDArray, state: NDArray) -> None:
    """And clears the `amounts`. From memory, this takes half the time of a row at a time."""
    i, j, k, m = rows[0], rows[1], rows[2], rows[3]
    a, b, c, d = amounts[0], amounts[1], amounts[2], amounts[3]
    for column in range(len(state)):
        first = a * matrix[i, column] + b * matrix[j, column]
        state[column] += first + c * matrix[k, column] + d * matrix[m, column]
    amounts[0] = amounts[1] = amounts[2] = amounts[3] = 0


@compiled
def combine_rows(matrix: NDArray, coef: NDArray) -> NDArray:
    """coef @ matrix, for a dense matrix of any type. It reads only the rows that count."""
    result, rows, amounts, pending = np.zeros(matrix.shape[1]), np.zeros(4, np.intp), np.zeros(4), 0
    for row in np.flatnonzero(coef):
        rows[pending], amounts[pending], pending = row, coef[row], (pending + 1) % 4
        if not pending:
            _add_four_rows(matrix, rows, amounts, result)
    _add_four_rows(matrix, rows, amounts, result)
    return result


@_inlined
def _shuffle(rows: NDArray, count: int, seed: np.uint64) -> np.uint64:
    """The first `count`, by Knuth's linear congruential generator. Returns its next seed."""
    for last in range(count - 1, 0, -1):
        seed = seed * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
        other = (seed >> np.uint64(32)) * np.uint64(last + 1) >> np.uint64(32)
        rows[last], rows[other] = rows[other], rows[last]
    return seed


@compiled
def primal_sweeps(
    matrix: FlatMatrix,
    diagonal: NDArray,
    means: NDArray,
    penalty: float,
    dual_range: tuple[float, float],
    rows: NDArray,
    factors: NDArray,
    offsets: NDArray,
    duals: NDArray,
    state: NDArray,
    intercept: float,
    enough_gap: float,
) -> float:
    """As `dual_sweeps`, for a hinge: in random order, with momentum, and on ever fewer rows.

    Each sweep adds up its rows' terms of the duality gap over 2α. The round ends early if that has
    halved and is below `enough_gap`.
    """
    (values, columns, starts), (lowest, highest) = matrix, dual_range
    total, constant = np.sum(factors * duals), means.mean() + penalty
    changes, momentum, clearance = np.zeros(len(duals)), _MOMENTUM, np.inf
    count, visits, seed = len(rows), 0, np.uint64(len(rows))
    while visits < _ROUND_PASSES * len(duals):
        seed = _shuffle(rows, count, seed)
        gap, gain, squares, moved, kept = 0.0, 0.0, 0.0, 0, 0
        for position in range(count):
            # In random order, waiting for memory would take two thirds of the time.
            if len(columns) and position + 2 * _LOOKAHEAD < count:
                i = rows[position + 2 * _LOOKAHEAD]
                _prefetch(starts, i)
                _prefetch(diagonal, i)
                _prefetch(means, i)
                _prefetch(factors, i)
                _prefetch(offsets, i)
                _prefetch(duals, i)
                _prefetch(changes, i)
                i = rows[position + _LOOKAHEAD]
                for k in range(np.int64(starts[i]), np.int64(starts[i + 1]) + 7, 8):
                    _prefetch(values, k)
                    _prefetch(columns, k)
            i = rows[position]
            dual, size = duals[i], abs(factors[i])
            shift = offsets[i] + intercept + (constant - means[i]) * total
            slope = 1 - np.sign(factors[i]) * (_score(matrix, False, i, state) + shift)
            if (dual == lowest and slope < -clearance) or (dual == highest and slope > clearance):
                continue
            rows[kept], kept = i, kept + 1
            gap += size * slope * ((highest if slope > 0 else lowest) - dual)
            influence = size * max(diagonal[i] - 2 * means[i] + constant, 1e-100)
            best = min(max(dual + slope / influence + momentum * changes[i], lowest), highest)
            change = best - dual
            changes[i] = change if lowest < best < highest else 0.0
            if change:
                _add_row(matrix, i, factors[i] * change, state)
                duals[i], total = best, total + factors[i] * change
                intercept -= means[i] * factors[i] * change
                gain += size * change * (slope - influence * change / 2)
                squares, moved = squares + slope * slope, moved + 1
        intercept += penalty * total
        if not visits:
            enough_gap = max(min(enough_gap, gap / 2), _ROUND_GAP_SHARE * gap)
        visits, count = visits + count, kept
        if gap <= enough_gap or not moved:
            break
        momentum = _MOMENTUM if gain > 0 else 0.0
        clearance = _SHRINKING * np.sqrt(squares / moved)
    return intercept


@compiled
def dual_sweeps(
    matrix: NDArray,
    unit: float,
    diagonal: NDArray,
    means: NDArray,
    penalty: float,
    loss: CompiledLoss,
    rows: NDArray,
    factors: NDArray,
    offsets: NDArray,
    duals: NDArray,
    state: NDArray,
    intercept: float,
    max_updates: int,
) -> float:
    """Raise the dual along the coordinates that gain most, with β = factors · duals. Returns b.

    The intercept b is the multiplier of the constraint Σβ = 0, in an augmented Lagrangian with this
    `penalty`. The kernel, `unit` times the matrix, is centred by its row `means`, which changes
    nothing once Σβ = 0.
    """
    total, constant = np.sum(factors * duals), means.mean() + penalty
    threshold, largest, updates = np.inf, 1.0, 0
    # Updates reach the state four at a time. Until then, only a promising row is told of them.
    waiting, amounts, pending = np.zeros(4, np.intp), np.zeros(4), 0
    while updates < max_updates and largest > 0:
        largest, known_total, known_intercept = 0.0, total, intercept
        for i in rows:
            sign, dual, lever = np.sign(factors[i]), duals[i], constant - means[i]
            margin = sign * (state[i] + offsets[i] + known_intercept + lever * known_total)
            if loss.is_hinge_like and dual == loss.lowest and margin >= 1:
                continue
            squared_norm = max(diagonal[i] - 2 * means[i] + constant, 1e-100)
            influence = abs(factors[i]) * squared_norm
            best = _best_dual(loss, margin, dual, influence)
            if pending and (factors[i] * (best - dual)) ** 2 * squared_norm > threshold:
                score = state[i] + offsets[i] + intercept + lever * total
                for k in range(pending):
                    score += amounts[k] * matrix[waiting[k], i]
                best = _best_dual(loss, sign * score, dual, influence)
            change = factors[i] * (best - dual)
            gain = change * change * squared_norm
            largest = max(largest, gain)
            if gain > threshold:
                duals[i], total, updates = best, total + change, updates + 1
                intercept -= means[i] * change
                waiting[pending], amounts[pending], pending = i, unit * change, (pending + 1) % 4
                if not pending:
                    _add_four_rows(matrix, waiting, amounts, state)
                    known_total, known_intercept = total, intercept
        if pending:
            _add_four_rows(matrix, waiting, amounts, state)
        intercept += penalty * total
        threshold, updates, pending = _MIN_GAIN_SHARE * largest, updates + 1, 0
    return intercept


@compiled
def sgd_pass(
    matrix: FlatMatrix,
    is_dual: bool,
    gradient: Callable[[float], float],
    is_squared_error: bool,
    targets: NDArray,
    order: NDArray,
    rates: NDArray,
    decays: NDArray,
    bias: float,
    state: NDArray,
    dual_coef: NDArray,
) -> tuple[float, int]:
    """For each row i in `order`: w ← (1 − decay)w + rate cᵢΦᵢ and b ← b + rate cᵢ bias.

    cᵢ is the loss's negative gradient in the score, and b is the state's last entry. Returns the
    product of the factors 1 − decay, and the number of updates.
    """
    scale, applied, updates = 1.0, 1.0, 0
    for step, row in enumerate(order):
        score, target = scale * _score(matrix, is_dual, row, state) + state[-1], targets[row]
        descent = 2 * (target - score) if is_squared_error else -target * gradient(target * score)
        scale *= 1 - decays[step]
        if abs(scale) < _MIN_SCALE:
            state[:-1] *= scale
            dual_coef[:] *= scale  # Without [:], Numba would count a reference for every row.
            applied, scale = applied * scale, 1.0
        if descent != 0:
            _add_row(matrix, row, rates[step] * descent / scale, state)
            dual_coef[row] += rates[step] * descent / scale
            state[-1] += rates[step] * descent * bias
            updates += 1
    state[:-1] *= scale
    dual_coef[:] *= scale
    return applied * scale, updates


@compiled
def minover_steps(
    matrix: FlatMatrix,
    is_dual: bool,
    signs: NDArray,
    steps: int,
    per_class: bool,
    state: NDArray,
    dual_coef: NDArray,
) -> None:
    """At each step, add the row of least margin or, if `per_class`, that of each class."""
    least, worst = np.empty(2), np.zeros(2, np.int64)
    for _ in range(steps):
        least[:] = np.inf
        for i in range(len(signs)):
            margin = signs[i] * _score(matrix, is_dual, i, state)
            side = int(per_class and signs[i] > 0)
            if margin < least[side]:
                least[side], worst[side] = margin, i
        for i in worst[: 1 + per_class]:
            _add_row(matrix, i, signs[i], state)
            dual_coef[i] += signs[i]
