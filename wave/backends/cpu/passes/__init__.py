"""Passes that only CPUs run."""
