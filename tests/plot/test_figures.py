"""Each figure shows the right numbers, read back from its axes."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import sparse, stats

import shrinkage
from shrinkage import InputError, plot
from shrinkage._tabular.prediction import ensemble_of
from shrinkage._tabular.single_model import SingleModelRegressor


def fresh():
    return Figure().subplots()


def texts(labels):
    return [label.get_text() for label in labels]


@pytest.fixture(scope="module")
def table():
    """y rises by 2 for each unit of dose, and by 5 at the north site."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "idle": rng.standard_normal(120),
            "dose": rng.uniform(10, 20, 120),
            "site": rng.choice(["north", "south"], 120),
            "day": pd.Timestamp("2025-01-01") + pd.to_timedelta(rng.integers(300, size=120), "D"),
        }
    )
    return X, 2 * X["dose"] + 5 * (X["site"] == "north") + 0.1 * rng.standard_normal(120)


@pytest.fixture(scope="module")
def regressor(table):
    return shrinkage.TableRegressor("quick").fit(*table)


@pytest.fixture(scope="module")
def classifier():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((600, 2))
    y = np.where(rng.random(600) < 1 / (1 + np.exp(-2 * X[:, 0])), "yes", "no")
    return shrinkage.TableClassifier("quick").fit(X, y), X


@pytest.fixture
def problem(rng):
    X = rng.standard_normal((50, 4)) * [3, 2, 1, 0.3]
    return X, X[:, 1] - X[:, 2] + rng.standard_normal(50)


def test_held_out_shows_a_table_models_own_record(regressor, table):
    dots = plot.held_out(regressor, ax=fresh()).collections[0].get_offsets()
    np.testing.assert_allclose(np.sort(dots[:, 1]), np.sort(table[1]))
    np.testing.assert_allclose(dots[:, 0], dots[:, 1], atol=1)


def test_held_out_shows_real_refits_of_ridge(problem):
    X, y = problem
    dots = plot.held_out(shrinkage.Ridge(3.0).fit(X, y), y, fresh()).collections[0].get_offsets()
    without_first = shrinkage.Ridge(3.0).fit(X[1:], y[1:]).predict(X[:1])
    np.testing.assert_allclose(dots[dots[:, 1] == y[0], 0], without_first)


def test_confusion_and_calibration_agree(classifier):
    counts = np.reshape(texts(plot.confusion(classifier[0], fresh()).texts), (2, 2)).astype(int)
    assert 0.7 < counts.trace() / counts.sum() < 0.85  # The best possible is 0.78.
    ax = plot.calibration(classifier[0], fresh())
    said, seen = ax.lines[-1].get_data()
    bars = np.array(ax.collections[0].get_segments())[:, :, 1]
    assert len(said) > 3
    assert np.all((bars[:, 0] <= seen) & (seen <= bars[:, 1] + 1e-9))
    assert np.mean((bars[:, 0] <= said) & (said <= bars[:, 1])) > 0.6


def test_calibration_bars_are_wilsons(rng):
    X = np.r_[rng.normal(-9, 1, (8, 1)), rng.normal(9, 1, (8, 1))]
    ax = plot.calibration(shrinkage.TableClassifier("quick").fit(X, X[:, 0] > 0), fresh())
    (bar,) = ax.collections[0].get_segments()
    expected = stats.binomtest(16, 16).proportion_ci(0.9, "wilson")
    np.testing.assert_allclose(bar[:, 1] / 100, expected, rtol=1e-3)


def test_importances_name_the_leading_column(regressor):
    assert texts(plot.importances(regressor, fresh()).get_yticklabels())[-1] == "dose"
    heights = plot.importances(regressor, fresh(), in_order=True).collections[0].get_segments()
    np.testing.assert_allclose(np.array(heights)[:, 1, 1], 100 * regressor.feature_importances_)


