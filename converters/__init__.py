"""ONNX in and out: files to source graphs, source graphs to IR, and IR to files. Private."""
