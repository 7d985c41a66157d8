import numpy as np
import pytest
import torch

from shrinkage._estimators import denoiser
from shrinkage._networks import schedule

# The networks are small, and the tests run in a process for each core.
torch.set_num_threads(1)


@pytest.fixture
def brief(monkeypatch):
    """Trains for a few steps, where a command leaves that to the trainer."""
    monkeypatch.setattr(schedule, "_AMPLE_STEPS", 0)
    monkeypatch.setattr(schedule, "_AMPLE_EPOCHS", 0)
    monkeypatch.setattr(schedule, "_FEWEST_STEPS", 12)
    monkeypatch.setitem(denoiser._WORK, "normal", 0)


@pytest.fixture
def bumps(rng):
    """Signals with one bump each: a curve among the rows that no few directions hold."""

    def make(count, length=24):
        return np.exp(-(((np.linspace(0, 1, length) - rng.random((count, 1))) / 0.12) ** 2))

    return make
