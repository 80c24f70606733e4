"""Benchmarks. They are not part of the installed package; run ``python -m benchmarks --help`` in a checkout."""
