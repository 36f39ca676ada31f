"""Generated kernels whose derived gradients are compared with those of PyTorch's autograd."""
