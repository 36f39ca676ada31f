"""What a GPU adds to expansion: lanes, and matrix instructions."""
