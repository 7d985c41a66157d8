"""One self-contained HTML page, in which users' text is only ever text."""

import base64
import io
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

from jinja2 import Environment, PackageLoader

from shrinkage import __version__

# Text stays text in the SVG, so that the browser's fonts cover every script.
_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "shrinkage", "font.size": 10}


@dataclass(frozen=True)
class Section:
    """`draw` takes Matplotlib axes of `size` inches. The first row of `table` is its header."""

    heading: str
    text: str
    draw: Callable[..., Any] | None = None
    table: Sequence[Sequence[str]] = ()
    size: tuple[float, float] = (6.0, 3.8)


@dataclass(frozen=True)
class Page:
    title: str
    verdict: Sequence[str]
    notes: Sequence[str]
    sections: Sequence[Section]


def _picture(section: Section) -> str:
    from matplotlib import style
    from matplotlib.figure import Figure

    assert section.draw is not None
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of glyphs that Matplotlib's own font lacks.
        figure = Figure(figsize=section.size, layout="constrained")
        section.draw(ax=figure.subplots())
        nothing = dict.fromkeys(["Date", "Creator", "Format", "Type"])
        figure.savefig(svg := io.BytesIO(), format="svg", dpi=150, metadata=nothing)
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def write_page(page: Page, stream: BinaryIO) -> None:
    templates = Environment(loader=PackageLoader("shrinkage._app.reports", "."), autoescape=True)
    text = templates.get_template("page.html").render(
        page=page, picture=_picture, version=__version__
    )
    stream.write(text.encode(errors="replace"))
