"""Seeded generators of detector data, for trials, tests and benchmarks."""
