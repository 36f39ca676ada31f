"""Kernels as objects: checking a call, finding or compiling its version, and launching it."""
