"""The commands on CSV files that they read in parts: time and peak memory as the file grows."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import heading, row

BLOCK_ROWS, WIDTH, BLOCKS = 100_000, 50, (7, 70)
PEER = "import sys, pandas; [len(part) for part in pandas.read_csv(sys.argv[1], chunksize=50_000)]"


def write_table(path: Path, blocks: int) -> None:
    """One block of numbers, a category and a target, repeated."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((BLOCK_ROWS, 5)) @ rng.standard_normal((5, WIDTH))
    frame = pd.DataFrame(X + rng.standard_normal(X.shape)).add_prefix("x")
    frame["site"] = rng.choice(["north", "south", "east"], BLOCK_ROWS)
    frame["y"] = X[:, 0] + (frame.site == "north") + rng.standard_normal(BLOCK_ROWS)
    header, lines = frame.round(4).to_csv(index=False).split("\n", 1)
    with path.open("w") as stream:
        stream.writelines([header, "\n", *[lines] * blocks])


def cost(*arguments: object) -> tuple[float, float]:
    """Seconds and peak megabytes of a fresh process, imports included."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{arguments} failed.")
    return time.perf_counter() - start, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 977)


def run() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        paths = [folder / f"{blocks}.csv" for blocks in BLOCKS]
        for path, blocks in zip(paths, BLOCKS, strict=True):
            write_table(path, blocks)
        sizes = (f"{path.stat().st_size / 1e9:.2f} GB" for path in paths)
        heading(f"CSV files of {WIDTH + 2} columns, in parts", "Command", *sizes)
        command, model = ["-m", "shrinkage"], folder / "model.npz"
        for label, before, after in (
            ("fit --model ridge", ["fit"], ["--target", "y", "--model", "ridge", "--out", folder]),
            ("predict", ["predict", model], ["--out", folder / "predictions.csv"]),
            ("reduce", ["reduce"], ["--out", folder]),
        ):
            costs = [cost(*command, *before, path, *after) for path in paths]
            row(f"`{label}`", *(f"{seconds:.3g} s, {size:,.0f} MB" for seconds, size in costs))
        costs = [cost("-c", PEER, path) for path in paths]
        row("One pass of `pandas.read_csv`", *(f"{s:.3g} s, {size:,.0f} MB" for s, size in costs))
