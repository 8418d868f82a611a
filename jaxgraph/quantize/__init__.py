"""Quantization: find the sites, calibrate, solve for the codes, and rewrite the float model."""
