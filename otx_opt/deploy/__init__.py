"""OpenVINO: files, inference and timing."""
