"""Runs a GPU kernel's LLVM IR on the host, with all lanes of many workgroups as NumPy arrays."""
