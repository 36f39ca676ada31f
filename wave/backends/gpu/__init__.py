"""GPUs, where a workgroup's threads share each register tile."""
