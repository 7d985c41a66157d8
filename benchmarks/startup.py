"""How long a command takes when it has next to nothing to do, beside the imports it needs."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import heading, measure, row


def seconds(*arguments: object) -> float:
    command = [sys.executable, *map(str, arguments)]
    return measure(partial(subprocess.run, command, capture_output=True, check=True)).seconds


def run() -> None:
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.standard_normal((1000, 5))).add_prefix("x")
    frame["site"] = rng.choice(["north", "south", "east"], len(frame))
    signal = np.sin(2 * frame.x0) + 2 * (frame.x1 > 0) + (frame.site == "north")
    y = signal + rng.normal(0, 0.2, len(frame))
    heading("Starting a command", "Command", "Time", "÷ the imports")
    imports = seconds("-c", "import pandas, scipy.linalg")
    row("`import pandas, scipy.linalg`", f"{imports:.2f} s", "1")

    def timed(label: str, *arguments: object) -> None:
        taken = seconds("-m", "shrinkage", *arguments)
        row(label, f"{taken:.2f} s", f"{taken / imports:.1f}")

    timed("`shrinkage --help`", "--help")
    with tempfile.TemporaryDirectory() as name:
        table, one = Path(name, "table.csv"), Path(name, "one.csv")
        frame[:1].to_csv(one, index=False)
        for label, target, model in (
            ("a table model of numbers", y, "auto"),
            ("a table model of classes", np.where(y > 1, "high", "low"), "auto"),
            ("`--model margin`", np.where(y > 1, "high", "low"), "margin"),
        ):
            frame.assign(y=target).to_csv(table, index=False)
            flags = ["--target", "y", "--model", model, "--out", name]
            fit = [sys.executable, "-m", "shrinkage", "fit", str(table), *flags]
            subprocess.run(fit, capture_output=True, check=True)
            timed(f"`predict` of one row, by {label}", "predict", Path(name, "model.npz"), one)
