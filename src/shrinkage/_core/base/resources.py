"""The machine's cores and memory."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, reduce
from typing import TypeVar

import psutil
from threadpoolctl import ThreadpoolController

from shrinkage._core.base.arrays import spans, working_device
from shrinkage._core.base.devices import free_bytes
from shrinkage._errors import InputError

Item = TypeVar("Item")
Result = TypeVar("Result")

_cores_taken = threading.Lock()
# The `pool` and the number of `workers`, on a thread that is within `keeping_cores`.
_kept = threading.local()


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def _workers() -> int:
    """As many as BLAS may use, so that OMP_NUM_THREADS and joblib's limits are obeyed."""
    if working_device.get() is not None:
        return 1
    if hasattr(_kept, "pool"):
        return _kept.workers
    # Some packages bring a BLAS of their own that has no threads, which says nothing of the limit.
    pools = [pool for pool in _blas().info() if pool.get("threading_layer") != "disabled"]
    return min((pool["num_threads"] for pool in pools), default=1)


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


def parallel_map(
    function: Callable[[Item], Result], items: Sequence[Item], together: bool = True
) -> list[Result]:
    """Give each core whole items, so that element-wise work runs in parallel as well as BLAS.

    Unless `together`, the items are done one at a time.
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


def spare_numbers() -> int:
    """How many more float64 numbers memory can hold: the GPU's, if one is at work."""
    free = free_bytes(working_device.get())
    return int(psutil.virtual_memory().available if free is None else free) // 8


def require_memory(numbers: float, job: str, remedy: str) -> None:
    """Refuse, before it starts, a job that holds more float64 numbers than memory can."""
    needed, available = 8 * numbers, 8 * spare_numbers()
    if needed > available:
        raise InputError(
            f"{job} needs {needed / 1e9:,.1f} GB of memory and {available / 1e9:,.1f} GB is free. "
            f"{remedy}"
        )
