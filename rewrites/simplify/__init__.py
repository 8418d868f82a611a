"""Rules that leave less to do, on any target."""
