"""Loops over the stored cells of a CSR matrix. Importing this module imports Numba."""

import numpy as np

from shrinkage._core.base.arrays import Host
from shrinkage._core.base.compiled import compiled


@compiled
def row_grams(starts: Host, columns: Host, factors: Host, out: Host) -> None:
    """outᵢ += Σⱼ factorsⱼ factorsⱼᵀ over the columns j that row i stores."""
    gathered = np.empty((256, factors.shape[1]))
    product: Host = np.empty(out.shape[1:])
    for i in range(out.shape[0]):
        for first in range(starts[i], starts[i + 1], 256):
            count = min(256, starts[i + 1] - first)
            for cell in range(count):
                source = factors[columns[first + cell]]
                for k in range(source.shape[0]):
                    gathered[cell, k] = source[k]
            np.dot(gathered[:count].T, gathered[:count], product)
            for j in range(product.shape[0]):
                for k in range(product.shape[1]):
                    out[i, j, k] += product[j, k]


@compiled
def sampled_product(starts: Host, columns: Host, left: Host, right: Host, out: Host) -> None:
    """left rightᵀ at the stored cells."""
    for i in range(left.shape[0]):
        for cell in range(starts[i], starts[i + 1]):
            j, total = columns[cell], 0.0
            for k in range(left.shape[1]):
                total += left[i, k] * right[j, k]
            out[cell] = total
