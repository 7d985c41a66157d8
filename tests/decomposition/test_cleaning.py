"""A cleaner replaces what is wrong, and only flags what is rare."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from shrinkage import RobustPCA
from shrinkage._decomposition.robust_pca import outlier_scores_of

pytestmark = pytest.mark.filterwarnings("ignore::shrinkage.DataWarning")


def related(rng, count=1500, width=12, noise=0.1):
    factors = rng.standard_normal((count, 2)) @ rng.uniform(0.3, 1, (2, width))
    return factors + noise * rng.standard_normal((count, width))


def assert_unharmed(X):
    model, observed = RobustPCA(scale=True).fit(X), ~np.isnan(X)
    assert np.mean(model.cleaned_[observed] != X[observed]) <= 5e-4
    assert (np.abs(np.nansum(model.cleaned_ - X, axis=0)) < 5e-3 * np.abs(np.nansum(X, 0))).all()
    return model


SOUND = {
    "lognormal": lambda rng: rng.lognormal(0, 1, (1500, 8)),
    "related lognormal": lambda rng: np.exp(related(rng, noise=0.3)),
    "mostly zeros": lambda rng: np.column_stack(
        [related(rng) + 9, (rng.random(1500) < 0.2) * rng.lognormal(2, 1, 1500)]
    ),
    "counts": lambda rng: rng.poisson(20 * np.exp(0.6 * related(rng, noise=0))).astype(float),
}


@pytest.mark.parametrize("table", SOUND.values(), ids=list(SOUND))
def test_long_tails_are_flagged_and_kept(rng, table):
    assert assert_unharmed(table(rng)).outliers_.any()


@pytest.mark.parametrize("file", ["concrete.csv", "spam.csv.gz", "wine_red.csv", "yeast.csv.gz"])
def test_real_tables_are_left_as_they_are(data_dir, file):
    assert_unharmed(pd.read_csv(data_dir / "tables" / file).select_dtypes("number").to_numpy(float))


@pytest.mark.parametrize(("share", "size"), [(3e-4, 5), (0.002, 3), (0.02, 1.5), (0.06, 3)])
def test_spikes_are_repaired_whether_few_or_many(rng, share, size):
    truth = related(rng)
    bad = rng.random(truth.shape) < share
    X = truth + bad * size * truth.std(axis=0) * rng.choice([-1, 1], truth.shape)
    cleaned = RobustPCA(scale=True).fit(X).cleaned_
    assert np.mean(np.abs(cleaned - truth)[bad] < 0.6) > 0.9
    assert np.mean(cleaned[~bad] != X[~bad]) < 5e-4


def test_a_cleaner_of_sound_rows_repairs_later_spikes(rng):
    truth = related(rng)
    bad = rng.random((500, 12)) < 0.02
    cleaned = RobustPCA(scale=True).fit(truth[:1000]).clean(truth[1000:] + 3 * bad)
    assert np.mean(np.abs(cleaned - truth[1000:])[bad] < 0.6) > 0.9


def test_spikes_in_a_real_log_are_repaired(data_dir, rng):
    (truth,) = np.load(data_dir / "matrices" / "hangzhou_metro.npz").values()
    bad = (rng.random(truth.shape) < 0.002) & ~np.isnan(truth)
    shifts = bad * rng.uniform(3, 6, truth.shape) * np.nanstd(truth, axis=0)
    cleaned = RobustPCA(scale=True).fit(truth + shifts).cleaned_
    assert np.mean(np.abs(cleaned - truth)[bad] < shifts[bad] / 2) > 0.9


def later(rng, change):
    """A cleaner of sound rows, and 300 later ones after a `change`, given the time from 0 to 1."""
    X = related(rng, 800)
    change(X[500:], np.linspace(0, 1, 300), rng)
    return RobustPCA(scale=True).fit(X[:500]), X[500:]


CHANGES = {
    "level": lambda X, time, rng: np.add(X[:, 0], 2, out=X[:, 0]),
    "drift": lambda X, time, rng: np.add(X[:, 0], 3 * time, out=X[:, 0]),
    "gain": lambda X, time, rng: np.multiply(X[:, 0], 1.8, out=X[:, 0]),
    "episode": lambda X, time, rng: np.add(X[:, 0], 2 * (time > 0.92), out=X[:, 0]),
    "new factor": lambda X, time, rng: np.add(X[:, :3], rng.normal(size=(300, 1)), out=X[:, :3]),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=list(CHANGES))
def test_later_rows_that_have_shifted_are_kept_and_their_gross_errors_repaired(rng, change):
    model, truth = later(rng, change)
    assert outlier_scores_of(model, truth, fitted=True).wrong.sum() > 15
    assert_array_equal(model.clean(truth), truth)
    bad = np.zeros(truth.shape, bool)
    bad[np.arange(0, 288, 8), np.arange(36) % 12] = True
    cleaned = model.clean(truth + 30 * bad)
    assert np.mean(np.abs(cleaned - truth)[bad] < 4) > 0.9
    assert_array_equal(cleaned[~bad], truth[~bad])


@pytest.mark.parametrize("rows", [slice(100, 120), slice(0, 150), slice(None)])
def test_a_later_run_of_gross_errors_is_repaired(rng, rows):
    model, truth = later(rng, lambda *_: None)
    X = truth.copy()
    X[rows, 4] = -999
    assert np.abs(model.clean(X) - truth).max() < 0.6


def test_one_later_row_keeps_cells_that_agree_and_a_close_relation_that_has_slipped(rng):
    X = related(rng, 600)
    X[:, 1] = X[:, 0] + 0.005 * rng.standard_normal(600)
    model, row = RobustPCA(scale=True).fit(X[1:]), X[:1]
    slipped, together, wrong = row + np.pad([[0.15, 0], [3, 3], [3, 0]], ((0, 0), (0, 10)))[:, None]
    for kept in slipped, together:
        assert outlier_scores_of(model, kept).cell_flags.any()
        assert_array_equal(model.clean(kept), kept)
    assert np.abs(model.clean(wrong) - row).max() < 0.1
