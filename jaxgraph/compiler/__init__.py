"""Decides how a signature is served, and writes that down as a `CallPlan`."""
