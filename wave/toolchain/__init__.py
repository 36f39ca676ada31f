"""Calls IREE's compiler, and caches its products on disk."""
