"""The .npz archive of a model file: plain arrays, and the checks that they are as written."""

import hashlib
import json
import math
import zipfile
from typing import Any

import numpy as np

from shrinkage._core.base.resources import require_memory

HEADER = "header"
# Deflate cannot compress by more than this.
_MOST_COMPRESSION = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}


def write_array(archive: zipfile.ZipFile, name: str, array: np.ndarray) -> None:
    entry = zipfile.ZipInfo(f"{name}.npy")  # Undated, so equal models give equal files.
    if array.dtype.kind != "f":  # Deflating measurements is slow and gains little.
        entry.compress_type = zipfile.ZIP_DEFLATED
    with archive.open(entry, "w", force_zip64=True) as member:
        np.lib.format.write_array(member, array, version=(1, 0), allow_pickle=False)


def read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """The array must fill its member: that bounds its size, and makes zipfile test the CRC."""
    entry = archive.getinfo(f"{name}.npy")
    with archive.open(entry) as member:
        np.lib.format.read_magic(member)
        shape, _, dtype = np.lib.format.read_array_header_1_0(member)
        if member.tell() + math.prod(shape) * dtype.itemsize != entry.file_size:
            raise ValueError(f"{name} does not have the size that it declares.")
        member.seek(0)
        return np.lib.format.read_array(member, allow_pickle=False)


def require_room(archive: zipfile.ZipFile, file_bytes: int) -> None:
    """The members must fit in the file, and their arrays in memory."""
    entries = archive.infolist()
    if sum(each.file_size / _MOST_COMPRESSION[each.compress_type] for each in entries) > file_bytes:
        raise ValueError("The members declare more than the file can hold.")
    require_memory(
        sum(each.file_size for each in entries) / 8, "The model", "Use a larger machine."
    )


def checksum(archive: zipfile.ZipFile, tree: Any) -> str:
    """Binds the tree to the arrays. A member's own CRC would not show that it was replaced."""
    arrays = [each for each in archive.infolist() if each.filename != f"{HEADER}.npy"]
    listed = sorted((each.filename, each.file_size, each.CRC) for each in arrays)
    return hashlib.sha256(json.dumps([tree, listed], sort_keys=True).encode()).hexdigest()
