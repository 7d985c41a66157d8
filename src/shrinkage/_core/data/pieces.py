"""Data in consecutive pieces that can only be visited: held here, streamed, or on a cluster.

A solver sends a function to every piece and merges the small results. The order of merging is
fixed, so the answer does not depend on which piece was ready first.
"""

import functools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from shrinkage._core.base.arrays import Array
from shrinkage._core.base.resources import taking_cores

Function = Callable[[Any], Any]
Merge = Callable[[Any, Any], Any]

# Each reader holds a piece, so more cores than this would cost memory and wait on the disk.
_MOST_READERS = 4


def applied(function: Function, item: Any) -> Any:
    """None stands for a piece with no rows, which no function sees."""
    return None if item is None else function(item)


def merged(merge: Merge, results: Iterable[Any]) -> Any:
    def step(one: Any, other: Any) -> Any:
        return other if one is None else one if other is None else merge(one, other)

    return functools.reduce(step, results, None)


def add_each(one: tuple[Any, ...], other: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(a + b for a, b in zip(one, other, strict=True))


class Pieces:
    """Functions that are sent may be pickled, so they must not refer to the pieces themselves."""

    def map(self, function: Function) -> "Pieces":
        """Unless the pieces are held here, each later pass runs the function again."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        """The pieces in order, with only a few here at a time."""
        raise NotImplementedError

    def reduce(self, function: Function, merge: Merge) -> Any:
        """One pass."""
        return merged(merge, self.map(function))

    def keep(self) -> "Pieces":
        """Computed once for all later passes, if there is anywhere to hold them."""
        return self

    def update(self, function: Function, merge: Merge) -> Any:
        """`reduce` by a function that changes the kept pieces, which must have `copy`."""
        return self.reduce(function, merge)

    def stacked(self, function: Function, shape: tuple[int, ...], dtype: Any) -> Array:
        """One array of the function's results, which have this shape for each row."""
        raise NotImplementedError


@dataclass(frozen=True)
class Whole(Pieces):
    """All the data, in memory."""

    item: Any

    def map(self, function: Function) -> "Whole":
        return Whole(applied(function, self.item))

    def __iter__(self) -> Iterator[Any]:
        yield self.item

    def stacked(self, function: Function, shape: tuple[int, ...], dtype: Any) -> Array:
        return function(self.item)


@dataclass(frozen=True)
class Streamed(Pieces):
    """Each pass calls `source` afresh, and works on a piece for each core."""

    source: Callable[[], Iterable[Any]]
    steps: tuple[Function, ...] = ()

    def map(self, function: Function) -> "Streamed":
        return Streamed(self.source, (*self.steps, function))

    def __iter__(self) -> Iterator[Any]:
        def work(item: Any) -> Any:
            for step in self.steps:
                item = applied(step, item)
            return item

        with taking_cores(_MOST_READERS) as workers:
            pool, reader = ThreadPoolExecutor(workers), threading.get_ident()
            pending: deque[Future[Any]] = deque()
            try:
                for item in self.source():
                    pending.append(pool.submit(work, item))
                    if len(pending) > workers:
                        yield pending.popleft().result()
                while pending:
                    yield pending.popleft().result()
            finally:
                # An abandoned pass may be collected on a worker, which cannot wait for itself.
                pool.shutdown(wait=threading.get_ident() == reader, cancel_futures=True)