def test_effects_are_the_planted_ones(regressor, table):
    doses, means = plot.effect(regressor, table[0], "dose", fresh()).lines[0].get_data()
    assert np.polyfit(doses, means, 1)[0] == pytest.approx(2, rel=0.03)
    ax = plot.effect(regressor, table[0], "site", fresh())
    by_site = dict(zip(texts(ax.get_yticklabels()), ax.lines[0].get_xdata(), strict=True))
    assert by_site["north"] - by_site["south"] == pytest.approx(5, rel=0.03)
    assert np.ptp(plot.effect(regressor, table[0], "day", fresh()).lines[0].get_ydata()) < 0.3


def test_the_effect_on_a_class_is_its_probability(classifier):
    x, chances = plot.effect(*classifier, 0, fresh()).lines[0].get_data()
    np.testing.assert_allclose(chances / 100, 1 / (1 + np.exp(-2 * x)), atol=0.1)


@pytest.mark.parametrize("kind", ["Ridge", "GroupLasso", "MarginClassifier"])
def test_path_marks_the_chosen_alpha(problem, kind):
    model = getattr(shrinkage, kind)().fit(problem[0], np.sign(problem[1]))
    assert plot.path(model, fresh()).lines[-1].get_xdata() == [model.alpha_]


def test_path_marks_the_chosen_number_of_components(problem):
    model = shrinkage.PrincipalComponentRegression().fit(*problem)
    mark = plot.path(model, fresh()).lines[-1].get_ydata()
    assert mark == model.path_.loss[model.path_.size == model.n_components_]


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, pd.DataFrame])
@pytest.mark.parametrize("kind", ["Ridge", "RidgeClassifier", "GroupLasso"])
def test_coefficient_paths_are_those_of_real_fits(problem, kind, form):
    X, y, kind = form(problem[0]), np.sign(problem[1]), getattr(shrinkage, kind)
    ax = plot.coefficient_paths(kind().fit(X, y), X, y, fresh())
    names = texts(ax.get_legend().get_texts())
    alphas, weights = ax.lines[names.index("x1")].get_data()
    for at in (len(alphas) // 4, len(alphas) // 2):
        assert weights[at] == pytest.approx(kind(alphas[at]).fit(X, y).coef_.ravel()[1], abs=5e-3)


@pytest.mark.parametrize("name", ["ridge", "group-lasso", "low-rank"])
def test_the_paths_of_a_commands_model_pass_through_its_coefficients(table, name):
    X, y = table[0], table[1] + 9 * np.sin(np.arange(120.0) ** 2)
    model = SingleModelRegressor(name).fit(X, y)
    ax = plot.coefficient_paths(model, X, y, fresh())
    chosen = ax.lines[-1].get_xdata()[0]
    assert plot.path(model, fresh()).lines[-1].get_xdata() == [chosen]
    marked = [line.get_ydata()[line.get_xdata() == chosen][0] for line in ax.lines[:-1]]
    np.testing.assert_allclose(
        sorted(marked), sorted(ensemble_of(model).blend.members[0].coef[:, 0]), atol=5e-3
    )


def test_a_sample_of_rows_gives_the_paths_of_them_all(rng, monkeypatch):
    monkeypatch.setattr("shrinkage.plot._canvas._MOST_CELLS", 1000)
    X = rng.standard_normal((5000, 2))
    model = shrinkage.Ridge(5000.0).fit(X, X[:, 0])
    alphas, weights = plot.coefficient_paths(model, X, X[:, 0], fresh()).lines[0].get_data()
    assert weights[alphas == 5000] == pytest.approx(0.5, abs=0.05)


def test_shrinking_factors_follow_the_singular_values(problem):
    squares = np.linalg.svd(problem[0] - problem[0].mean(axis=0), compute_uv=False) ** 2
    ax = plot.shrinking_factors(shrinkage.Ridge(30.0).fit(*problem), problem[0], fresh())
    np.testing.assert_allclose(ax.lines[0].get_ydata(), 100 * squares / (squares + 30))
    assert list(ax.patches[0].get_data().values) == [100, 100, 100, 0]
    model = shrinkage.PrincipalComponentRegression(2).fit(*problem)
    ax = plot.shrinking_factors(model, problem[0], fresh())
    assert list(ax.patches[0].get_data().values) == [100, 100, 0, 0]
    assert ax.lines[0].get_ydata().sum() == pytest.approx(200)


def test_the_ranking_figures_show_the_top_of_rank_features(rng):
    X, y = rng.standard_normal((40, 300)), np.repeat(["ill", "well"], 20)
    X[:20, [7, 70, 170]] += [6, -5, 4]
    names = [f"x{j}" for j in shrinkage.rank_features(X, y).order[:100]]
    ax = plot.feature_heat_map(X, y, Figure((5, 12)).subplots())
    shown = texts(ax.get_yticklabels())
    assert sorted(shown) == sorted(names)
    line = ax.images[0].get_array()[shown.index("x7")]
    np.testing.assert_allclose(line, stats.zscore(X[:, 7]))
    (space,) = plot.top_features(X, y, fresh()).child_axes
    assert [space.get_xlabel(), space.get_ylabel(), space.get_zlabel()] == names[:3]


def test_the_ranking_figures_take_a_raw_table_with_missing_targets(table):
    X, y = table
    ax = plot.top_features(X[["idle", "dose"]], y.where(y.index > 9), fresh())
    assert sorted(ax.collections[0].get_offsets()[:, 0]) == pytest.approx(sorted(X["dose"][10:]))
    assert "site = north" in texts(plot.feature_heat_map(X, y, fresh()).get_yticklabels())


@pytest.mark.parametrize("kind", ["PCA", "RobustPCA", "LinearAutoencoder"])
def test_the_spectrum_marks_the_rank_and_goes_past_it(rng, kind):
    X = rng.standard_normal((200, 2)) @ rng.standard_normal((2, 12))
    X += 0.05 * rng.standard_normal(X.shape)
    model = getattr(shrinkage, kind)().fit(X)
    kept, left, _ = (line.get_ydata() for line in plot.spectrum(model, X, fresh()).lines)
    squares = np.linalg.svd(X - X.mean(axis=0), compute_uv=False) ** 2
    assert len(kept) == model.rank_
    np.testing.assert_allclose(np.r_[kept, left], 100 * squares / squares.sum(), rtol=0.05)


def test_loadings_of_a_spectrum_lie_along_its_wavelengths(rng):
    X = pd.DataFrame(rng.random((30, 40)), columns=[f"{nm} nm" for nm in range(900, 1300, 10)])
    model = shrinkage.PCA(2).fit(X)
    x, weights = plot.components(model, fresh()).lines[1].get_data()
    assert list(x) == list(range(900, 1300, 10))
    np.testing.assert_array_equal(weights, model.components_[1])


@pytest.mark.parametrize("kind", ["PCA", "RobustPCA", "LinearAutoencoder"])
@pytest.mark.filterwarnings("ignore:The columns are too weakly related")
def test_scores_give_each_share_and_loadings_name_the_planted_columns(rng, kind):
    X = pd.DataFrame(rng.standard_normal((300, 24))).add_prefix("gene_")
    X[["gene_3", "gene_9", "gene_14", "gene_17", "gene_20"]] += 3 * rng.standard_normal((300, 1))
    X[["gene_1", "gene_6", "gene_11", "gene_22"]] += 2 * rng.standard_normal((300, 1))
    model = getattr(shrinkage, kind)(scale=True).fit(X)
    ax = plot.codes(model.transform(X), fresh(), model=model, X=X)
    scaled = model.cleaned_ / model.scale_ if kind == "RobustPCA" else X / X.std()
    variances = np.linalg.eigvalsh(np.cov(scaled, rowvar=False))[::-1]
    shares = 100 * variances / variances.sum()
    for k, text in enumerate([ax.get_xlabel(), ax.get_ylabel()]):
        assert text.startswith(f"PC{k + 1} (")
        assert float(text[5:-2]) == pytest.approx(shares[k], abs=1)
    named = texts(plot.components(model, fresh()).get_yticklabels())
    assert set(named[:5]) == {"gene_3", "gene_9", "gene_14", "gene_17", "gene_20"}


def test_a_spectrum_is_found_beside_other_columns(rng):
    X = pd.DataFrame(rng.random((30, 20)), columns=[f"nm_{nm}" for nm in range(900, 940, 2)])
    model = shrinkage.PCA(2).fit(pd.concat([X.sum(axis=1).rename("fat"), X], axis=1))
    ax = plot.components(model, fresh())
    assert ax.get_xlabel() == "Wavelength (nm)"
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), model.components_[0, 1:])
    assert texts(plot.components(model, fresh(), by_name=True).get_yticklabels())[0] == "fat"


