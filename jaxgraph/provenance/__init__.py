"""What became of each ONNX node inside XLA, and what is in each kernel. Private."""
