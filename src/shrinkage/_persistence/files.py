"""Model files: one .npz archive of arrays and a JSON header, with no pickle."""

import hashlib
import json
import math
import os
import zipfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from shrinkage import __version__
from shrinkage._io.atomic import write_files
from shrinkage._persistence import format1
from shrinkage._persistence.document import from_json, to_json
from shrinkage._persistence.translation import from_document, is_model, to_document
from shrinkage._tabular.prediction import SavedTableModel
from shrinkage._utils.errors import InputError
from shrinkage._utils.resources import require_memory

# 1 was a dump of the classes of release 0.1.0, and 2 is the written schema.
FORMAT_VERSION = 2
# What reads the tree of each format version.
_READERS: dict[int, Callable[..., Any]] = {1: format1.migrate, FORMAT_VERSION: from_json}
# Deflate codes at most 258 bytes in two bits, so it cannot compress by more than 1,032.
_MAX_COMPRESSION = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}

_HEADER = "header"
_FORMAT = "shrinkage model"
_FOREIGN = "This is not a shrinkage model file. `shrinkage fit` writes model.npz."


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a fitted model to a file. If writing fails, an earlier file there is left whole.

    Splitters are not stored, nor is a callable kernel: hand that back to `load`.

    Parameters
    ----------
    model : estimator
        Any fitted estimator of this package.
    path : str or path
        The file to write, by convention ending in `.npz`.
    """
    write_files({Path(path).expanduser(): partial(write_model, model)})


def write_model(model: Any, stream: BinaryIO) -> None:
    if not is_model(model):
        raise InputError(f"save takes one of shrinkage's models, not a {type(model).__name__}.")
    _require_fitted(model)
    tree, arrays = to_json(to_document(model))
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            _write_array(archive, name, array)
        header = {"format": _FORMAT, "format_version": FORMAT_VERSION, "written_by": __version__}
        header |= {"checksum": checksum(archive, tree), "model": tree}
        _write_array(archive, _HEADER, np.array(json.dumps(header)))


def load(path: str | os.PathLike[str], kernel: Callable[..., Any] | None = None) -> Any:
    """Read a model that `save` or a command wrote. Loading runs no code from the file.

    Parameters
    ----------
    path : str or path
        The model file.
    kernel : callable, optional
        The function of a model that was fitted with a callable kernel.

    Returns
    -------
    estimator
        The fitted model.

    Raises
    ------
    InputError
        If the file is missing, damaged, foreign, or from a newer release.
    """
    return _load(path, kernel, to_predict=False)


def load_to_predict(path: Path) -> Any:
    """As `load`, but a table model is a `SavedTableModel`, which is quicker to import."""
    return _load(path, None, to_predict=True)


def _load(path: str | os.PathLike[str], kernel: Callable[..., Any] | None, to_predict: bool) -> Any:
    try:
        with Path(path).expanduser().open("rb") as stream:
            return _read_model(stream, kernel, to_predict)
    except OSError as error:
        raise InputError(f"{os.fspath(path)}: {error.strerror}.") from None
    except InputError as error:
        raise InputError(f"{os.fspath(path)}: {error}") from None


def _read_model(stream: BinaryIO, kernel: Callable[..., Any] | None, to_predict: bool) -> Any:
    def the_kernel(name: str) -> Callable[..., Any]:
        if not callable(kernel):
            raise InputError(
                f"The model was fitted with the kernel function {name!r}, which a file cannot "
                "hold. Hand it back in Python: load(path, kernel=function)."
            )
        return kernel

    if stream.read(2) not in (b"PK", b"P", b""):
        raise InputError(_FOREIGN)
    try:
        file_bytes = stream.seek(0, os.SEEK_END)
        with zipfile.ZipFile(stream) as archive:
            header = _read_header(archive, file_bytes)
            read = _READERS[header["format_version"]]
            document = read(header["model"], cache(partial(_read_array, archive)))
        if to_predict and "ensemble" in document.state:
            return from_document(document, the_kernel, SavedTableModel)
        _require_fitted(model := from_document(document, the_kernel))
    except InputError:
        raise
    except Exception as error:  # Damage can surface anywhere in zipfile, zlib, NumPy or the tree.
        raise InputError(
            "The model file is truncated or damaged. Copy it again, or fit the model again."
        ) from error
    return model


def _require_fitted(model: Any) -> None:
    from sklearn.utils.validation import check_is_fitted

    check_is_fitted(model)


def _read_header(archive: zipfile.ZipFile, file_bytes: int) -> Any:
    if f"{_HEADER}.npy" not in archive.namelist():
        raise InputError(_FOREIGN)
    _require_room(archive, file_bytes)
    header = json.loads(_read_array(archive, _HEADER).item())
    if header.get("format") != _FORMAT:
        raise InputError(_FOREIGN)
    if (version := header["format_version"]) > FORMAT_VERSION:
        raise InputError(
            f"This model file has format version {version}, from a newer "
            f"shrinkage. This one ({__version__}) reads up to version {FORMAT_VERSION}: upgrade it."
        )
    if header["checksum"] != checksum(archive, header["model"]):
        raise ValueError("The file is not as it was written.")
    return header


def checksum(archive: zipfile.ZipFile, tree: Any) -> str:
    """A hash of the tree and the arrays. A member's CRC would not show that it was replaced."""
    arrays = [each for each in archive.infolist() if each.filename != f"{_HEADER}.npy"]
    listed = sorted((each.filename, each.file_size, each.CRC) for each in arrays)
    return hashlib.sha256(json.dumps([tree, listed], sort_keys=True).encode()).hexdigest()


def _require_room(archive: zipfile.ZipFile, file_bytes: int) -> None:
    """The members must fit in the file, and their arrays in memory."""
    entries = archive.infolist()
    if sum(each.file_size / _MAX_COMPRESSION[each.compress_type] for each in entries) > file_bytes:
        raise ValueError("The members declare more than the file can hold.")
    numbers = sum(each.file_size for each in entries) / 8
    require_memory(numbers, "The model", "Use a larger machine.")


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """The array must fill its member: that bounds its size, and makes zipfile test the CRC."""
    entry = archive.getinfo(f"{name}.npy")
    with archive.open(entry) as member:
        np.lib.format.read_magic(member)
        shape, _, dtype = np.lib.format.read_array_header_1_0(member)
        if member.tell() + math.prod(shape) * dtype.itemsize != entry.file_size:
            raise ValueError(f"{name} does not have the size that it declares.")
        member.seek(0)
        return np.lib.format.read_array(member, allow_pickle=False)


def _write_array(archive: zipfile.ZipFile, name: str, array: np.ndarray) -> None:
    entry = zipfile.ZipInfo(f"{name}.npy")  # Undated, so equal models give equal files.
    if array.dtype.kind != "f":  # Deflating measurements is slow and gains little.
        entry.compress_type = zipfile.ZIP_DEFLATED
    with archive.open(entry, "w", force_zip64=True) as member:
        np.lib.format.write_array(member, array, version=(1, 0), allow_pickle=False)
