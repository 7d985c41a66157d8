"""The commands on CSV files that they read in parts: time and peak memory as the file grows."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import Measurement, heading, row, watched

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


def cost(*arguments: object) -> Measurement:
    """Of a fresh process, imports included."""
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    measured = watched(process.wait, [process.pid])
    if process.returncode:
        raise RuntimeError(f"{arguments} failed.")
    return measured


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
            ("reduce", ["reduce"], ["--out", folder / "reduced"]),
        ):
            row(f"`{label}`", *(cost(*command, *before, path, *after) for path in paths))
        row("One pass of `pandas.read_csv`", *(cost("-c", PEER, path) for path in paths))
