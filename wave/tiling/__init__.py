"""From whole tiles to loops over register tiles."""
