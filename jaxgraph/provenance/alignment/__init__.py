"""Recovers the names that XLA loses, by matching its module against the plan."""
