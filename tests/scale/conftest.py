import logging

import dask
import numpy as np
import pytest
from distributed import Client, LocalCluster


@pytest.fixture(scope="session")
def cluster():
    """Two worker processes. Dask's own defaults would listen beyond loopback.

    Idle workers do not take others' chunks, so whatever travels is the library's doing.
    """
    with (
        dask.config.set({"distributed.scheduler.work-stealing": False}),
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            protocol="tcp://",
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            silence_logs=logging.CRITICAL,
        ) as started,
    ):
        yield started


@pytest.fixture
def client(cluster):
    with Client(cluster) as connected:
        try:
            connected.wait_for_workers(2, timeout=45)
        except TimeoutError:  # Dask does not always restart a worker that a test has killed.
            cluster.scale(len(cluster.worker_spec) + 1)
            connected.wait_for_workers(2, timeout=45)
        yield connected


@pytest.fixture
def data(rng):
    """Inputs of three factors under an offset, two targets, and weights of which some are 0."""
    X = rng.standard_normal((400, 3)) @ rng.standard_normal((3, 8)) + 10
    X += 0.05 * rng.standard_normal(X.shape)
    Y = np.sin(X[:, :1] / 2) * [1, 2] + 0.1 * rng.standard_normal((400, 2))
    weights = rng.uniform(0.5, 2, 400)
    weights[:7] = weights[200:203] = 0
    return X, Y, weights
