"""Spells pieces as MLIR, as far as the GPU families agree."""
