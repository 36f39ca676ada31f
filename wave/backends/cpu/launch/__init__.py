"""Runs a module on PyTorch's CPU threads."""
