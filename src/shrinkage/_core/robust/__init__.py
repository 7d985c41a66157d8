"""Robust PCA by principal component pursuit, and the judging of cells and rows."""
