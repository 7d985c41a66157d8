"""Penalties that remove whole directions or groups, and the search along their paths."""
