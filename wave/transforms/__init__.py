"""Passes that turn a program into a simpler one at the same level."""
