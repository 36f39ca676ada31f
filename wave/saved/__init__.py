"""The file that `CompiledKernel.save` writes and `wave.load` reads."""
