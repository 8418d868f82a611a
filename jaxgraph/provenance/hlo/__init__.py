"""Readers of XLA's and MLIR's text, and what is known of XLA's opcodes."""
