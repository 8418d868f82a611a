"""Runs a graph one node at a time, for `dump` and `verify`."""
