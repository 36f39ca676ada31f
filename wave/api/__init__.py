"""The public objects: `Kernel` and `CompiledKernel` join a call to PyTorch, files, tuning and `explain`."""
