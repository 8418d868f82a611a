"""Joins the converters, the rewrites and the runtime: the one build, and the run loop."""
