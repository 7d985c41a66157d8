"""What is remembered of a fixed camera's scene, and the background that it gives a new frame."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from shrinkage._core.arrays import TINY, Host, spans
from shrinkage._core.background import SOLVED_VALUES, Background, Margin, most_pictures
from shrinkage._core.frames import cell_size, difference, reduced
from shrinkage._core.linalg import eigh, gram

_REWEIGHTINGS = 8


@dataclass(frozen=True)
class Scene:
    """Backgrounds are a constant plus a mix of `pictures` (rank × H × W × C, strongest first).

    `typical` and `threshold` are those of `Margin`, averaged over the `frames` seen.
    """

    pictures: Host
    typical: float
    threshold: Host
    frames: int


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


def background_finder(scene: Scene) -> Callable[[Host], Host]:
    """A function from any one frame to its background, by robust regression on the pictures."""
    shape = scene.pictures.shape[1:]
    size = cell_size(shape, SOLVED_VALUES // 2)
    small = [reduced(picture, size) for picture in (np.ones(shape, np.float32), *scene.pictures)]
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
            used = slice(4 if step < 3 else None)
            product = weighted[used] @ basis[used].T + ridge[used, used]
            mix[used] = np.linalg.solve(product, weighted[used] @ target.ravel())
            errors = difference(target, (mix @ basis).reshape(target.shape)) / scale
            weights = 1 / (1 + (errors / max(1.0, 2 * float(np.median(errors)))) ** 2) ** 2
            weighted = basis * np.repeat(weights.ravel(), shape[2])
        mix = (mix / lengths).astype(np.float32)
        return mix[0] + np.einsum("k,k...->...", mix[1:], scene.pictures)

    return find


def is_unfamiliar(scene: Scene, frame: Host, background: Host) -> bool:
    """Whether most of a frame strays far further from its background than the learnt ones did."""
    errors = difference(frame, background)
    return bool((errors > np.maximum(3 * scene.typical, scene.threshold / 5)).mean() > 0.5)
