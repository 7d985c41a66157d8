import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import shrinkage as sh
from shrinkage._data.folds import duplicate_labels


@pytest.mark.parametrize("form", [np.asarray, np.float32, np.asfortranarray, sparse.csr_array])
@pytest.mark.parametrize("width", [1, 5, 40])
@pytest.mark.parametrize("times", [2, 10])
def test_duplicates_are_labelled_in_order(rng, form, width, times):
    X, Y = rng.standard_normal((50, width)), rng.integers(2, size=(50, 1))
    order = np.r_[np.arange(50), rng.permutation(50 * (times - 1)) % 50]
    assert duplicate_labels(form(X), Y) is None
    assert_array_equal(duplicate_labels(form(X[order]), Y[order]), order)
    assert_array_equal(duplicate_labels(form(X[order]), Y[order, :0]), order)


def test_one_duplicate_among_many_rows_is_found(rng):
    X, order = rng.standard_normal((500, 3)), np.r_[np.arange(500), 7]
    assert_array_equal(duplicate_labels(X[order], X[order, :1]), order)


def test_a_replicated_design_has_duplicates_only_if_its_targets_repeat_too(rng):
    X, Y = np.tile(np.indices((4, 4, 3)).reshape(3, -1).T, (3, 1)), rng.random((144, 1))
    assert duplicate_labels(X, Y) is None
    assert_array_equal(
        duplicate_labels(np.tile(X, (2, 1)), np.tile(Y, (2, 1))), np.arange(288) % 144
    )


@pytest.mark.parametrize("levels", [2, 4, 6, 10])
@pytest.mark.parametrize("one_hot", [False, True])
def test_categories_that_repeat_by_chance_are_not_duplicates(rng, levels, one_hot):
    X = rng.integers(levels, size=(1000, 3))
    Y = 1.0 * (X[:, :1] + rng.normal(0, levels / 3, (1000, 1)) > levels / 2)
    labels = duplicate_labels(np.eye(levels)[X].reshape(1000, -1) if one_hot else X, Y)
    assert labels is None or labels.max() > 980


@pytest.mark.parametrize(
    "model", [sh.GroupLasso(), sh.PrincipalComponentRegression(), sh.Ridge(loss="huber")], ids=repr
)
def test_the_groups_of_a_sorted_table_are_not_merged_into_whole_classes(rng, model):
    classes = np.repeat(np.arange(5), 40)
    X = 4 * np.eye(5)[classes] + rng.standard_normal((200, 5))
    y = np.array([3.0, -2, 4, -5, 1])[classes]
    assert model.fit(X, y, groups=np.arange(200) // 4).score(X, y) > 0.7
