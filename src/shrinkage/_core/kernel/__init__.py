"""The family of kernels, exact and large kernel ridge, and bandwidths."""
