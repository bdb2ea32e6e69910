"""An ONNX or IR graph as a PyTorch module, so that every technique works on it."""
