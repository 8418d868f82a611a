"""Replays `CallPlan`s. This is all the Python that a warm call runs, so it decides nothing."""
