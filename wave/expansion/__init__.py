"""From whole tiles to loops over register tiles, and from those to instruction-sized pieces."""
