"""What becomes of an op without a converter: its function body, or the host."""
