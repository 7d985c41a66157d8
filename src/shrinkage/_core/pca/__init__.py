"""Principal axes, how many stand above the noise, and the fitted subspace."""
