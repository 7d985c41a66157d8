import json
import pickle
import tracemalloc
import zipfile

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import KFold

import shrinkage
from shrinkage import InputError, KernelRidge, Ridge, load, save
from shrinkage._utils import resources

from ..results import answers, assert_same
from . import damage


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
    path.write_bytes(damage.forged(path.read_bytes()))


def test_names_and_parameters_come_back_but_not_splitters(path, rng):
    X = pd.DataFrame(rng.standard_normal((40, 2)), columns=["größe", "b"])
    model = shrinkage.RidgeClassifier(cv=KFold(3), class_weight={"low": 2.0}, alphas=(1, 10))
    save(model.fit(X, np.where(X["b"] > 0, "high", "low")), path)
    loaded = load(path)
    assert loaded.get_params() == model.get_params() | {"cv": None}
    assert loaded.feature_names_in_.tolist() == ["größe", "b"]
    assert_same(answers(loaded, X), answers(model, X))


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_a_loaded_model_gives_a_std_and_takes_more_rows(path, rng, form):
    X, y = form(rng.random((12, 6)) * (rng.random((12, 6)) < 0.5)), rng.random(12)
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
        lambda header, arrays: header["model"].update(kind="Counter"),
        lambda header, arrays: header["model"]["state"].update(predict=1),
        lambda header, arrays: arrays.update(
            {"state.predictor.coef": np.array([{}], dtype=object)}
        ),
    ],
    ids=["unlisted class", "replaced method", "pickled array"],
)
def test_a_file_holds_only_data(saved, change):
    rewrite(saved, change)
    with pytest.raises(InputError, match="damaged"):
        load(saved)


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    """A file with sparse and object arrays, nested classes, and an array too long for one read."""
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("intact") / "model.npz"
    X = sparse.random_array((8, 600), density=0.05, rng=rng)
    save(shrinkage.RidgeClassifier().fit(X, np.array(list("abababab"), object)), path)
    return path.read_bytes()


@pytest.mark.parametrize("spoil", damage.DAMAGE, ids=lambda spoil: spoil.__name__)
def test_damage_is_refused_by_name_or_leaves_the_model_as_it_was(intact, spoil, path, rng):
    refused = 0
    for _ in range(40):
        path.write_bytes(spoil(intact, rng))
        if (model := opened(path)) is None:
            refused += 1
        else:
            save(model, path)
            assert path.read_bytes() == intact
    assert refused >= 20


@pytest.mark.parametrize("edit", damage.EDITS, ids=lambda edit: edit.__name__)
def test_a_forged_checksum_gives_a_refusal_or_a_model(intact, edit, path, rng):
    outcomes = set()
    for _ in range(40):
        path.write_bytes(damage.forged(edit(intact, rng)))
        outcomes.add(type(opened(path)))
    assert outcomes == {type(None), shrinkage.RidgeClassifier}


def opened(path):
    """None for a refusal. Either way it must take little memory."""
    model, message = None, str(path)
    tracemalloc.start()
    try:
        model = load(path)
    except InputError as error:
        message = str(error)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert message.startswith(str(path))
    assert peak < 2**25
    return model


def test_a_shortened_shape_is_noticed_though_the_rest_is_never_read(path, rng):
    save(Ridge(1.0).fit(rng.random((5, 3000)), rng.random(5)), path)
    path.write_bytes(path.read_bytes().replace(b"(3000,)", b"(1000,)", 1))
    with pytest.raises(InputError, match="damaged"):
        load(path)


def test_a_model_too_large_for_memory_is_refused_with_its_size(saved, monkeypatch):
    monkeypatch.setattr(resources, "available_floats", lambda: 10)
    monkeypatch.setattr(resources, "_SMALL_JOB", 0)
    with pytest.raises(InputError, match=r"model\.npz: The model needs .* GB"):
        load(saved)


def test_a_refused_save_leaves_the_earlier_file(saved):
    before = saved.read_bytes()
    with pytest.raises(NotFittedError):
        save(Ridge(), saved)
    with pytest.raises(InputError, match="LinearRegression"):
        save(LinearRegression(), saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]
