"""The most that a kernel may ask for. Past these, a compile would take minutes or gigabytes."""

MOST_OPS = 20_000
"""In a trace."""
MOST_DIMS = 16
"""Of one tensor, value or operation."""
MOST_NESTED_LOOPS = 8
LARGEST_TILE = 1 << 30
MOST_CONSTANT_BYTES = 64 << 20
"""Of all of a kernel's constants together."""
