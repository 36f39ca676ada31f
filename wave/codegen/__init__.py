"""Spells instruction-sized IR as MLIR. It makes no decisions and invents no loops."""
