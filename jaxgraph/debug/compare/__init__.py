"""`compare`: where the tensors of two models part."""
