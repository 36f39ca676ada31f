"""Chooses a GPU's plan."""
