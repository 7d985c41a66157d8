"""What the summary and the report say of a clip that was split into layers."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from shrinkage._app.reports.model_report import proof
from shrinkage._app.reports.page import Page, Section
from shrinkage._cells.headers import counted
from shrinkage._core.arrays import TINY, Host
from shrinkage._estimators.background import BackgroundModel, Layers

_SHEET_INCHES = 7.0


@dataclass(frozen=True)
class Findings:
    """`learnt` is whether the model comes from this clip. `shares` is each frame's masked share."""

    model: BackgroundModel
    learnt: bool
    shares: Host
    samples: dict[str, Layers]


def facts(found: Findings) -> dict[str, Any]:
    model = found.model
    known = {
        "frames": len(found.shares),
        "width": model.frame_shape_[1],
        "height": model.frame_shape_[0],
        "foreground_share": float(found.shares.mean()),
    }
    if not found.learnt:
        return known
    fit = {"rank": model.rank_, "gap": model.certificate_.gap, "pieces": model.n_pieces_}
    return known | fit | {"camera_moved": model.camera_moved_}


def sentences(found: Findings) -> list[str]:
    height, width = found.model.frame_shape_[:2]
    shares = found.shares
    how = "" if found.learnt else ", with the saved scene"
    cover = (
        f"Foreground covers {shares.mean():.1%} of the picture on average, and most in frame "
        f"{shares.argmax() + 1:,} ({shares.max():.1%})."
    )
    return [
        f"Split {counted(len(shares), 'frame')} of {width} × {height} pixels into background and "
        f"foreground{how}.",
        cover if shares.any() else "Nothing stands out from the background.",
    ]


def page(found: Findings, name: str, notes: list[str]) -> Page:
    sheet = _contact_sheet(list(found.samples.values()))
    height = np.clip(0.9 * _SHEET_INCHES * sheet.shape[0] / sheet.shape[1], 1, 12) + 0.4
    sections = [
        Section(
            "Frames beside their layers",
            "The background is the scene without what passes through it. The foreground is the "
            "frame where the mask is white.",
            partial(_draw_sheet, sheet, list(found.samples)),
            size=(_SHEET_INCHES, float(height)),
        ),
        Section(
            "Foreground through the clip",
            "The share of each frame that the mask covers.",
            partial(_draw_shares, found.shares),
            size=(6.0, 2.4),
        ),
    ]
    if found.learnt:
        certificate = found.model.certificate_
        sections.append(proof(certificate, f"The first stage ({certificate.problem})"))
    return Page(f"Background and foreground of {name}", sentences(found), notes, sections)


def _contact_sheet(samples: list[Layers]) -> Host:
    """A row of pictures for each sample, as red, green and blue from 0 to 1."""
    frames = np.array([sample.frame for sample in samples])
    # Deeper images seldom fill their type's range.
    low, high = (0, 255) if frames.dtype == np.uint8 else map(float, (frames.min(), frames.max()))

    def tile(picture: Host) -> Host:
        shades = picture if picture.dtype == bool else (picture - 1.0 * low) / max(high - low, TINY)
        colours = np.atleast_3d(np.clip(shades, 0.0, 1.0)) * np.ones(3)
        margin = max(picture.shape) // 80 + 1
        return np.pad(colours, [(margin, margin), (margin, margin), (0, 0)], constant_values=1)

    return np.vstack([np.hstack([tile(picture) for picture in sample]) for sample in samples])


def _draw_sheet(sheet: Host, labels: list[str], ax: Any) -> None:
    def middles(length: int, count: int) -> Host:
        return (np.arange(count) + 0.5) * length / count

    ax.imshow(sheet)
    ax.set_xticks(middles(sheet.shape[1], len(Layers._fields)), Layers._fields)
    short = [label if len(label) <= 16 else f"…{label[-15:]}" for label in labels]
    ax.set_yticks(middles(sheet.shape[0], len(labels)), short, parse_math=False)
    ax.tick_params(length=0, labeltop=True, labelbottom=False)
    ax.spines[:].set_visible(False)


def _draw_shares(shares: Host, ax: Any) -> None:
    ax.plot(np.arange(1, len(shares) + 1), 100 * shares, marker="." if len(shares) < 50 else None)
    ax.set(xlabel="Frame", ylabel="Foreground (%)", ylim=(0, None))
    ax.spines[["top", "right"]].set_visible(False)
