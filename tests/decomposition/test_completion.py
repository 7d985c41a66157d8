import cvxpy as cp
import numpy as np
import pytest

from shrinkage._decomposition import completion
from shrinkage._decomposition.completion import (
    DenseSolver,
    SparseSolver,
    ThinSVD,
    cells_where,
    norm_bound,
)

each_solver = pytest.mark.parametrize(
    "make",
    [DenseSolver, lambda cells: SparseSolver(cells, min(cells.shape), 0)],
    ids=["dense", "sparse"],
)


def example(rng, shape, share=0.6):
    X = rng.normal(size=(shape[0], 3)) @ rng.normal(size=(3, shape[1])) + rng.normal(size=shape) / 3
    seen = rng.random(shape) < share
    return X * seen, seen


def verify(X, seen, alpha, result):
    """Check the whole certificate from the returned factors alone."""
    matrix, certificate = result.matrix, result.certificate
    L = (matrix.left * matrix.values) @ matrix.right.T
    residual = (X - L) * seen
    V = result.dual_scale * residual
    assert np.linalg.norm(V, 2) <= alpha * (1 + 1e-12)
    assert certificate.lower_bound == pytest.approx(np.vdot(V, X) - np.vdot(V, V) / 2)
    objective = np.vdot(residual, residual) / 2 + alpha * np.linalg.norm(L, "nuc")
    assert certificate.objective == pytest.approx(objective)


@each_solver
@pytest.mark.parametrize("shape", [(20, 8), (8, 20)])
@pytest.mark.parametrize("alpha", [0.2, 3, 100])
def test_matches_cvxpy(rng, make, shape, alpha):
    X, seen = example(rng, shape)
    result = make(cells_where(seen, X)).solve(alpha, ThinSVD.zero(shape), 1e-7, 5000)
    verify(X, seen, alpha, result)
    L = cp.Variable(shape)
    cost = cp.sum_squares(cp.multiply(seen, X - L)) / 2 + alpha * cp.normNuc(L)
    best = cp.Problem(cp.Minimize(cost)).solve(solver="SCS", eps=1e-9)
    assert result.certificate.converged
    assert result.certificate.objective == pytest.approx(best, rel=1e-6)


@each_solver
@pytest.mark.parametrize(("tol", "steps"), [(1e-3, 1), (0.03, 500), (1e-3, 500)])
@pytest.mark.parametrize("alpha", [2, 8])
def test_the_dual_point_is_feasible_wherever_the_solver_stops(rng, make, tol, steps, alpha):
    X, seen = example(rng, (250, 120), 0.2)
    result = make(cells_where(seen, X)).solve(alpha, ThinSVD.zero(X.shape), tol, steps)
    verify(X, seen, alpha, result)
    assert result.certificate.converged == (steps > 1)


def test_too_few_directions_give_an_honest_certificate(rng):
    X, seen = example(rng, (100, 60))
    result = SparseSolver(cells_where(seen, X), 2, 0).solve(1.0, ThinSVD.zero(X.shape), 1e-3, 100)
    verify(X, seen, 1.0, result)
    assert result.matrix.rank <= 2
    assert not result.certificate.converged


@pytest.mark.parametrize("accuracy", [1e-2, 1e-6])
def test_the_spectral_norm_is_bounded_from_above(rng, accuracy):
    for _ in range(10):
        seen = rng.random((300, 200)) < 0.05
        X = rng.normal(size=seen.shape) * seen
        exact = np.linalg.norm(X, 2)
        assert exact <= norm_bound(cells_where(seen, X), rng, accuracy) <= exact * (1 + accuracy)


@pytest.mark.parametrize("shape", [(150, 120), (120, 150)])
@pytest.mark.parametrize(("alpha", "tol"), [(200, 1e-3), (8, 1e-7), (4.5, 1e-3), (1, 1e-3)])
def test_krylov_steps_reach_the_optimum_of_full_ones(rng, monkeypatch, shape, alpha, tol):
    X, seen = example(rng, shape)
    full = DenseSolver(cells_where(seen, X)).solve(alpha, ThinSVD.zero(shape), tol, 200)
    monkeypatch.setattr(completion, "_SMALL_SIDE", 0)
    result = DenseSolver(cells_where(seen, X)).solve(alpha, ThinSVD.zero(shape), tol, 200)
    verify(X, seen, alpha, result)
    assert result.certificate.converged
    assert result.certificate.objective == pytest.approx(full.certificate.objective, rel=tol)


@pytest.mark.parametrize("columns", [0, 2, 120])
@pytest.mark.parametrize("steps", [1, 50])
def test_krylov_steps_keep_a_true_bound_on_degenerate_matrices(rng, monkeypatch, columns, steps):
    monkeypatch.setattr(completion, "_SMALL_SIDE", 0)
    X = np.outer(rng.normal(size=150), np.arange(120) < columns)
    seen = np.ones(X.shape, bool)
    result = DenseSolver(cells_where(seen, X)).solve(1.0, ThinSVD.zero(X.shape), 1e-6, steps)
    verify(X, seen, 1.0, result)
    assert result.matrix.rank == min(columns, 1)


@pytest.mark.parametrize("share", [0.5, 0.9999, 1.0001])
def test_a_guess_at_the_spectral_norm_is_kept_only_if_it_is_a_bound(rng, share):
    X = rng.normal(size=(90, 70))
    exact = np.linalg.norm(X, 2)
    assert completion._dense_norm_bound(X, share * exact) == pytest.approx(max(share, 1) * exact)
