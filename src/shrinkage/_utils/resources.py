"""Parallel maps that share the cores with BLAS, when to load Numba, and checks of free memory."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, reduce
from pathlib import Path
from typing import TypeVar

import psutil
from joblib import cpu_count
from threadpoolctl import ThreadpoolController

from shrinkage._utils.arrays import free_gpu_bytes, spans, working_device
from shrinkage._utils.errors import InputError

Item = TypeVar("Item")
Result = TypeVar("Result")

_CGROUP, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For each version of cgroups: the limit, the use, and the cache within it that can be dropped.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}

# 1 MB of float64. Asking the system takes up to a millisecond, which is more than such a job may.
_SMALL_JOB = 2**17

_cores_taken = threading.Lock()
# The `pool` and the number of `workers`, on a thread that is within `keeping_cores`.
_kept = threading.local()

# Measured, roughly: importing Numba and loading a first function from its cache.
_NUMBA_SECONDS = 0.5
_seconds_without_numba = 0.0


def repays_numba(seconds: float) -> bool:
    """Whether to run a compiled loop, for work that takes NumPy about so long.

    Numba is loaded once going without has cost as much as loading it, so that neither a short
    command nor a long-running server takes over twice the least time.
    """
    global _seconds_without_numba
    _seconds_without_numba += seconds
    return _seconds_without_numba > _NUMBA_SECONDS or "numba" in sys.modules


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def _workers() -> int:
    """As many threads as BLAS may use, so that OMP_NUM_THREADS and joblib's limits are obeyed."""
    if working_device.get() is not None:
        return 1
    if hasattr(_kept, "pool"):
        return _kept.workers
    # Some packages bring a BLAS of their own that has no threads, which says nothing of the limit.
    pools = [pool for pool in _blas().info() if pool.get("threading_layer") != "disabled"]
    if pools:
        return min(pool["num_threads"] for pool in pools)
    # Apple's Accelerate cannot be seen or asked.
    limits = (os.environ.get(name, "") for name in ("VECLIB_MAXIMUM_THREADS", "OMP_NUM_THREADS"))
    return min([cpu_count(), *(max(int(limit), 1) for limit in limits if limit.isdigit())])


@contextmanager
def taking_cores(most: int) -> Iterator[int]:
    """How many threads to run, while BLAS keeps each to its share of the cores.

    A nested or concurrent call finds the cores taken, and is given one.
    """
    cores = _workers()
    if min(most, cores) < 2 or not _cores_taken.acquire(blocking=False):
        yield 1
        return
    try:
        # Three items on two cores finish sooner all at once than with one left to run alone.
        workers = most if most < 2 * cores else cores
        with _blas().limit(limits=max(cores // workers, 1)):
            yield workers
    finally:
        _cores_taken.release()


@contextmanager
def keeping_cores(most: int) -> Iterator[None]:
    """Up to `most` threads serve every `parallel_map` within, and BLAS keeps to its share.

    This suits maps with only small products between them. After each product that they join in,
    BLAS's own threads spin for many milliseconds, on cores that the next map needs.
    """
    with taking_cores(most) as workers:
        if workers == 1:
            yield
            return
        with ThreadPoolExecutor(workers) as pool:
            _kept.pool, _kept.workers = pool, workers
            try:
                yield
            finally:
                del _kept.pool, _kept.workers


def kept_threads() -> int:
    """How many threads `keeping_cores` has kept for the maps on this one, or else 1."""
    return getattr(_kept, "workers", 1)


def on_kept_threads(function: Callable[[int], Result], count: int) -> list[Result]:
    """The results for range(count), up to `kept_threads`, of jobs that take about a millisecond.

    This thread does the first, which saves waking another and keeps two from sharing a core.
    """
    others = _kept.pool.map(function, range(1, count)) if count > 1 else ()
    return [function(0), *others]


def parallel_map(
    function: Callable[[Item], Result], items: Sequence[Item], together: bool = True
) -> list[Result]:
    """Give each core whole items, so that element-wise work runs in parallel as well as BLAS.

    With `together=False`, the items are done one at a time.
    """
    if together and len(items) > 1:
        with keeping_cores(len(items)):
            if hasattr(_kept, "pool"):
                return list(_kept.pool.map(function, items))
    return [function(item) for item in items]


def parallel_reduce(
    function: Callable[[Item], Result],
    merge: Callable[[Result, Result], Result],
    items: Sequence[Item],
) -> Result:
    """Merge the results of all items, holding only a few results for each core at a time."""
    shares = spans(len(items), -(-len(items) // _workers()))
    return reduce(merge, parallel_map(lambda s: reduce(merge, map(function, items[s])), shares))


@cache
def _cgroups() -> list[tuple[Path, str, str, str]]:
    """The control groups that limit this process's memory: its own, and any above it."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    groups = (line.split(":", 2)[1:] for line in lines)
    return [
        (folder, *_CGROUP_FILES[kind])
        for kind, own in groups
        if kind in _CGROUP_FILES
        for level in (Path(own.lstrip("/")), *Path(own.lstrip("/")).parents)
        if ((folder := _CGROUP / kind / level) / _CGROUP_FILES[kind][0]).exists()
    ]


def _memory_left() -> Iterator[int]:
    """In bytes: on the machine, under `ulimit -v`, and in a container or a batch job."""
    yield psutil.virtual_memory().available
    if hasattr(psutil, "RLIMIT_AS") and (limit := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) > 0:
        yield max(limit - psutil.Process().memory_info().vms, 0)
    for folder, most, used, droppable in _cgroups():
        with suppress(OSError, ValueError):  # With no limit, the file says "max".
            left = int((folder / most).read_text()) - int((folder / used).read_text())
            counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            yield max(left + int(counts.get(droppable, 0)), 0)


def available_floats() -> int:
    """How many more float64 numbers memory can hold: the GPU's memory, if one is in use."""
    free = free_gpu_bytes(working_device.get())
    return (min(_memory_left()) if free is None else free) // 8


def require_memory(numbers: float, job: str, remedy: str) -> None:
    """Refuse, before it starts, a job that holds more float64 numbers than memory can."""
    if numbers < _SMALL_JOB:
        return
    needed, available = 8 * numbers, 8 * available_floats()
    if needed > available:
        raise InputError(
            f"{job} needs {needed / 1e9:,.1f} GB of memory and {available / 1e9:,.1f} GB is free. "
            f"{remedy}"
        )
