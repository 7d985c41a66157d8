"""What the summary and the report say of a clip that was split into layers."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from shrinkage import plot
from shrinkage._app.reports.page import HALF, Figure, Page, Section
from shrinkage._app.reports.proof import proof
from shrinkage._cells.headers import counted
from shrinkage._core.base.arrays import Host
from shrinkage._estimators.background import BackgroundModel, Layers

_SHEET_INCHES = 6.0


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
    frames, backgrounds, _, masks = map(np.array, zip(*found.samples.values(), strict=True))
    tall = (_SHEET_INCHES - 0.3) / 4 * len(frames) * frames.shape[1] / frames.shape[2]
    sheet = partial(plot.layers, frames, backgrounds, masks, names=list(found.samples))
    shares = partial(plot.foreground_share, found.shares)
    sections = [
        Section(
            "Frames beside their layers",
            "The background is the scene without what passes through it. The foreground is the "
            "frame where the mask is white.",
            [Figure("", sheet, (_SHEET_INCHES, float(np.clip(tall, 1, 12)) + 0.35))],
        ),
        Section(
            "Foreground through the clip",
            "The share of each frame that the mask covers.",
            [Figure("", shares, (HALF[0], 2.4))],
        ),
    ]
    if found.learnt:
        sections.append(proof(found.model.certificate_, "The first stage"))
    return Page(f"Background and foreground of {name}", sentences(found), notes, sections)
