"""ONNX in: files to source graphs, and source graphs to IR. Private."""
