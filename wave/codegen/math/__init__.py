"""Elementwise functions as vector arithmetic, since IREE's kernels have no math library to call."""
