"""The files of every released format must open, and answer alike, in every later release."""

import json
import re
from collections import Counter

import numpy as np
import pytest

import shrinkage
from shrinkage._persistence.schemas import SCHEMAS

from ..results import assert_same
from .damage import forged, header_of, with_header
from .model_files import make
from .model_files.records import KEPT, results

pytestmark = pytest.mark.filterwarnings("ignore::shrinkage.DataWarning")

FILES = sorted(path for path in KEPT.parent.glob("v*/*.npz") if ".record" not in path.suffixes)


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_kept_file_gives_its_recorded_results(path, tmp_path):
    with np.load(path.with_suffix(".record.npz")) as archive:
        record = dict(archive)
    given = record.pop("given")
    found = results(path, given, tmp_path)
    # Pixels may round either way, and networks work in float32.
    assert_same(
        {key: found[key] for key in record}, record, 1e-2 if given.dtype == np.uint8 else 1e-5
    )


def test_all_the_released_files_are_kept_and_hold_every_kind():
    headers = [header_of(path.read_bytes()) for path in FILES]
    assert Counter(header["format_version"] for header in headers) == {1: 92, 2: 107}
    kinds = set(re.findall(r'"kind": "(\w+)"', json.dumps(headers)))
    # Only a model that is migrated from format 1 holds its rows in these forms.
    migrated = {"centred_sparse_matrix", "dense_matrix", "held_out_rows"}
    assert {schema.kind for schema in SCHEMAS} - kinds == migrated


def test_an_old_file_keeps_its_output_setting_and_opens_despite_a_users_attribute(tmp_path):
    header = header_of(data := (KEPT / "pca.npz").read_bytes())
    setting = {"dict": [["transform", "pandas"]]}
    header["model"]["object"][1] |= {"_sklearn_output_config": setting, "author": "me"}
    (path := tmp_path / "pca.npz").write_bytes(forged(with_header(data, header)))
    model = shrinkage.load(path)
    assert model.transform(np.zeros((1, model.n_features_in_))).columns[0] == "pca0"


def test_the_script_overwrites_only_when_told(tmp_path):
    arguments, path = ["ridge", "--folder", str(tmp_path)], tmp_path / "ridge.npz"
    path.write_bytes(b"released")
    with pytest.raises(SystemExit, match="--overwrite"):
        make.main(arguments)
    assert path.read_bytes() == b"released"
    make.main([*arguments, "--overwrite"])
    assert isinstance(shrinkage.load(path), shrinkage.Ridge)


@pytest.mark.parametrize("name", ["imputer-convex", "imputer-sparse"])
def test_the_script_records_the_cells_of_an_imputer_whose_file_has_no_rows(name, tmp_path):
    make.main([name, "--folder", str(tmp_path)])
    with np.load(tmp_path / f"{name}.record.npz") as record:
        assert record["answer.cells"].shape == (3,)
