"""One self-contained HTML page, in which users' text is only ever text."""

import base64
import io
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

from jinja2 import Environment, PackageLoader

from shrinkage import __version__
from shrinkage._io.table_reader import Table

# Text stays text in the SVG, so that the browser's fonts cover every script.
_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "shrinkage", "font.size": 10}
# In inches. Two or three share a wide window, and one is still legible on a phone.
HALF, THIRD = (4.5, 3.3), (2.9, 2.4)


@dataclass(frozen=True)
class Figure:
    """`draw` takes Matplotlib axes of `size` inches."""

    caption: str
    draw: Callable[..., Any]
    size: tuple[float, float] = HALF


@dataclass(frozen=True)
class Section:
    """The first row of `table` is its header."""

    heading: str
    text: str = ""
    figures: Sequence[Figure] = ()
    table: Sequence[Sequence[str]] = ()


@dataclass(frozen=True)
class Page:
    """The first sentence of the `verdict` is the answer, and stands out."""

    title: str
    verdict: Sequence[str]
    notes: Sequence[str]
    sections: Sequence[Section]

    def about(self, table: Table | None) -> "Page":
        """Told how its words apply, if the table's file has its samples in columns."""
        if table is None or not table.turn:
            return self
        key = "The file is read turned: on this page a row is a sample, and a column a variable."
        return replace(self, verdict=[*self.verdict, key])


def _picture(shown: Figure) -> str:
    from matplotlib import figure, style

    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of glyphs that Matplotlib's own font lacks.
        canvas = figure.Figure(figsize=shown.size, layout="constrained")
        shown.draw(ax=canvas.subplots())
        nothing = dict.fromkeys(["Date", "Creator", "Format", "Type"])
        canvas.savefig(svg := io.BytesIO(), format="svg", dpi=150, metadata=nothing)
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _attempt(shown: Figure) -> tuple[str, str]:
    """The picture, or why there is none: a long fit must not be lost for the sake of a figure."""
    try:
        return _picture(shown), ""
    except Exception as error:
        return "", f"A figure could not be drawn here ({type(error).__name__}: {error})."


def write_page(page: Page, stream: BinaryIO) -> None:
    templates = Environment(loader=PackageLoader("shrinkage._app.reports", "."), autoescape=True)
    text = templates.get_template("page.html").render(
        page=page, attempt=_attempt, version=__version__
    )
    stream.write(text.encode(errors="replace"))
