"""A small typed SSA IR with regions. Programs are immutable; passes build new ones."""
