"""Format 2 is a written schema, which the classes in memory neither leak into nor outgrow."""

import ast
import dataclasses
import inspect
import json
import re
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import BaseEstimator

import shrinkage
from shrinkage._base.certificate import Certificate
from shrinkage._persistence import format1, translation
from shrinkage._persistence.schemas import SCHEMAS, ModelSchema, named
from shrinkage._persistence.translation import report_unknown

from .damage import header_of, members_of
from .model_files.recipes import LIBRARY, RECIPES
from .model_files.records import KEPT, quadratic

pytestmark = pytest.mark.filterwarnings("ignore::shrinkage.DataWarning")

SOURCE = Path(shrinkage.__file__).parent
# An estimator's state is only known after a fit. These commands make the other estimators.
REMADE = [
    *(name for name in LIBRARY if (KEPT / f"{name}.npz").exists()),
    *(f"command-{n}" for n in ("fit-ridge", "fit-margin-classes", "clean-frames", "denoise-rows")),
]
COINED = "intake spelling fence scene triangle wishes pieces flattery scoreboard recipe anchors"
# Kinds whose plain description is also the best name for their class.
PLAIN_TERMS = """
    bag_of_words class_targets clipping_range column_format column_subset dataset duplicate_rows
    factor_model imputation_model input_schema landmarks_with_local_models linear_function
    local_models mahalanobis_range numeric_column numeric_encoding numeric_targets one_hot_encoding
    online_state polynomial_function principal_axes qr_factor relu_network target_encoding
    time_range validation_results
"""


@pytest.fixture(scope="module")
def private_classes():
    trees = (ast.parse(path.read_text(encoding="utf-8")) for path in SOURCE.rglob("*.py"))
    names = {node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)}
    return names - set(shrinkage.__all__)


def names_in(schema):
    sections = ("fields", "parameters", "attributes", "state")
    return [name for section in sections for name in named(getattr(schema, section, ""))]


def test_every_public_estimator_has_a_schema_under_its_own_name():
    exported = {name: getattr(shrinkage, name) for name in shrinkage.__all__}
    estimators = {
        name: cls
        for name, cls in exported.items()
        if isinstance(cls, type) and issubclass(cls, BaseEstimator)
    }
    assert {s.kind: s.cls for s in SCHEMAS if not s.kind.islower()} == estimators
    assert len({s.kind for s in SCHEMAS}) == len({s.cls for s in SCHEMAS}) == len(SCHEMAS)


def test_a_schema_has_the_parameters_or_fields_of_its_class():
    for schema in SCHEMAS:
        is_model = isinstance(schema, ModelSchema)
        listed = schema.parameters if is_model else f"{schema.fields} {schema.unsaved}"
        assert set(named(listed).values()) == set(inspect.signature(schema.cls).parameters)
        assert schema.cls.__module__ == f"shrinkage.{schema.home.rpartition('.')[0]}"
        assert is_model or not {"kind", "parameters"} & set(names_in(schema))


def test_the_schema_names_nothing_private(private_classes):
    lowered = {name.lower() for name in {*private_classes, *format1._PARTS}}
    lowered -= set(PLAIN_TERMS.replace("_", "").split())
    for schema in SCHEMAS:
        assert schema.kind.islower() or schema.kind in shrinkage.__all__
        assert schema.kind.replace("_", "").lower() not in lowered or not schema.kind.islower()
        for name in [schema.kind, *names_in(schema)]:
            assert not name.startswith("_"), schema.kind
            assert not set(name.split("_")) & set(COINED.split()), schema.kind


def test_a_file_has_sections_and_named_arrays_and_no_private_name(private_classes, tmp_path):
    shrinkage.save(shrinkage.load(KEPT / "command-fit.npz"), path := tmp_path / "model.npz")
    header, members = header_of(path.read_bytes()), members_of(path.read_bytes())
    assert header["format_version"] == 2
    assert list(header["model"]) == ["kind", "parameters", "attributes", "state", "input_schema"]
    assert {
        "attributes.feature_importances_.npy",
        "state.ensemble.encoder.scales.npy",
    } <= members.keys()
    header["model"]["attributes"]["notes_"] = None  # Sentences begin with capitals too.
    words = set(re.findall(r"\w+", json.dumps([header, list(members)])))
    assert not words & private_classes
    assert not [word for word in words if word.startswith("_")]


@pytest.mark.parametrize("name", REMADE)
def test_the_migration_fills_in_all_the_state_of_a_new_model(name, tmp_path):
    RECIPES[name](path := tmp_path / f"{name}.npz")
    new, old = (shrinkage.load(file, kernel=quadratic) for file in (path, KEPT / path.name))
    assert type(new) is type(old)
    assert not {name for name in vars(new) if name.startswith("_")} - {
        *vars(old),
        "_target_fingerprint",
    }


def test_state_without_a_schema_is_never_lost_in_silence(tmp_path, monkeypatch):
    model, path = shrinkage.Ridge().fit(np.eye(4), np.arange(4.0)), tmp_path / "model.npz"
    model._new_state = 1
    with pytest.raises(pytest.fail.Exception, match="_new_state"):
        shrinkage.save(model, path)
    monkeypatch.setattr(translation, "report_unknown", report_unknown)
    with pytest.warns(UserWarning, match="does not hold _new_state"):
        shrinkage.save(model, path)

    fields = [field.name for field in dataclasses.fields(Certificate)]
    wider = dataclasses.make_dataclass("Certificate", [*fields, "new_field"])
    wider.__module__ = Certificate.__module__
    del model._new_state
    model.certificate_ = wider(*dataclasses.astuple(model.certificate_), 1)
    with pytest.raises(TypeError, match="new_field"):
        shrinkage.save(model, path)
