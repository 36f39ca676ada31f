"""One folder for each kind of machine, with its own passes, schedule, code generation and launch."""
