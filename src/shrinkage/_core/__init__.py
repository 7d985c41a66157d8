"""Mathematics on arrays: plain functions and frozen dataclasses."""
