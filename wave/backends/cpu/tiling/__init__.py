"""What a CPU adds to tiling: prefetches, and products of words."""
