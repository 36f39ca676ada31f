"""Generates kernels with Hypothesis, and compares each target with the interpreter on them."""
