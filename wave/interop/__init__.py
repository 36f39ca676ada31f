"""What makes a kernel one of PyTorch's ops: graphs, gradients, fake and sharded tensors, and arrays."""
