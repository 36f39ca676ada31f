"""Facts about the machines that kernels are compiled for."""
