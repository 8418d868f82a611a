"""Rules that find the ops which exporters spell out."""
