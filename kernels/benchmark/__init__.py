"""Numerical error and speed of every operation. Run `python -m kernels.benchmark`."""
