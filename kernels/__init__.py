"""The algorithms, written once, and the targets that run them. Needs only NumPy, Numba and CuPy."""
