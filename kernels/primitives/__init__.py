"""Parallel primitives that the detectors' kernels share."""
