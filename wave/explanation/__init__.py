"""`Kernel.explain`: what the compiler chose, in the user's names."""
