"""From constraints, sizes and a target to a frozen plan. It decides; later passes only carry out."""
