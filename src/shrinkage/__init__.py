"""Learning by regularisation, with nothing to tune."""

__version__ = "0.1.0"
