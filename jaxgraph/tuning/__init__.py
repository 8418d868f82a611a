"""The tuner, which times a program's alternatives on the user's device."""
