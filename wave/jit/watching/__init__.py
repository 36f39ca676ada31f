"""Proves, where that can be done cheaply, that tracing a kernel again would give the same trace."""
