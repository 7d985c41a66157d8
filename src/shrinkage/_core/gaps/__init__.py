"""Matrices with gaps: Gaussian models of a row, and nuclear-norm completion."""
