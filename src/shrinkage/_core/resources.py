"""The machine's cores and memory."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, reduce
from typing import TypeVar

import psutil
from threadpoolctl import ThreadpoolController

from shrinkage._core.arrays import spans
from shrinkage._errors import InputError

Item = TypeVar("Item")
Result = TypeVar("Result")

_cores_taken = threading.Lock()


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def _workers() -> int:
    """As many as BLAS may use, so that OMP_NUM_THREADS and joblib's limits are obeyed."""
    return min((pool["num_threads"] for pool in _blas().info()), default=1)


def parallel_map(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Give each core whole items, so that element-wise work runs in parallel as well as BLAS.

    A nested or concurrent call finds the cores taken and runs in its own thread.
    """
    if len(items) < 2 or _workers() < 2 or not _cores_taken.acquire(blocking=False):
        return [function(item) for item in items]
    try:
        # Three items on two cores finish sooner all at once than with one left to run alone.
        workers = len(items) if len(items) < 2 * _workers() else _workers()
        share = max(_workers() // workers, 1)
        with _blas().limit(limits=share), ThreadPoolExecutor(workers) as pool:
            return list(pool.map(function, items))
    finally:
        _cores_taken.release()


def parallel_reduce(
    function: Callable[[Item], Result],
    merge: Callable[[Result, Result], Result],
    items: Sequence[Item],
) -> Result:
    """Merge the results of all items, holding only a few results for each core at a time."""
    shares = spans(len(items), -(-len(items) // _workers()))
    return reduce(merge, parallel_map(lambda s: reduce(merge, map(function, items[s])), shares))


def spare_numbers() -> int:
    """How many more float64 numbers memory can hold."""
    return int(psutil.virtual_memory().available) // 8


def require_memory(numbers: float, job: str, remedy: str) -> None:
    """Refuse, before it starts, a job that holds more float64 numbers than memory can."""
    needed, available = 8 * numbers, 8 * spare_numbers()
    if needed > available:
        raise InputError(
            f"{job} needs {needed / 1e9:,.1f} GB of memory and {available / 1e9:,.1f} GB is free. "
            f"{remedy}"
        )
