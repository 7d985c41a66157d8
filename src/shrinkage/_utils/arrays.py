"""Arrays on any device: a thin layer over the array API standard.

Anything with a side of n rows or d columns lives on the caller's device. Row positions, alphas and
losses are small, and are always NumPy arrays. A device is passed around as any array that is on it.
"""

import dataclasses
import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from importlib import import_module
from importlib.util import find_spec
from typing import Any, TypeAlias

import array_api_compat
import numpy as np
from array_api_compat import is_cupy_array, is_torch_array
from numpy.typing import NDArray
from scipy import sparse

from shrinkage._utils.errors import InputError

Array: TypeAlias = Any
Index: TypeAlias = slice | NDArray

EPS = float(np.finfo(np.float64).eps)
TINY = float(np.finfo(np.float64).tiny)

# float64 numbers in a block: 1 MiB, about the size of one core's L2 cache.
_BLOCK_SIZE = 2**17
# Rule of thumb: launching a GPU operation takes about as long as running a block of CPU size.
_DEVICE_BLOCK_SCALE = 128
# Under this variable, which Dask sets on its workers, every block's memory is mapped afresh. Blocks
# of several megabytes get huge pages, and took a quarter less time than those that stay in cache.
_CPU_BLOCK_SCALE = 16 if "MALLOC_TRIM_THRESHOLD_" in os.environ else 1
# CuPy's first release with `.mT`.
_MIN_CUPY = 14

# Stands for the CPU. Only its type matters.
CPU = np.empty(0)
# The device that `using_device` has selected, or None for the CPU.
working_device: ContextVar[Array | None] = ContextVar("working_device", default=None)


def is_numpy(array: Array) -> bool:
    return isinstance(array, np.ndarray | np.generic) or sparse.issparse(array)


def on_device(array: Array) -> bool:
    """A torch, CuPy or array-api-strict array. The solvers need mutable arrays."""
    is_strict = type(array).__module__.startswith("array_api_strict")
    return is_strict or is_torch_array(array) or is_cupy_array(array)


def on_cluster(array: Array) -> bool:
    """A Dask array or frame."""
    return hasattr(type(array), "__dask_graph__")


def namespace(array: Array) -> Any:
    """The array API module of the array's library."""
    return np if is_numpy(array) else array_api_compat.array_namespace(array)


def _device(array: Array) -> Any:
    return "cpu" if is_numpy(array) else array_api_compat.device(array)


def from_numpy(values: Any, reference: Array) -> Array:
    """NumPy or Python values, with their dtype, on the reference's device."""
    if not on_device(reference):
        return np.asarray(values)
    return namespace(reference).asarray(np.array(values, order="C"), device=_device(reference))


def to_device(array: Array, reference: Array) -> Array:
    """An array from anywhere, on the reference's device."""
    if not on_device(array):
        return from_numpy(array, reference) if on_device(reference) else array
    if not on_device(reference):
        return to_numpy(array)
    there = namespace(array) is namespace(reference) and _device(array) == _device(reference)
    return array if there else from_numpy(to_numpy(array), reference)


def full(shape: int | tuple[int, ...], value: float, reference: Array) -> Array:
    """A float64 array on the reference's device."""
    xp = namespace(reference)
    create = xp.zeros if value == 0 else lambda size, **where: xp.full(size, value, **where)
    return create(shape, dtype=xp.float64, device=_device(reference))


def identity(size: int, reference: Array) -> Array:
    xp = namespace(reference)
    return xp.eye(size, dtype=xp.float64, device=_device(reference))


def to_numpy(array: Array) -> NDArray:
    if not on_device(array):
        return np.asarray(array)
    if is_torch_array(array):
        # NumPy has no bfloat16.
        return (array.float() if "bfloat" in str(array.dtype) else array).detach().cpu().numpy()
    return array.get() if hasattr(array, "get") else np.from_dlpack(array, device="cpu")


def as_float64(array: Array) -> Array:
    return cast(array, namespace(array).float64)


def cast(array: Array, dtype: Any) -> Array:
    if not on_device(array):
        return array.astype(dtype, copy=False)
    return namespace(array).astype(array, dtype, copy=False)


def copy_of(array: Array) -> Array:
    return namespace(array).asarray(array, copy=True) if on_device(array) else array.copy()


def as_type_of(array: Array, reference: Array) -> Array:
    return cast(array, reference.dtype)


def precision_of(array: Array) -> float:
    """The relative rounding error already in the array's values."""
    xp = namespace(array)
    return float(xp.finfo(xp.float32).eps) if array.dtype == xp.float32 else EPS


def take(array: Array, index: Index, axis: int = 0) -> Array:
    key = (slice(None),) * axis + (index,)
    if is_numpy(array):
        return array[key]
    if isinstance(index, slice):
        return array[(*key, ...)]
    return namespace(array).take(array, from_numpy(index, array), axis=axis)


