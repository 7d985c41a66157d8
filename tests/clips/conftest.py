"""Clips with a planted background and mask, and files made without the code under test."""

from typing import NamedTuple

import av
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage


class Planted(NamedTuple):
    frames: np.ndarray
    background: np.ndarray
    mask: np.ndarray

    def f_measure(self, masks):
        masks = np.asarray(masks, bool)
        return 2 * (masks & self.mask).sum() / (masks.sum() + self.mask.sum())


def _plant(count=30, *, size=(48, 64), colour=False, light=1.0, shifts=None, seed=0, side=16):
    """A bright square crosses one textured scene. `seed` sets its path and the noise."""
    height, width = size
    texture = np.random.default_rng(99).standard_normal((3, height + 80, width + 80))
    texture = ndimage.gaussian_filter(texture, (0, 1.5, 1.5))
    texture = np.clip(80 + 18 * (texture[0] + texture / 2) / texture.std(), 20, 140)
    shifts = np.zeros((count, 2), int) if shifts is None else shifts
    views = [texture[:, 40 + y : 40 + y + height, 40 + x : 40 + x + width] for y, x in shifts]
    background = np.moveaxis(views, 1, -1) * np.asarray(light)[..., None]
    rng, mask = np.random.default_rng(seed), np.zeros((count, *size), bool)
    for frame in mask:
        top, left = rng.integers(height - side), rng.integers(width - side)
        frame[top : top + side, left : left + side] = True
    frames = np.where(mask[..., None], [235, 190, 60], background)
    frames = np.clip(np.rint(frames + rng.normal(0, 1.5, frames.shape)), 0, 255).astype(np.uint8)
    channels = slice(None) if colour else 0
    return Planted(frames[..., channels], background[..., channels], mask)


def _film(path, frames, codec="libx264", pixels="yuv420p", rate=25, **options):
    source = "rgb24" if frames.ndim == 4 else "gray16le" if frames.itemsize == 2 else "gray"
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate, options=options)
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = pixels
        if codec != "libx264":
            stream.bit_rate = 2_000_000
        for frame in frames:
            picture = av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format=source)
            container.mux(stream.encode(picture))
        container.mux(stream.encode())
    return path


def _watch(path, pixels="rgb24"):
    with av.open(str(path)) as container:
        return np.array([frame.to_ndarray(format=pixels) for frame in container.decode(video=0)])


def _album(folder, frames, suffix=".png"):
    folder.mkdir(parents=True)
    for number, frame in enumerate(frames, 1):
        Image.fromarray(frame).save(folder / f"shot{number}{suffix}", quality=95)
    return folder


@pytest.fixture
def plant():
    return _plant


@pytest.fixture
def film():
    return _film


@pytest.fixture
def watch():
    return _watch


@pytest.fixture
def album():
    return _album
