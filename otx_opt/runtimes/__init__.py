"""Saving, running and timing models in OpenVINO and ONNX Runtime. No torch."""