def column_squares(matrix: Array) -> Array:
    """Σᵢ matrixᵢⱼ² for each column j."""
    if is_numpy(matrix):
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
    parts = -(-count // max(size, 1))
    return [slice(count * i // parts, count * (i + 1) // parts) for i in range(parts)]


def block_scale() -> int:
    """How many times larger than a CPU's cache a block should be."""
    return _CPU_BLOCK_SCALE if working_device.get() is None else _DEVICE_BLOCK_SCALE


def row_blocks(rows: int, width: int, fewest: int = 256) -> list[slice]:
    """Blocks of rows that stay in cache, but are tall enough for efficient products."""
    return spans(rows, max(fewest, _BLOCK_SIZE * block_scale() // max(width, 1)))


def inner(first: Array, second: Array) -> float:
    return float(namespace(first).sum(first * second))


def evenly_spaced(count: int, most: int) -> list[int]:
    """Up to `most` positions spread over range(count)."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()


def device_named(name: Any) -> Array:
    """For "cpu", "cuda" or "cuda:N". A GPU is reached through torch, or else through CuPy."""
    if not (match := re.fullmatch(r"cpu|cuda(?::(\d+))?", str(name))):
        raise InputError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {name!r}.")
    if match[0] == "cpu":
        return CPU
    index, found = int(match[1] or 0), 0
    if find_spec("torch"):
        torch = import_module("torch")
        if index < (found := torch.cuda.device_count()):
            return torch.empty(0, device=f"cuda:{index}")
    if find_spec("cupy"):
        cupy = import_module("cupy")
        with suppress(cupy.cuda.runtime.CUDARuntimeError):  # There is no driver.
            found = cupy.cuda.runtime.getDeviceCount()
            if index < found:
                with cupy.cuda.Device(index):
                    return on_supported_device(cupy.empty(0))
    raise InputError(
        f"The device {name} was asked for, but PyTorch and CuPy find {found} GPUs here. "
        "Use device='cpu', or install a build of either for CUDA."
    )


def on_supported_device(array: Array) -> Array:
    """The array itself, or a copy on the CPU if it is on an Apple GPU, which has no float64."""
    if is_cupy_array(array):
        version = import_module("cupy").__version__
        if int(version.split(".")[0]) < _MIN_CUPY:
            raise InputError(
                f"CuPy {_MIN_CUPY} or later is needed, and this is {version}. Upgrade it."
            )
    return array.cpu() if is_torch_array(array) and array.is_mps else array


@contextmanager
def using_device(device: Array) -> Iterator[None]:
    """Size blocks and check memory for that device, and leave parallel work to it."""
    token = working_device.set(device if on_device(device) else None)
    try:
        with ExitStack() as stack:
            if is_cupy_array(device):
                stack.enter_context(device.device)
                # By default the result of a failed factorisation is undefined.
                stack.enter_context(import_module("cupyx").errstate(linalg="raise"))
            yield
    except (RuntimeError, MemoryError) as error:
        if type(error).__name__ != "OutOfMemoryError":  # Its name in both torch and CuPy.
            raise
        raise InputError("The GPU's memory ran out. Use fewer rows, or the CPU.") from error
    finally:
        working_device.reset(token)


def free_gpu_bytes(array: Array) -> int | None:
    """On the array's GPU, counting what its library caches for reuse. None if it is on no GPU."""
    if is_torch_array(array) and array.is_cuda:
        cuda, device = import_module("torch").cuda, array.device
        cached = cuda.memory_reserved(device) - cuda.memory_allocated(device)
        return int(cuda.mem_get_info(device)[0] + cached)
    if is_cupy_array(array):
        cached = import_module("cupy").get_default_memory_pool().free_bytes()
        return int(array.device.mem_info[0] + cached)
    return None


def map_arrays(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to each array within nested dataclasses, tuples, lists and dicts."""
    changed: dict[int, Any] = {}

    def of(value: Any) -> Any:
        if hasattr(value, "shape") and hasattr(value, "dtype"):
            if id(value) not in changed:  # An array that is shared stays shared.
                changed[id(value)] = change(value)
            return changed[id(value)]
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            names = [field.name for field in dataclasses.fields(value)]
            return dataclasses.replace(value, **{name: of(getattr(value, name)) for name in names})
        if type(value) in (tuple, list):
            return type(value)(map(of, value))
        if type(value) is dict:
            return {key: of(item) for key, item in value.items()}
        return value

    return of(value)


def arrays_to_numpy(value: Any) -> Any:
    """The same structure, with NumPy arrays in place of those on a device."""
    return map_arrays(value, lambda array: to_numpy(array) if on_device(array) else array)


def run_on(device: Array, function: Callable[..., Any], rows: Any, *args: Any) -> Any:
    """function(rows, *args) with the rows on the device, and its results as NumPy arrays."""
    if not on_device(device):
        return function(rows, *args)
    with using_device(device):
        rows = map_arrays(rows, lambda array: to_device(array, device))
        return arrays_to_numpy(function(rows, *args))


def fingerprint(values: Any) -> int:
    """A checksum of the numbers and their order, to single precision."""
    with np.errstate(over="ignore"):
        rounded = np.ascontiguousarray(values, np.float64).astype(np.float32) + np.float32(0)
    return zlib.crc32(np.nan_to_num(rounded, copy=False).ravel().view(np.uint8).data)
