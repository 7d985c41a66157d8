"""The two-layer ReLU network as a convex program over activation patterns."""
