"""Finding a faster schedule by trying some, and keeping what was found."""
