"""Passes from tile IR to tile IR that serve every target."""
