import gc
import os
from pathlib import Path

# scikit-learn runs its array API checks only when this is set before SciPy is imported.
os.environ.setdefault("SCIPY_ARRAY_API", "1")

import numpy as np
import pytest
from matplotlib.figure import Figure
from typer.testing import CliRunner

from shrinkage._cli.main import app
from shrinkage._persistence import translation
from shrinkage._report import page

from .devices import GPUS, putter

pytest_plugins = ["tests.fixtures.clips", "tests.fixtures.large", "tests.fixtures.networks"]


def pytest_collection_finish():
    """Spares the garbage collector from walking torch, Dask and every test, again and again."""
    gc.freeze()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["strict", *GPUS])
def put(request):
    """Copies a NumPy array to each device in turn."""
    return putter(request.param)


@pytest.fixture(scope="session")
def data_dir():
    """The public data sets, which are read in place and never copied into the project."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("SHRINKAGE_DATA", default))
    if not folder.is_dir():
        pytest.skip("the public data sets are absent: set SHRINKAGE_DATA to their folder")
    return folder


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command line in an empty folder, and checks its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        result = CliRunner().invoke(app, line, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing takes most of the time of a small run."""
    monkeypatch.setattr("shrinkage._cli.outputs.write_page", lambda page, stream: {})


@pytest.fixture
def rendering():
    """Asks for the reports' figures to be laid out and saved."""


@pytest.fixture(autouse=True)
def _every_figure_must_draw(request, monkeypatch):
    """Rendering takes most of a small command's time, so it is left to the tests that ask."""

    def attempt(shown):
        if "rendering" in request.fixturenames:
            return page._picture(shown), ""
        shown.draw(ax=Figure(figsize=shown.size).subplots())
        return b"", ""

    monkeypatch.setattr(page, "_attempt", attempt)


@pytest.fixture(autouse=True)
def _every_saved_attribute_must_have_a_schema(monkeypatch):
    def fail(kind, attributes):
        pytest.fail(f"Add {attributes} to the schema of {kind} in _persistence/schemas.py.")

    monkeypatch.setattr(translation, "report_unknown", fail)
