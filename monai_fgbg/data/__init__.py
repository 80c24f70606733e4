"""The disk cache and the collate function."""
