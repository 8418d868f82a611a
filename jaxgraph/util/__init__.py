"""Plumbing that knows nothing of graphs."""
