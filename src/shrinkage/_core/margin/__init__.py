"""The family of margin losses, their solvers in either space, and the learning rules."""
