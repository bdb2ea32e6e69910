"""How a model file is called, so that the result can be called in the same way."""

from typing import Literal

from pydantic import BaseModel


class Port(BaseModel):
    name: str
    shape: list[int]
    """-1 is a side that may vary."""
    dtype: str
    """NumPy's name for it."""


class Interface(BaseModel):
    format: Literal["onnx", "openvino"]
    input: Port
    outputs: list[Port]
    channels_last: bool = False
    properties: dict[str, str] = {}
    """An ONNX file's metadata."""
    model_info: dict[str, str] = {}
    """An IR's."""
    folder: str | None = None
    """If the library that made the file loads an IR from a folder: the name that this must have."""
    metadata_yaml: str | None = None
    """What that library reads beside the IR."""

    @property
    def batch(self) -> int | Literal["dynamic"]:
        return self.input.shape[0] if self.input.shape[0] > 0 else "dynamic"
