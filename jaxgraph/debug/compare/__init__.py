"""`compare`: where the tensors of two models diverge."""
