"""Files of format version 1 must open, and answer alike, in every later release."""

import dataclasses
from functools import cache

import numpy as np
import pytest
from sklearn.base import BaseEstimator

from shrinkage._io.model_types import STORED_NAMES, stored_class

from ..results import assert_same
from .damage import header_of
from .model_files import make
from .model_files.recipes import LIBRARY, RECIPES
from .model_files.records import KEPT, results

pytestmark = pytest.mark.filterwarnings("ignore::shrinkage.DataWarning")

NAMES = sorted(path.name.removesuffix(".record.npz") for path in KEPT.glob("*.record.npz"))
# An estimator's fields are only known after a fit. These commands make the other estimators.
REMADE = [
    *LIBRARY,
    *(f"command-{n}" for n in ("fit-ridge", "fit-margin-classes", "clean-frames", "denoise-rows")),
]


def objects_in(node):
    """The name of each stored object's class, and those of its fields."""
    if isinstance(node, dict) and "object" in node:
        name, fields = node["object"]
        yield name, frozenset(fields)
        node = list(fields.values())
    for child in (
        node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    ):
        yield from objects_in(child)


@cache
def stored(path):
    return set(objects_in(header_of(path.read_bytes())["model"]))


def is_estimator(name):
    return issubclass(stored_class(name), BaseEstimator)


def everything_kept(names=NAMES):
    return set().union(*(stored(KEPT / f"{name}.npz") for name in names))


@pytest.mark.parametrize("name", NAMES)
def test_a_kept_file_gives_its_recorded_results(name, tmp_path):
    with np.load(KEPT / f"{name}.record.npz") as archive:
        record = dict(archive)
    given = record.pop("given")
    found = results(KEPT / f"{name}.npz", given, tmp_path)
    # Pixels may round either way, and networks work in float32.
    assert_same(
        {key: found[key] for key in record}, record, 1e-2 if given.dtype == np.uint8 else 1e-5
    )


def test_every_recipe_and_every_storable_class_has_a_kept_file():
    assert set(RECIPES) <= set(NAMES)
    assert {name for name, _ in everything_kept()} == set(STORED_NAMES)
    assert {name for name, _ in everything_kept(REMADE)} >= set(filter(is_estimator, STORED_NAMES))


def test_a_plain_class_has_the_fields_that_were_kept():
    for name, fields in everything_kept():
        if dataclasses.is_dataclass(kind := stored_class(name)):
            assert {field.name for field in dataclasses.fields(kind)} == fields, name
        elif not is_estimator(name):
            assert set(kind._fields) == fields, name


@pytest.mark.parametrize("name", REMADE)
def test_an_estimator_has_the_fields_that_were_kept(name, tmp_path):
    RECIPES[name](path := tmp_path / f"{name}.npz")
    now, then = (
        {kind: fields for kind, fields in stored(file) if is_estimator(kind)}
        for file in (path, KEPT / path.name)
    )
    assert now == then


def test_the_script_overwrites_only_when_told(tmp_path):
    arguments, path = ["ridge", "--folder", str(tmp_path)], tmp_path / "ridge.npz"
    path.write_bytes(b"released")
    with pytest.raises(SystemExit, match="--overwrite"):
        make.main(arguments)
    assert path.read_bytes() == b"released"
    make.main([*arguments, "--overwrite"])
    assert stored(path) == stored(KEPT / path.name)
