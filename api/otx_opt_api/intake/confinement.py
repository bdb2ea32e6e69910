"""Keeps a user's files from naming other files on the server."""

from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from otx_opt.data.folder import files_under
from otx_opt.entities.dataset import DatasetEntity
from otx_opt.errors import InputError, first_line

EXPORTED_SUFFIXES = (".onnx", ".xml")


def check_no_links_out(folder: Path, bounds: Path) -> None:
    """Before a reader opens any annotation or mask in an operator's folder."""
    bounds = bounds.resolve()
    if outside := next((path for path in files_under(folder) if not path.resolve().is_relative_to(bounds)), None):
        raise InputError(f"The dataset's {outside.relative_to(folder)} is a link that lies outside it.")


def check_images_inside(dataset: DatasetEntity, bounds: Path) -> None:
    bounds = bounds.resolve()
    for item in dataset:
        if isinstance(item.media, Path) and not item.media.resolve().is_relative_to(bounds):
            raise InputError(f"The dataset names {item.media}, which lies outside it. Use paths within its folder.")


def check_self_contained(model: Path) -> None:
    """OpenVINO goes by a file's content, so an .xml file must really be an IR."""
    if model.suffix.lower() == ".xml":
        try:
            _, root = next(ElementTree.iterparse(model, ["start"]))
        except ElementTree.ParseError as error:
            raise InputError(f"{model} is not an OpenVINO IR file: {first_line(error)}.") from error
        if root.tag != "net" or model.with_suffix(".bin").is_symlink():
            raise InputError(f"{model} is not an OpenVINO IR file with a .bin file of its own.")
        if model.with_name("metadata.yaml").is_symlink():
            raise InputError(f"The metadata.yaml beside {model} is a link. Give the file itself.")
        return

    import onnx
    from google.protobuf.message import DecodeError

    try:
        proto = onnx.load(model, format="protobuf", load_external_data=False)
    except DecodeError:
        proto = onnx.ModelProto()
    if not proto.graph.node:
        raise InputError("This is not a safetensors file, a PyTorch checkpoint, an ONNX file or a zipped OpenVINO IR.")
    if _has_external_data(proto):
        raise InputError("The ONNX file keeps weights in other files (external data). Save it as one file.")


def _has_external_data(message: Any) -> bool:
    """Tensors also stand in attributes, subgraphs and functions, so every field is searched."""
    if message.DESCRIPTOR.name == "TensorProto":
        return bool(message.data_location or message.external_data)
    return any(
        _has_external_data(part)
        for field, value in message.ListFields()
        if field.message_type
        for part in ([value] if hasattr(value, "ListFields") else value)
    )
