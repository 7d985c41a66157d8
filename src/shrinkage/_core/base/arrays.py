"""The thin layer over the array API standard that the rest of the mathematics stands on.

Anything with a side of n rows or d columns lives on the caller's device. Row positions, strengths
and losses are small, and are NumPy arrays on the host.
"""

import os
from contextvars import ContextVar
from typing import Any, TypeAlias

import array_api_compat
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

Array: TypeAlias = Any
Host: TypeAlias = NDArray[Any]
Index: TypeAlias = slice | Host

EPS = float(np.finfo(np.float64).eps)
TINY = float(np.finfo(np.float64).tiny)

# Starting an operation costs a GPU as long as working through a block that suits a CPU's cache.
_DEVICE_STRETCH = 128
# Under this setting, which Dask gives its workers, every block's memory is mapped afresh. Blocks
# of several megabytes get huge pages, and took a quarter less time than those that stay in cache.
_HOST_STRETCH = 16 if "MALLOC_TRIM_THRESHOLD_" in os.environ else 1

# An array on the device at work, if any: see `devices.working_on`.
working_device: ContextVar[Array | None] = ContextVar("working_device", default=None)


def on_host(array: Array) -> bool:
    return isinstance(array, np.ndarray | np.generic) or sparse.issparse(array)


def on_device(array: Array) -> bool:
    """A torch, CuPy or array-api-strict array. The solvers need arrays that can be changed."""
    return (
        array_api_compat.is_torch_array(array)
        or array_api_compat.is_cupy_array(array)
        or type(array).__module__.startswith("array_api_strict")
    )


def on_cluster(array: Array) -> bool:
    """A Dask array or frame."""
    return hasattr(type(array), "__dask_graph__")


def namespace(array: Array) -> Any:
    return np if on_host(array) else array_api_compat.array_namespace(array)


def _device(array: Array) -> Any:
    return "cpu" if on_host(array) else array_api_compat.device(array)


def like(values: Any, reference: Array) -> Array:
    """Host values, with their dtype, on the reference's device."""
    if not on_device(reference):
        return np.asarray(values)
    return namespace(reference).asarray(np.array(values, order="C"), device=_device(reference))


def moved(array: Array, reference: Array) -> Array:
    """An array from anywhere, on the reference's device."""
    if not on_device(array):
        return like(array, reference) if on_device(reference) else array
    if not on_device(reference):
        return to_host(array)
    there = namespace(array) is namespace(reference) and _device(array) == _device(reference)
    return array if there else like(to_host(array), reference)


def full(shape: int | tuple[int, ...], value: float, reference: Array) -> Array:
    xp = namespace(reference)
    create = xp.zeros if value == 0 else lambda size, **where: xp.full(size, value, **where)
    return create(shape, dtype=xp.float64, device=_device(reference))


def identity(size: int, reference: Array) -> Array:
    xp = namespace(reference)
    return xp.eye(size, dtype=xp.float64, device=_device(reference))


def to_host(array: Array) -> Host:
    if not on_device(array):
        return np.asarray(array)
    if array_api_compat.is_torch_array(array):
        # NumPy has no bfloat16.
        return (array.float() if "bfloat" in str(array.dtype) else array).detach().cpu().numpy()
    return array.get() if hasattr(array, "get") else np.from_dlpack(array, device="cpu")


def as_float64(array: Array) -> Array:
    if on_host(array):
        return array.astype(np.float64, copy=False)
    xp = namespace(array)
    return xp.astype(array, xp.float64, copy=False)


def cast(array: Array, dtype: Any) -> Array:
    if not on_device(array):
        return array.astype(dtype, copy=False)
    return namespace(array).astype(array, dtype, copy=False)


def copy_of(array: Array) -> Array:
    return namespace(array).asarray(array, copy=True) if on_device(array) else array.copy()


def as_type_of(array: Array, reference: Array) -> Array:
    return namespace(array).astype(array, reference.dtype, copy=False)


def precision_of(array: Array) -> float:
    """The relative rounding error already in the array's values."""
    xp = namespace(array)
    return float(xp.finfo(xp.float32).eps) if array.dtype == xp.float32 else EPS


def take(array: Array, index: Index, axis: int = 0) -> Array:
    key = (slice(None),) * axis + (index,)
    if on_host(array):
        return array[key]
    if isinstance(index, slice):
        return array[(*key, ...)]
    return namespace(array).take(array, like(index, array), axis=axis)


def column_squares(matrix: Array) -> Array:
    """Σᵢ matrixᵢⱼ² for each column j."""
    if on_host(matrix):
        return np.einsum("ij,ij->j", matrix, matrix)
    return namespace(matrix).sum(matrix * matrix, axis=0)


def row_squares(matrix: Array) -> Array:
    return column_squares(matrix.T)


def reciprocal(values: Array, valid: Array) -> Array:
    """1/values where `valid`, and 0 elsewhere."""
    xp = namespace(values)
    return xp.where(valid, 1 / xp.where(valid, values, 1.0), 0.0)


def spans(count: int, size: int) -> list[slice]:
    """Consecutive slices of nearly equal length, at most `size`, that cover range(count)."""
    pieces = -(-count // max(size, 1))
    return [slice(count * i // pieces, count * (i + 1) // pieces) for i in range(pieces)]


def stretch() -> int:
    """How many times larger than a CPU's cache a block should be."""
    return _HOST_STRETCH if working_device.get() is None else _DEVICE_STRETCH


def row_blocks(rows: int, width: int, fewest: int = 256) -> list[slice]:
    """Blocks of rows that stay in cache, but are tall enough for efficient products."""
    return spans(rows, max(fewest, 2**17 * stretch() // max(width, 1)))


def inner(first: Array, second: Array) -> float:
    return float(namespace(first).sum(first * second))


def evenly(count: int, most: int) -> list[int]:
    """Up to `most` positions spread over range(count)."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()
