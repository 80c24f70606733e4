"""Only the stored name of `compiler.front`."""
