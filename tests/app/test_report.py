import numpy as np
import pytest
from matplotlib.figure import Figure
from sklearn.base import clone, is_classifier

import shrinkage
from shrinkage import InputError, plot


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.fixture
def problem(rng):
    X = rng.standard_normal((50, 3))
    return X, X[:, 1] + 0.3 * rng.standard_normal(50)


@pytest.mark.parametrize(
    "model",
    [
        shrinkage.Ridge(alphas=[0, 1, 10]),
        shrinkage.RidgeClassifier(),
        shrinkage.PolynomialRegression(),
        shrinkage.KernelRidge(bandwidth="per_feature"),
        shrinkage.TableRegressor("quick"),
    ],
    ids=lambda model: type(model).__name__,
)
def test_any_model_gets_a_self_contained_page(model, problem, tmp_path):
    X, y = problem
    shrinkage.report(clone(model).fit(X, y > 0 if is_classifier(model) else y), tmp_path / "a.html")
    page = (tmp_path / "a.html").read_text(encoding="utf-8")
    assert "the optimum was reached" in page
    assert page.count("src=") == page.count('src="data:') > 0


@pytest.mark.parametrize("kind", ["Ridge", "GroupLasso", "MarginClassifier"])
def test_path_marks_the_chosen_strength(problem, ax, kind):
    model = getattr(shrinkage, kind)().fit(problem[0], np.sign(problem[1]))
    assert plot.path(model, ax).lines[-1].get_xdata() == [model.alpha_]


def test_figures_show_the_models_own_record(problem):
    X, y = problem
    regressor = shrinkage.TableRegressor("quick").fit(X, y)
    dots = plot.held_out(regressor, Figure().subplots()).collections[0].get_offsets()
    np.testing.assert_allclose(np.sort(dots[:, 1]), np.sort(y))
    assert plot.importances(regressor, Figure().subplots()).get_yticklabels()[-1].get_text() == "x1"
    cells = plot.confusion(shrinkage.TableClassifier("quick").fit(X, y > 0), Figure().subplots())
    counts = np.reshape([int(text.get_text()) for text in cells.texts], (2, 2))
    assert list(counts.sum(axis=1)) == list(np.bincount(y > 0))


def test_a_figure_names_the_model_it_needs(problem, ax):
    with pytest.raises(InputError, match="TableClassifier"):
        plot.confusion(shrinkage.Ridge().fit(*problem), ax)
