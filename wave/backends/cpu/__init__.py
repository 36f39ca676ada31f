"""CPUs: one lane, wide vectors, and tiles sized to the caches."""
