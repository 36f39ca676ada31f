"""Random `nn` programs, each of which must behave the same with and without `accelerate()`."""
