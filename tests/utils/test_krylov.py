import array_api_strict
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from shrinkage._utils.arrays import from_numpy, namespace, to_numpy
from shrinkage._utils.krylov import conjugate_gradients, leading_eigenpairs

pytestmark = pytest.mark.filterwarnings("error")


def planted(rng, values):
    vectors = np.linalg.qr(rng.standard_normal((len(values), len(values))))[0]
    return vectors * values @ vectors.T


def solve(A, b, inverse=None, max_iter=100):
    xp = namespace(b)

    def product(matrix):
        def apply(vectors):
            image = vectors if matrix is None else from_numpy(matrix, b) @ vectors
            return image, xp.sum(image * vectors, axis=0)

        return apply

    def converged(remaining, decrease):
        return bool(xp.all(remaining <= 1e-22 * decrease))

    return conjugate_gradients(product(A), product(inverse), b, b * 0, converged, max_iter)


def test_it_takes_a_step_for_each_distinct_eigenvalue(rng):
    A, b = planted(rng, np.repeat([1.0, 3.0, 20.0], 10)), rng.standard_normal(30)
    x, decrease, steps = solve(A, b)
    assert_allclose(A @ x, b, atol=1e-10)
    assert decrease == pytest.approx(b @ x)
    assert steps == 3
    assert solve(A, b, np.linalg.inv(A))[2] == 1
    assert solve(A, b, max_iter=2)[2] == 2


def test_columns_on_a_device_are_separate_systems(rng):
    A, B = planted(rng, np.linspace(1, 9, 12)), rng.standard_normal((12, 3)) * [1e6, 0, 1e-6]
    on_device = array_api_strict.asarray(B, device=array_api_strict.Device("device1"))
    assert_allclose(to_numpy(solve(A, on_device)[0]), np.linalg.solve(A, B), rtol=1e-7)


def test_it_stops_where_there_is_no_curvature():
    x, _, steps = solve(np.zeros((2, 2)), np.ones(2))
    assert_array_equal(x, 0)
    assert steps == 0


@pytest.mark.parametrize("width", [None, 4])
@pytest.mark.parametrize(
    "values",
    [
        np.linspace(2, 1, 200),
        np.r_[np.full(9, 3.0), np.linspace(2, 0, 191)],
        np.repeat([2.0, 1.0], [20, 180]),
        np.r_[3.0, 2.0, 1.0, np.zeros(197)],
        np.r_[1e10, 1 / np.arange(1, 200)],
    ],
    ids=["flat", "repeated", "two values", "low rank", "dominated"],
)
def test_the_leading_eigenpairs_are_the_planted_ones(rng, values, width):
    A = np.diag(values)
    pairs = leading_eigenpairs(
        lambda V: A @ V, lambda k: rng.standard_normal((200, k)), lambda _: 12, 200, width=width
    )
    found, vectors = pairs.values[:12], pairs.vectors[:, : min(12, np.count_nonzero(values))]
    assert pairs.converged
    assert_allclose(found, values[:12], rtol=1e-8, atol=1e-20)
    assert_allclose(vectors.T @ vectors, np.eye(vectors.shape[1]), atol=1e-10)
    assert_allclose(np.sum(vectors * (A @ vectors), axis=0), values[: vectors.shape[1]], rtol=1e-8)
