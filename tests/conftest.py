import os
from pathlib import Path

# scikit-learn runs its array API checks only when this is set before SciPy is imported.
os.environ.setdefault("SCIPY_ARRAY_API", "1")

import numpy as np
import pytest


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def data_dir():
    """The public data sets, which are read in place and never copied into the project."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("SHRINKAGE_DATA", default))
    if not folder.is_dir():
        pytest.skip("the public data sets are absent: set SHRINKAGE_DATA to their folder")
    return folder
