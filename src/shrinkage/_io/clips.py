"""A video file, a folder of images or one image as one kind of thing: a clip."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shrinkage._core.base.arrays import Host
from shrinkage._core.base.resources import require_memory
from shrinkage._errors import InputError
from shrinkage._io.images import ImageFolder, is_image, open_images
from shrinkage._io.table_bytes import parquet_parts
from shrinkage._io.video import SUFFIXES, Video, open_video
from shrinkage._progress import announcer

Clip = Video | ImageFolder


def is_clip(path: Path) -> bool:
    """Whether a path is for `open_clip`, and not a table."""
    if (folder := path.expanduser()).is_dir():
        return any(map(is_image, folder.iterdir())) or not parquet_parts(folder)
    return path.suffix.lower() in SUFFIXES or is_image(path)


def open_clip(path: Path) -> Clip:
    path = path.expanduser()
    if path.is_dir():
        return open_images(path)
    if not path.is_file():
        raise InputError(f"There is no file or folder {path}. Only local files are read.")
    return open_video(path) if path.suffix.lower() in SUFFIXES else open_images(path)


@dataclass(frozen=True)
class Pixels:
    """`matrix` is float32, in the files' own units. A row reshaped to `shape` is a picture.

    `names` has each row's file name, or "frame 1" and so on. `notes` are for the user.
    """

    matrix: Host
    names: list[str]
    shape: tuple[int, ...]
    dtype: np.dtype
    clip: Clip

    @property
    def notes(self) -> list[str]:
        return list(self.clip.notes)

    @property
    def pictures(self) -> Host:
        return self.matrix.reshape(-1, *self.shape)

    @property
    def kind(self) -> str:
        depth = "floating-point" if self.dtype.kind == "f" else f"{8 * self.dtype.itemsize}-bit"
        return f"{depth} {'colour' if self.shape[2:] else 'grey'}"


def read_pixels(path: Path) -> Pixels:
    """A video or a folder of images as a matrix, with a row for each picture."""
    clip, rows = open_clip(path), list[Host]()
    announcer()(f"Reading {clip.path.name}")
    with closing(clip.frames()) as frames:
        for frame in frames:
            if len(rows) % 64 == 0:  # A video need not declare its length.
                count = max(clip.count or 0, len(rows) + 1)
                job = f"Holding {count:,} pictures of {clip.path}"
                require_memory(count * frame.size * 5 / 8, job, "Use fewer or smaller pictures.")
            if rows and frame.shape != rows[0].shape:
                raise InputError(
                    f"{clip.path} changes size at {clip.label(len(rows))}. Export it at one size."
                )
            rows.append(frame)
    matrix = np.array(rows, np.float32).reshape(len(rows), -1)
    names = [clip.label(position) for position in range(len(rows))]
    return Pixels(matrix, names, rows[0].shape, rows[0].dtype, clip)
