"""Runs a module through a GPU's driver, IREE's runtime or the simulator."""
