"""Array and dictionary transforms, one module per family."""
