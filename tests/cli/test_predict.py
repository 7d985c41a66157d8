"""`predict` with the models that were fitted in Python, and what it imports for a table model."""

import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.base import is_classifier

import shrinkage as sh

from ..catalogue import CASES
from ..persistence.model_files.records import KEPT

pytestmark = pytest.mark.filterwarnings("ignore::shrinkage.DataWarning")

PREDICTORS = {type(case.model): case for case in CASES if hasattr(case.model, "predict")}


@pytest.mark.parametrize("case", PREDICTORS.values(), ids=lambda case: case.name)
def test_every_saved_predictor_gives_its_own_predictions(cli, case):
    sh.save(case.fitted, "model.npz")
    pd.DataFrame(X := case.data[0][4:12]).add_prefix("x").to_csv("new.csv", index=False)
    found = pd.read_csv(io.StringIO(cli("predict model.npz new.csv").stdout))
    found, expected = found.filter(like="prediction").to_numpy(), case.fitted.predict(X)
    if is_classifier(case.model):
        assert found[:, 0].tolist() == expected.tolist()
    else:
        np.testing.assert_allclose(found, expected.reshape(found.shape), rtol=1e-5)


def test_a_table_model_predicts_a_row_without_the_slow_imports(tmp_path):
    path = KEPT.with_name("v2") / "command-fit-steps.npz"
    (row := tmp_path / "row.csv").write_text("age,power,years\n30,150,1\n")
    line = [sys.executable, "-X", "importtime", "-m", "shrinkage", "predict", path, row]
    run = subprocess.run(line, capture_output=True, text=True, check=True)
    assert pd.read_csv(io.StringIO(run.stdout))["prediction"][0] == pytest.approx(9, abs=1)
    slow = "sklearn", "numba", "lightgbm", "matplotlib", "scipy.stats", "scipy.optimize"
    assert not [name for name in slow if f" {name}." in run.stderr]
