"""Benchmarks. From the repository's root run all as ``python -m benchmarks``, one as ``benchmarks.NAME``."""
