"""Spells pieces as MLIR for a CPU."""
