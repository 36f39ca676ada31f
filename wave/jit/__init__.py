"""A call: checking its arguments, finding or compiling its version, and telling when a trace is stale."""
