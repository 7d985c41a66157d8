"""Everything that a user can read from a fitted model, as named arrays."""

import dataclasses
import inspect

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.utils import get_tags

_METHODS = (
    "predict",
    "predict_proba",
    "decision_function",
    "unusual",
    "transform",
    "clean",
    "denoise",
    "outlier_score",
    "reconstruction_error",
    "score_samples",
)


def answers(model, X):
    """Each has a row for each row of X."""
    found = {name: getattr(model, name)(X) for name in _METHODS if hasattr(model, name)}
    if hasattr(model, "inverse_transform"):
        found["inverse_transform"] = model.inverse_transform(found["transform"])
    if hasattr(model, "predict_interval"):
        found["lower"], found["upper"] = model.predict_interval(X)
    gives_std = "predict" in found and "return_std" in inspect.signature(model.predict).parameters
    if (
        gives_std
        and getattr(model, "loss", "squared") == "squared"
        and not get_tags(model).input_tags.pairwise
    ):
        # The records of the kept model files hold it under this name.
        found["deviation"] = model.predict(X, return_std=True)[1]
    return found


def attributes(model):
    """The fitted attributes, down to their plain parts, as in "certificate_.gap"."""
    names = [name for name in dir(model) if name.endswith("_") and not name.startswith("_")]
    return {key: value for name in names for key, value in _parts(name, getattr(model, name))}


def _parts(name, value):
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "state_dict"):
        value = value.state_dict()
    elif isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, part in value.items():
            yield from _parts(f"{name}.{key}", part)
    else:
        yield name, plain(value)


def plain(value):
    """An array that needs no pickle."""
    array = np.asarray(value)
    return array.astype(str) if array.dtype.hasobject else array


def assert_same(found, expected, tolerance=0.0):
    """Numbers may differ by `tolerance` times the largest among them."""
    assert found.keys() == expected.keys()
    for name in expected:
        mine, theirs = plain(found[name]), plain(expected[name])
        assert mine.shape == theirs.shape, name
        if tolerance and theirs.dtype.kind == "f":
            largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            assert_allclose(mine, theirs, rtol=0, atol=tolerance * largest, err_msg=name)
        else:
            assert_array_equal(mine, theirs, err_msg=name)
