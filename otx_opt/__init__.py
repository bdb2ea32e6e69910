"""The fastest OpenVINO model that keeps an accuracy budget. __init__.pyi lists the public names."""

import os

import lazy_loader

# These libraries report usage by default, some of them on import.
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
