"""Passes that only GPUs run."""
