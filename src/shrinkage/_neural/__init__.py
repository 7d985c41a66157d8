"""Neural networks with weight decay.

The estimators are in `networks` and `autoencoders`. `fitting` builds a network (`architecture`,
`initialisation`) and trains it (`training`). The convex network has its own solver,
`convex_program`.

Only `modules`, `objectives` and `trainer` import torch, and they are imported on first use.
"""

from importlib.util import find_spec

from shrinkage._utils.errors import InputError


class MissingTorchError(InputError, ImportError):
    """Programs catch it as an ImportError, and the commands print it as one message."""


def require_torch() -> None:
    if find_spec("torch") is None:
        raise MissingTorchError(
            "Networks need PyTorch, the extra shrinkage[networks]. "
            "Install it with: pip install torch"
        )
