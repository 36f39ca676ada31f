"""Chooses a CPU's plan."""
