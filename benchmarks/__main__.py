"""Rerun the published figures: `python -m benchmarks [suite ...]` prints them as Markdown."""

import os
import pkgutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

from benchmarks.harness import NoDataError

SUITES = sorted(
    module.name
    for module in pkgutil.iter_modules([str(Path(__file__).parent)])
    if module.name not in ("__main__", "harness")
)


def main(names: list[str]) -> int:
    if unknown := set(names) - set(SUITES):
        sys.exit(f"There is no suite {', '.join(unknown)}. Choose from: {', '.join(SUITES)}.")
    # These would stop OpenBLAS from choosing its fastest kernels.
    pinned = {"OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"} & set(os.environ)
    if len(names) != 1 or pinned:  # Each suite gets a fresh process, and so its own peak memory.
        environment = {name: value for name, value in os.environ.items() if name not in pinned}
        commands = [[sys.executable, "-m", "benchmarks", name] for name in names or SUITES]
        return max(subprocess.run(command, env=environment).returncode for command in commands)
    try:
        import_module(f"benchmarks.{names[0]}").run()
    except NoDataError as error:
        print(f"Skipped the rest of {names[0]}: {error}.")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
