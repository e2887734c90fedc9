"""Kernels on finished clusters: images, and positions in the detector's geometry."""
