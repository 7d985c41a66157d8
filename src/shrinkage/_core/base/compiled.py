"""The compiler for loops that BLAS cannot express. Importing this module imports Numba."""

from collections.abc import Callable
from typing import Any

import numba

_VECTORISED: dict[str, Any] = {"nogil": True, "fastmath": {"reassoc", "contract", "nsz"}}


def compiled(function: Callable[..., Any]) -> Any:
    try:
        return numba.njit(cache=True, **_VECTORISED)(function)
    except RuntimeError:  # Nowhere writable to keep the cache: compile on each run.
        return numba.njit(**_VECTORISED)(function)
