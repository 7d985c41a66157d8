"""Video backgrounds, and the noise in pictures and signals."""
