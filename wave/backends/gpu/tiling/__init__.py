"""What a GPU adds to tiling: shared memory, and matrix instructions."""
