"""What is remembered of a fixed camera's scene, and the background that it gives a new frame."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.polynomial.legendre import legvander

from shrinkage._core.base.arrays import TINY, Host, spans
from shrinkage._core.base.linalg import eigh, gram
from shrinkage._core.pictures.background import SOLVED_VALUES, Background, Margin, most_pictures
from shrinkage._core.pictures.frames import cell_size, difference, reduced

_REWEIGHTINGS = 8
_LIGHT_DEGREE = 4


@dataclass(frozen=True)
class Scene:
    """Backgrounds mix a constant, the relit view and `pictures` (rank × H × W × C, main first).

    `typical` and `threshold` are those of `Margin`, averaged over the `frames` seen.
    """

    pictures: Host
    typical: float
    threshold: Host
    frames: int

    @property
    def view(self) -> Host:
        """The scene in its usual light, up to brightness and contrast."""
        return np.abs(self.pictures[:1]).sum(axis=0)  # A blank scene has no pictures.


def remember(scene: Scene | None, background: Background, margin: Margin, frames: int) -> Scene:
    """The scene with one more piece of the clip in it, in no more space."""
    if scene is None:
        return Scene(background.pictures, *margin, frames)
    shape = scene.pictures.shape[1:]
    both = np.concatenate([scene.pictures, background.pictures]).reshape(-1, np.prod(shape))
    product = sum(gram(both[:, span].T.astype(float)) for span in spans(both.shape[1], 2**16))
    squares, mixes = eigh(product)
    kept = np.flatnonzero(squares > 1e-10 * squares.max(initial=0))[::-1][: most_pictures(shape)]
    pictures = (mixes[:, kept].T.astype(np.float32) @ both).reshape(-1, *shape)
    share = frames / (scene.frames + frames)
    typical = (1 - share) * scene.typical + share * margin.typical
    threshold = (1 - share) * scene.threshold + share * margin.threshold
    return Scene(pictures, typical, threshold, scene.frames + frames)


def _light_terms(height: int, width: int) -> tuple[Host, Host]:
    """The two factors (terms × H, terms × W) of each polynomial that light may vary by."""
    rows, columns = (legvander(np.linspace(-1, 1, side), _LIGHT_DEGREE) for side in (height, width))
    degrees = np.add.outer(range(_LIGHT_DEGREE + 1), range(_LIGHT_DEGREE + 1))
    down, across = np.nonzero((degrees > 0) & (degrees <= _LIGHT_DEGREE))
    return rows.T[down].astype(np.float32), columns.T[across].astype(np.float32)


def background_finder(scene: Scene) -> Callable[[Host], Host]:
    """A function from any one frame to its background, by robust regression on the pictures."""
    shape = scene.pictures.shape[1:]
    size = cell_size(shape, SOLVED_VALUES // 2)
    view, (down, across) = scene.view, _light_terms(*shape[:2])
    # The same scene under uneven light, which the learnt clip may never have shown.
    relit = (view * np.outer(*term)[..., None] for term in zip(down, across, strict=True))
    plain = chain([np.ones(shape, np.float32)], relit, scene.pictures)
    small = [reduced(picture, size) for picture in plain]
    first = 1 + len(down)
    basis = np.array(small, dtype=float).reshape(len(small), -1)
    lengths = np.maximum(np.linalg.norm(basis, axis=1), TINY)
    basis /= lengths[:, None]
    ridge = 1e-10 * np.eye(len(basis))
    scale = np.maximum(reduced(scene.threshold[..., None], size)[..., 0] / 2, 1e-30)

    def find(frame: Host) -> Host:
        target = reduced(frame, size)
        weighted, mix = basis, np.zeros(len(basis))
        for step in range(_REWEIGHTINGS):
            # The first steps use the strongest pictures only, which cannot imitate an object.
            used = slice(first + 3 if step < 3 else None)
            product = weighted[used] @ basis[used].T + ridge[used, used]
            mix[used] = np.linalg.solve(product, weighted[used] @ target.ravel())
            errors = difference(target, (mix @ basis).reshape(target.shape)) / scale
            weights = 1 / (1 + (errors / max(1.0, 2 * float(np.median(errors)))) ** 2) ** 2
            weighted = basis * np.repeat(weights.ravel(), shape[2])
        mix = (mix / lengths).astype(np.float32)
        light = (down.T * mix[1:first]) @ across
        return mix[0] + light[..., None] * view + np.tensordot(mix[first:], scene.pictures, 1)

    return find


def is_unfamiliar(scene: Scene, frame: Host, background: Host) -> bool:
    """Whether most of a frame strays far further from its background than the learnt ones did."""
    errors = difference(frame, background)
    return bool((errors > np.maximum(3 * scene.typical, scene.threshold / 5)).mean() > 0.5)
