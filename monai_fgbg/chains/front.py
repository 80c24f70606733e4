"""The name under which pickles know the steps of `compiler.front`. `PersistentDataset` hashes it into its keys."""

from ..compiler.front import Copied, Deferring, Indexing, Protected, Unstored

__all__ = ["Copied", "Deferring", "Indexing", "Protected", "Unstored"]
