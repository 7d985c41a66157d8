"""A penalised fit's objective and a feasible dual point, evaluated on the rows themselves."""

from dataclasses import dataclass, replace
from functools import partial

from shrinkage._core.base.arrays import EPS, Array, inner, namespace
from shrinkage._core.base.certificate import Certificate, certify, under_cap
from shrinkage._core.data.pieces import Pieces, add_each
from shrinkage._core.data.rows import Centred
from shrinkage._core.data.scattered import Piece, Scattered
from shrinkage._core.data.summaries import Totals
from shrinkage._core.linear.factorisation import Factorisation
from shrinkage._core.penalised.reduced import Solution
from shrinkage._core.penalised.search import Follower


@dataclass(frozen=True)
class _Part:
    """Z, Yc, √w and the dual point V on some of the rows."""

    Z: Centred
    Y: Array
    roots: Array
    dual: Array

    @classmethod
    def of(cls, totals: Totals, multipliers: Array, weights: Array, piece: Piece) -> "_Part":
        """V starts as the residual."""
        rows = piece.rows
        Z = totals.inputs(rows).scaled(multipliers)
        Y = totals.targets(rows)
        return cls(Z, Y, rows.root_weights[:, None], Y - Z.times(weights))

    def sums(self) -> tuple[Array, Array, float, float]:
        """ZᵀV, √wᵀV, ‖V‖² and ⟨V, Yc⟩."""
        V = self.dual
        return self.Z.transposed_times(V), self.roots.T @ V, inner(V, V), inner(V, self.Y)

    def less(self, weights: Array, level: Array) -> "_Part":
        return replace(self, dual=self.dual - self.Z.times(weights) - self.roots * level)

    def unweighted(self, factor: float) -> Array:
        return factor * self.roots * self.dual


def prove(
    rows: Scattered, whole: Factorisation, follower: Follower, alpha: float, solution: Solution
) -> tuple[Pieces, Certificate]:
    """V is the residual outside the span of U, and the solver's dual point within it."""
    totals, xp = whole.totals, namespace(solution.weights)
    parts = rows.pieces.map(partial(_Part.of, totals, whole.multipliers, solution.weights))
    products, level, size, match = parts.reduce(_Part.sums, add_each)
    objective = size / 2 + alpha * solution.norm
    singular = xp.sqrt(whole.spectrum.values)[:, None]
    for _ in range(2):  # The second pass removes the rounding of the first.
        excess = whole.directions.along(products) / singular - solution.dual
        step, level = whole.directions.combine(excess / singular), level / totals.weight
        parts = parts.map(partial(_Part.less, weights=step, level=level * float(rows.intercept)))
        products, level, size, match = parts.reduce(_Part.sums, add_each)
    rounding = 8 * EPS * (whole.spectrum.extent[1] * size) ** 0.5
    reach = follower.problem.dual_norm(products)
    factor = alpha / reach if alpha > 0 and reach > alpha + rounding else 1.0
    bound, baseline = factor * (match - factor * size / 2), float(xp.sum(totals.y_squares)) / 2
    certificate = certify(objective, bound, baseline, follower.settings.tol, solution.iterations)
    duals = parts.map(partial(_Part.unweighted, factor=factor if bound >= 0 else 0.0))
    return duals, under_cap(certificate, solution.size) if solution.capped else certificate
