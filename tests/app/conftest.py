import pytest
from matplotlib.figure import Figure

from shrinkage._app.reports import page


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
        return "data:,", ""

    monkeypatch.setattr(page, "_attempt", attempt)