def test_a_yes_or_no_column_gets_one_axis(rng):
    X = pd.DataFrame(rng.standard_normal((90, 2)), columns=["age", "bmi"])
    X["smoker"] = rng.choice(["yes", "no"], 90)
    y = 9 * (X["smoker"] == "yes") + 2 * X["age"] + X["bmi"]
    (space,) = plot.top_features(X, y, fresh()).child_axes
    assert space.get_xlabel().startswith("smoker")
    assert {space.get_ylabel(), space.get_zlabel()} == {"age", "bmi"}
    assert plot.top_features(X[["smoker", "age"]], y, fresh()).get_ylabel() == "age"


def test_codes_are_coloured_by_their_labels(rng):
    labels = rng.choice(["a", "b"], 30)
    dots = plot.codes(np.c_[labels == "a", rng.random(30)], fresh(), labels=labels).collections[0]
    pairs = zip(dots.get_offsets()[:, 0], map(tuple, dots.get_facecolors()), strict=True)
    assert len(set(pairs)) == len(np.unique(dots.get_facecolors(), axis=0)) == 2


def test_cleaning_figures_point_at_the_planted_cell_by_the_frames_row_number(rng):
    truth = np.outer(rng.standard_normal(150), [1, 2, 3, 4, 5, 6])
    X = pd.DataFrame(truth + 0.01 * rng.standard_normal(truth.shape), range(2, 152), list("abcdef"))
    X.loc[42, "c"], X.loc[7, "e"] = 99, np.nan
    model = shrinkage.RobustPCA().fit(X)
    marks = [
        dots.get_offsets().tolist() for dots in plot.flagged_cells(model, X, fresh()).collections
    ]
    assert [mark for mark in marks if mark] == [[[2, 42]], [[4, 7]]]
    _, bad, new = (line.get_xydata() for line in plot.repairs(model, X, "c", fresh()).lines)
    assert bad.tolist() == [[42, 99]]
    np.testing.assert_allclose(new, [[42, truth[40, 2]]], atol=0.05)


