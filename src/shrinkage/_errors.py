"""Errors and warnings that are addressed to the user."""


class InputError(ValueError):
    """Input that cannot be used. The message names the cause and the remedy."""


class DataWarning(UserWarning):
    """Something in the data that the user should know about before trusting the result."""
