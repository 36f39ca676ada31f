"""From register tiles to instruction-sized pieces."""
