"""Reverse-mode differentiation: from a kernel's trace to the program of its backward."""
