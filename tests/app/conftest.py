import pytest
from matplotlib.figure import Figure

from shrinkage._app.reports import page


@pytest.fixture
def rendering():
    """Asks for the reports' figures to be laid out and saved."""


@pytest.fixture(autouse=True)
def _figures_drawn_but_not_rendered(request, monkeypatch):
    """Rendering takes most of a small command's time, and few tests look at its result."""

    def picture(shown):
        shown.draw(ax=Figure(figsize=shown.size).subplots())
        return "data:,"

    if "rendering" not in request.fixturenames:
        monkeypatch.setattr(page, "_picture", picture)
