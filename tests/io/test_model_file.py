import json
import pickle
import zipfile

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import KFold

import shrinkage
from shrinkage import InputError, KernelRidge, Ridge, load, save

MODELS = [
    Ridge(cv=KFold(3)),
    shrinkage.RidgeClassifier(class_weight={"low": 2.0}),
    shrinkage.PolynomialRegression(),
    KernelRidge(bandwidth="per_feature"),
    shrinkage.KernelRidgeClassifier(kernel="polynomial"),
    shrinkage.MarginClassifier(),
    shrinkage.MarginClassifier("logistic", kernel="gaussian", max_features=1, scale=True),
    shrinkage.MarginClassifier("exponential", kernel="matern", solver="neighbourhoods"),
    shrinkage.MarginClassifier("square", solver="gradient"),
    shrinkage.Perceptron(kernel="potential"),
    shrinkage.Minover(kernel="gaussian", bandwidth=0.5),
    shrinkage.LMS(),
    shrinkage.ConvexNetworkRegressor(n_patterns=4, cv=2),
    shrinkage.TableRegressor("quick"),
    shrinkage.TableClassifier("quick"),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.npz"


@pytest.fixture
def saved(path, rng):
    save(Ridge().fit(rng.random((20, 3)), rng.random(20)), path)
    return path


def rewrite(path, change):
    arrays = dict(np.load(path))
    header = json.loads(arrays["header"].item())
    change(header, arrays)
    np.savez(path, **arrays | {"header": np.array(json.dumps(header))})


@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
def test_a_model_comes_back_whole(model, path, rng):
    X = pd.DataFrame(rng.standard_normal((40, 2)), columns=["größe", "b"])
    y = np.sin(X["b"]) + 0.1 * rng.standard_normal(40)
    model = clone(model).fit(X, np.where(y > 0, "high", "low") if is_classifier(model) else y)
    save(model, path)
    loaded = load(path)
    assert type(loaded) is type(model)
    assert vars(loaded).keys() == vars(model).keys()
    if not isinstance(model, shrinkage.Perceptron):
        assert loaded.certificate_ == model.certificate_
    for method in ("predict", "decision_function", "predict_proba", "predict_interval", "unusual"):
        if hasattr(model, method):
            assert_array_equal(getattr(loaded, method)(X), getattr(model, method)(X))
    first = path.read_bytes()
    save(loaded, path)
    assert path.read_bytes() == first


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_a_loaded_model_gives_deviations_and_takes_more_rows(path, rng, form):
    X, y = form(rng.random((12, 30)) * (rng.random((12, 30)) < 0.3)), rng.random(12)
    model = Ridge(1.0).fit(X[:8], y[:8])
    save(model, path)
    assert_array_equal(load(path).predict(X, True), model.predict(X, True))
    coef = load(path).partial_fit(X[8:], y[8:]).coef_
    np.testing.assert_allclose(coef, Ridge(1.0).fit(X, y).coef_, atol=1e-10)


@pytest.mark.parametrize("kernel", ["linear", "gaussian"])
def test_a_loaded_rule_carries_on_learning(path, rng, kernel):
    X, y = rng.random((30, 2)), rng.random(30)
    model = shrinkage.LMS(kernel=kernel, scale=True).partial_fit(X[:20], y[:20])
    save(model, path)
    resumed, continued = (each.partial_fit(X[20:], y[20:]) for each in (load(path), model))
    assert_array_equal(resumed.predict(X), continued.predict(X))


def test_a_callable_kernel_is_handed_back(path, rng):
    def square(S, T):
        return (S @ T.T) ** 2

    X = rng.random((15, 2))
    model = KernelRidge(kernel=square).fit(X, rng.random(15))
    save(model, path)
    with pytest.raises(InputError, match=r"'square'.*kernel=function"):
        load(path)
    assert_array_equal(load(path, kernel=square).predict(X, True), model.predict(X, True))


def test_truncated_files_are_refused_by_name(saved):
    whole = saved.read_bytes()
    for length in (0, 1, 30, len(whole) // 2, len(whole) - 1):
        saved.write_bytes(whole[:length])
        with pytest.raises(InputError, match=r"model\.npz: .*truncated"):
            load(saved)


def test_foreign_files_are_refused_by_name(path):
    for write in (
        lambda: path.write_bytes(pickle.dumps([1])),
        lambda: np.savez(path, x=[1]),
        lambda: zipfile.ZipFile(path, "w").close(),
    ):
        write()
        with pytest.raises(InputError, match=r"model\.npz: This is not a shrinkage model"):
            load(path)


def test_a_newer_format_is_refused(saved):
    rewrite(saved, lambda header, arrays: header.update(format_version=999))
    with pytest.raises(InputError, match=r"version 999.*upgrade"):
        load(saved)


@pytest.mark.parametrize(
    "change",
    [
        lambda header, arrays: header.update(model={"object": ["Counter", {}]}),
        lambda header, arrays: header["model"]["object"][1].update(predict=1),
        lambda header, arrays: arrays.update(array0=np.array([{}], dtype=object)),
    ],
    ids=["unlisted class", "replaced method", "pickled array"],
)
def test_a_file_holds_only_data(saved, change):
    rewrite(saved, change)
    with pytest.raises(InputError, match="damaged"):
        load(saved)


def test_a_refused_save_leaves_the_earlier_file(saved):
    before = saved.read_bytes()
    with pytest.raises(NotFittedError):
        save(Ridge(), saved)
    with pytest.raises(InputError, match="LinearRegression"):
        save(LinearRegression(), saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]
