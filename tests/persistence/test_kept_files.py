"""Files of format version 1 must open, and answer alike, in every later release."""

import numpy as np
import pytest

import shrinkage

from ..results import assert_same
from .damage import forged, header_of, with_header
from .model_files import make
from .model_files.records import KEPT, results

pytestmark = pytest.mark.filterwarnings("ignore::shrinkage.DataWarning")

NAMES = sorted(path.name.removesuffix(".record.npz") for path in KEPT.glob("*.record.npz"))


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


def test_all_the_files_of_the_first_release_are_kept():
    assert len(NAMES) == 92
    assert {header_of((KEPT / f"{n}.npz").read_bytes())["format_version"] for n in NAMES} == {1}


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
