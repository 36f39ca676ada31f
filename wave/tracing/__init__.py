"""The language as users write it. Running a kernel's function makes IR, or values at once."""
