"""Model files: one .npz archive of arrays and a JSON header, with no pickle."""

import json
import os
import zipfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from shrinkage import __version__
from shrinkage._errors import InputError
from shrinkage._io.atomic import write_files
from shrinkage._io.model_tree import Packer, unpack
from shrinkage._io.model_types import is_storable

FORMAT_VERSION = 1
_FORMAT = "shrinkage model"


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a fitted model. If writing fails, an earlier file at `path` is left whole.

    Splitters are not stored, nor is a callable kernel: hand that back to `load`.
    """
    write_files({Path(path).expanduser(): partial(write_model, model)})


def write_model(model: Any, stream: BinaryIO) -> None:
    if not (isinstance(model, BaseEstimator) and is_storable(type(model))):
        raise InputError(f"save takes one of shrinkage's models, not a {type(model).__name__}.")
    check_is_fitted(model)
    packer = Packer()
    header = {"format": _FORMAT, "format_version": FORMAT_VERSION, "written_by": __version__}
    text = json.dumps(header | {"model": packer.pack(model)})
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in {"header": np.array(text), **packer.arrays}.items():
            entry = zipfile.ZipInfo(f"{name}.npy")  # Undated, so equal models give equal files.
            if array.dtype.kind != "f":  # Deflating measurements is slow and gains little.
                entry.compress_type = zipfile.ZIP_DEFLATED
            with archive.open(entry, "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def load(path: str | os.PathLike[str], kernel: Callable[..., Any] | None = None) -> Any:
    """Read a model that `save` or a command wrote. Loading runs no code from the file.

    `kernel` is the function of a model that was fitted with a callable kernel.
    """
    try:
        with Path(path).expanduser().open("rb") as stream:
            return _read_model(stream, kernel)
    except OSError as error:
        raise InputError(f"{os.fspath(path)}: {error.strerror}.") from None
    except InputError as error:
        raise InputError(f"{os.fspath(path)}: {error}") from None


def _read_model(stream: BinaryIO, kernel: Callable[..., Any] | None) -> Any:
    def the_kernel(name: str) -> Callable[..., Any]:
        if not callable(kernel):
            raise InputError(
                f"The model was fitted with the kernel function {name!r}, which a file cannot "
                "hold. Hand it back in Python: load(path, kernel=function)."
            )
        return kernel

    foreign = InputError("This is not a shrinkage model file. `shrinkage fit` writes model.npz.")
    if stream.read(2) not in (b"PK", b"P", b""):
        raise foreign
    try:
        stream.seek(0)
        with np.load(stream, allow_pickle=False) as archive:
            if "header" not in archive:
                raise foreign
            header = json.loads(archive["header"].item())
            if header.get("format") != _FORMAT:
                raise foreign
            _check_version(header)
            model = unpack(header["model"], cache(archive.__getitem__), the_kernel)
        if not isinstance(model, BaseEstimator):
            raise NotFittedError
        check_is_fitted(model)
    except InputError:
        raise
    except Exception as error:  # Damage can surface anywhere in zipfile, zlib, NumPy or the tree.
        raise InputError(
            "The model file is truncated or damaged. Copy it again, or fit the model again."
        ) from error
    return model


def _check_version(header: dict[str, Any]) -> None:
    if header["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"This model file has format version {header['format_version']}, from a newer "
            f"shrinkage. This one ({__version__}) reads up to version {FORMAT_VERSION}: upgrade it."
        )
