"""`Volume`, and one small reader per format."""

from . import blosc as _blosc  # noqa: F401  (registers its reader)
from .volume import Volume

__all__ = ["Volume"]
