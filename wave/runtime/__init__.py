"""Everything that touches IREE: compiling MLIR, loading modules and launching them."""
