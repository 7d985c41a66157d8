"""Connecting to the user's Dask cluster. No command starts one."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shrinkage import __version__
from shrinkage._errors import InputError
from shrinkage._progress import announcer

_PATIENCE_SECONDS = 10


@contextmanager
def connected(address: str | None, data: Path) -> Iterator[None]:
    """Without an address, nothing happens."""
    if address is None:
        yield
        return
    try:
        import distributed
    except ImportError:
        raise InputError(
            '--scheduler needs Dask. Install it with: pip install "dask[complete]"'
        ) from None
    if not address.strip():
        raise InputError("--scheduler needs an address, such as tcp://10.0.0.5:8786.")
    announcer()("Connecting to the cluster")
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    try:
        client = distributed.Client(address, timeout=_PATIENCE_SECONDS)
    except (OSError, ValueError, RuntimeError):
        raise InputError(
            f"No Dask scheduler answers at {address}. Give the address that `dask scheduler` "
            "prints, such as tcp://10.0.0.5:8786."
        ) from None
    with client:
        try:
            client.wait_for_workers(1, timeout=_PATIENCE_SECONDS)
        except TimeoutError:
            raise InputError(f"The cluster has no workers. Run: dask worker {address}") from None
        _check_workers(client, str(data.expanduser().absolute()))
        try:
            yield
        except distributed.KilledWorker:
            raise InputError(
                "Workers died again and again on the same part. Give them more memory or fewer "
                "threads, or save the table with smaller row groups."
            ) from None
        except distributed.client.FutureCancelledError:
            raise InputError(f"The connection to the scheduler at {address} was lost.") from None


def _check_workers(client: Any, path: str) -> None:
    def inspect() -> tuple[Any, bool]:  # Local, so that it runs without the package.
        import importlib.util
        import os

        present = importlib.util.find_spec("shrinkage")
        return present and importlib.import_module("shrinkage").__version__, os.path.exists(path)

    for worker, (version, found) in client.run(inspect).items():
        if version != __version__:
            raise InputError(f"Install shrinkage {__version__} on the worker {worker}.")
        if not found:
            raise InputError(
                f"The worker {worker} does not see {path}. Keep the data on a file system that "
                "every machine mounts at the same path."
            )