def test_layers_cut_the_foreground_out_of_the_frame():
    frames, masks = np.full((2, 6, 8), 51, np.uint8), np.zeros((2, 6, 8), bool)
    masks[1, :3] = True
    sheet = plot.layers(frames, frames * 2, masks, fresh()).images[0].get_array()
    np.testing.assert_allclose(sheet[9, 1::10, 0], [0.2, 0.4, 0.2, 1])
    np.testing.assert_allclose(sheet[1, 1::10, 0], [0.2, 0.4, 0, 0])
    assert list(plot.foreground_share(masks, fresh()).lines[0].get_ydata()) == [0, 50]


def test_one_signal_keeps_its_units():
    lines = plot.before_and_after([5, 9, 6], [6, 7, 7], fresh()).lines
    assert [list(line.get_ydata()) for line in lines] == [[5, 9, 6], [6, 7, 7]]


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda model, X, y: plot.confusion(model, fresh()), "TableClassifier"),
        (lambda model, X, y: plot.held_out(model, ax=fresh()), "needs the y"),
        (lambda model, X, y: plot.spectrum(model, X, fresh()), "reducer"),
        (lambda model, X, y: plot.repairs(model, X, 0, fresh()), "a fitted RobustPCA"),
        (lambda model, X, y: plot.shrinking_factors(model, X[:, :2], fresh()), "2 columns"),
        (lambda model, X, y: plot.coefficient_paths(model, X, y[:9], fresh()), "y has 9"),
        (lambda model, X, y: plot.coefficient_paths(model, X, y, fresh(), target=3), "no target"),
        (lambda model, X, y: plot.before_and_after(X, X[1:], fresh()), "one shape"),
    ],
)
def test_a_figure_says_what_it_needs(problem, draw, message):
    with pytest.raises(InputError, match=message):
        draw(shrinkage.Ridge().fit(*problem), *problem)
