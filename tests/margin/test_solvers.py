from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from shrinkage._base.losses import HINGE, LOGISTIC, LOSSES, SQUARE
from shrinkage._margin import spaces
from shrinkage._margin.ascent import coordinate_ascent
from shrinkage._margin.problem import MarginProblem, OneVsRest
from shrinkage._margin.solvers import newton
from shrinkage._margin.spaces import DualSpace, PrimalSpace
from shrinkage._margin.tuning import FoldProblems

from .datasets import weighted

CONVEX = [loss for loss in LOSSES.values() if loss.conjugate]
SPACES = {
    "dense": PrimalSpace,
    "sparse": lambda X: PrimalSpace(sparse.csr_array(X)),
    "gram": lambda X: DualSpace(X @ X.T),
}


def each(losses):
    return pytest.mark.parametrize("loss", losses, ids=lambda loss: loss.name)


@pytest.mark.parametrize("miss", [0, 0.02, -0.04, 5])
def test_the_hinges_intercept_beats_every_kink(miss, rng):
    X, signs, weights = weighted(rng)

    def total(intercept):
        return weights @ HINGE.value(signs * (X[:, 0] + intercept))

    best = min(signs - X[:, 0], key=total)
    problem = MarginProblem(PrimalSpace(X), HINGE, signs, weights, 1.0, True)
    found = problem.polished(problem.at(np.eye(X.shape[1])[0], best + miss)).intercept
    assert total(found) == pytest.approx(total(best), rel=1e-12)


@each(CONVEX)
@pytest.mark.parametrize("intercept", [True, False])
def test_both_solvers_meet_in_every_space(loss, intercept, rng):
    X, signs, weights = weighted(rng)
    weights[:5], offset = 0, 0.3 * rng.standard_normal(len(X))
    solutions = [
        solver(
            MarginProblem(space(X), loss, signs, weights, 10.0, intercept, offset), None, 1e-7, 500
        )
        for name, space in SPACES.items()
        for solver in (newton, coordinate_ascent)
        if solver is newton or loss.is_hinge_like or name == "gram"
    ]
    least = min(solution.certificate.objective for solution in solutions)
    for solution in solutions:
        assert solution.certificate.lower_bound <= least * (1 + 1e-12)
        assert solution.certificate.objective == pytest.approx(least, rel=1e-4)
        assert_allclose(solution.point.scores, solutions[0].point.scores, atol=0.01)


@each(CONVEX)
@pytest.mark.parametrize("space", SPACES)
def test_a_sampled_or_diagonal_hessian_reaches_the_same_optimum(loss, space, rng, monkeypatch):
    X, signs, weights = weighted(rng, 120, 10)
    problem = MarginProblem(SPACES[space](X), loss, signs, weights, 0.5, True)
    exact = newton(problem, None, 1e-8, 500).certificate
    monkeypatch.setattr(type(problem.space), "max_hessian_rows", 30)
    monkeypatch.setattr(spaces, "_MAX_FACTORISED_COLUMNS", 5 if space == "sparse" else 3000)
    rough = newton(problem, None, 1e-8, 500).certificate
    assert rough.converged
    assert rough.objective == pytest.approx(exact.objective, rel=1e-7)


@pytest.mark.parametrize(("loss", "error"), [(SQUARE, 1e-8), (LOGISTIC, 0.03)])
@pytest.mark.parametrize("space", SPACES)
def test_approximate_leave_one_out_is_near_real_refits(loss, error, space, rng):
    X, signs, weights = weighted(rng, 50)
    whole = OneVsRest(SPACES[space](X), loss, signs[:, None], weights, True)
    refits = []
    for row in range(len(X)):
        problem = replace(whole, weights=weights * (np.arange(len(X)) != row)).problem(0, 2.0)
        point = newton(problem, None, 1e-12, 100).point
        refits.append(point.scores[row] + point.intercept)
    guesses = FoldProblems.of(whole, None).solve(np.array([2.0])).decisions[:, 0]
    assert_allclose(guesses, refits, atol=error)
