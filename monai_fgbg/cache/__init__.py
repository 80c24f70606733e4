"""The patch cache: its entries, and whether they are fresh."""
