"""Working on the device that the caller's arrays are on, and bringing results back from it."""

import dataclasses
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
from array_api_compat import is_cupy_array, is_torch_array

from shrinkage._core.base.arrays import Array, moved, on_device, to_host, working_device
from shrinkage._errors import InputError

# A place is given by any array that is there.
HOST = np.empty(0)
# The first release with `.mT`.
_CUPY = 14


def place_named(name: Any) -> Array:
    """For "cpu", "cuda" or "cuda:N". A GPU is reached through torch, or else through CuPy."""
    if not (match := re.fullmatch(r"cpu|cuda(?::(\d+))?", str(name))):
        raise InputError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {name!r}.")
    if match[0] == "cpu":
        return HOST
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
                    return usable(cupy.empty(0))
    raise InputError(
        f"The device {name} was asked for, but PyTorch and CuPy find {found} GPUs here. "
        "Use the device cpu, or install a build of either for CUDA."
    )


def usable(array: Array) -> Array:
    """The array where the solvers can work on it. Apple's GPUs have no float64."""
    if (
        is_cupy_array(array)
        and int((version := import_module("cupy").__version__).split(".")[0]) < _CUPY
    ):
        raise InputError(f"CuPy {_CUPY} or later is needed, and this is {version}. Upgrade it.")
    return array.cpu() if is_torch_array(array) and array.is_mps else array


@contextmanager
def working_on(place: Array) -> Iterator[None]:
    """Size blocks and check memory for that device, and leave parallel work to it."""
    token = working_device.set(place if on_device(place) else None)
    try:
        with ExitStack() as stack:
            if is_cupy_array(place):
                stack.enter_context(place.device)
                # By default the result of a failed factorisation is undefined.
                stack.enter_context(import_module("cupyx").errstate(linalg="raise"))
            yield
    except (RuntimeError, MemoryError) as error:
        if type(error).__name__ != "OutOfMemoryError":  # Its name in both torch and CuPy.
            raise
        raise InputError("The GPU's memory ran out. Use fewer rows, or the CPU.") from error
    finally:
        working_device.reset(token)


def free_bytes(place: Array) -> int | None:
    """Of a GPU, with what its library holds for reuse. None for any other place."""
    if is_torch_array(place) and place.is_cuda:
        cuda, device = import_module("torch").cuda, place.device
        cached = cuda.memory_reserved(device) - cuda.memory_allocated(device)
        return int(cuda.mem_get_info(device)[0] + cached)
    if is_cupy_array(place):
        cached = import_module("cupy").get_default_memory_pool().free_bytes()
        return int(place.device.mem_info[0] + cached)
    return None


def with_arrays(value: Any, change: Callable[[Any], Any]) -> Any:
    """Dataclasses, tuples, lists and dicts rebuilt around `change` of each array they hold."""
    changed: dict[int, Any] = {}

    def of(value: Any) -> Any:
        if hasattr(value, "shape") and hasattr(value, "dtype"):
            if id(value) not in changed:  # What was one array stays one.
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


def brought_home(value: Any) -> Any:
    """With every array that was on a device on the host."""
    return with_arrays(value, lambda array: to_host(array) if on_device(array) else array)


def done_on(place: Array, function: Callable[..., Any], rows: Any, *args: Any) -> Any:
    """function(rows, *args) with the rows at that place, and its result brought home."""
    if not on_device(place):
        return function(rows, *args)
    with working_on(place):
        return brought_home(function(with_arrays(rows, lambda array: moved(array, place)), *args))
