import io
import os
import pickle
import re
import stat
import tarfile
import zipfile

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from tests.support import tiny
from tests.support.service import TOKEN, Server, files_of, zipped

LIMITS = {"upload_bytes": 3_000_000, "unpacked_bytes": 5_000_000, "archive_files": 400, "image_pixels": 1_000_000}


@pytest.fixture(scope="module")
def server(new_folder):
    with Server(new_folder(), "--no-worker", *(f"--limit={name}={most}" for name, most in LIMITS.items())) as running:
        yield running


def tarred(files, **attributes):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        for name, data in files.items():
            info = tarfile.TarInfo(name).replace(**attributes.get("replace", {}))
            info.size, info.type = len(data), attributes.get("type", tarfile.REGTYPE)
            archive.addfile(info, io.BytesIO(data))
    return content.getvalue()


def saved(write):
    content = io.BytesIO()
    write(content)
    return content.getvalue()


def png(side=8):
    return saved(lambda file: Image.new("1", (side, side)).save(file, "PNG"))


def zipped_link():
    link = zipfile.ZipInfo("cats/1.png")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    return zipped({link: "elsewhere.png"})


def onnx_model(*, external=False, in_attribute=False):
    weight = onnx.numpy_helper.from_array(np.ones((3, 3, 32, 32), np.float32), "weight")
    if external:
        onnx.external_data_helper.set_external_data(weight, "../../token")
        weight.ClearField("raw_data")
    nodes = [onnx.helper.make_node("Constant", [], ["weight"], value=weight)] if in_attribute else []
    nodes.append(onnx.helper.make_node("Conv", ["image", "weight"], ["scores"]))
    image, scores = (
        onnx.helper.make_tensor_value_info(*each) for each in [("image", 1, [1, 3, 32, 32]), ("scores", 1, None)]
    )
    graph = onnx.helper.make_graph(nodes, "tiny", [image], [scores], [] if in_attribute else [weight])
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)]).SerializeToString()


def assert_refused(server, kind, content, status, reason):
    before = server.http.get(f"/v1/{kind}").json()
    answer = server.upload(kind, content)
    assert (answer.status_code, answer.headers["content-type"]) == (status, "application/problem+json")
    assert reason in answer.json()["detail"]
    assert str(server.folder) not in answer.text
    assert server.http.get(f"/v1/{kind}").json() == before
    assert not list((server.folder / "incoming").iterdir())


@pytest.mark.parametrize(
    "pack",
    [
        lambda data: zipped(files_of(data)),
        lambda data: zipped(files_of(data, "my data/") | {"__MACOSX/._x": "", ".DS_Store": "", "README.md": ""}),
        lambda data: zipped({name.replace("/", "\\"): content for name, content in files_of(data).items()}),
        lambda data: tarred(files_of(data, "./outer/inner/")),
    ],
)
def test_a_dataset_is_found_however_it_was_packed(server, data, pack):
    answer = server.upload("datasets", pack(data), "<b>été</b>.zip")
    found = answer.json()
    assert answer.status_code == 201
    assert (found["classes"], found["splits"]) == (tiny.CLASSES, {"train": 96, "val": 60, "test": 24})
    assert (
        server.http.get(answer.headers["location"]).json()
        == found
        == server.http.get("/v1/datasets").json()["items"][0]
    )
    assert server.http.delete(answer.headers["location"]).status_code == 204
    assert server.http.get(answer.headers["location"]).status_code == 404
    assert not (server.folder / "uploads" / found["id"]).exists()


@pytest.mark.parametrize(
    ("make", "status", "reason"),
    [
        (lambda: zipped({"../../escaped.png": png()}), 422, "leads out"),
        (lambda: zipped({"cats\\..\\..\\escaped.png": png()}), 422, "leads out"),
        (lambda: tarred({"/cats/1.png": png()}), 422, "leads out"),
        (lambda: tarred({"cats/1.png": b""}, type=tarfile.SYMTYPE, replace={"linkname": "x"}), 422, "is a link"),
        (lambda: tarred({"cats/1.png": b""}, type=tarfile.LNKTYPE, replace={"linkname": "x"}), 422, "is a link"),
        (zipped_link, 422, "is a link"),
        (lambda: zipped({"cats/1.png": png(), "cats\\1.png": png()}), 422, "twice"),
        (lambda: zipped({"cats/1.png": bytes(6_000_000)}), 413, "unpacked_bytes"),
        (lambda: tarred({"cats/1.png": bytes(6_000_000)}), 413, "unpacked_bytes"),
        (lambda: zipped({f"cats/{number}.png": "" for number in range(401)}), 413, "archive_files"),
        (lambda: zipped({"cats/huge.png": png(1001), "dogs/1.png": png()}), 413, "cats/huge.png is past"),
        (lambda: zipped({"cats/bad.png": png()[:40], "dogs/1.png": png()}), 422, "cats/bad.png"),
        (lambda: zipped({"notes.md": ""}), 422, "no images in class folders"),
        (lambda: zipped({"cats/1.png": png()})[:60], 422, "not a whole"),
        (lambda: b"", 422, "not a whole"),
        (lambda: bytes(3_000_001), 413, "upload_bytes"),
    ],
)
def test_a_bad_dataset_is_refused_and_leaves_nothing(server, make, status, reason):
    assert_refused(server, "datasets", make(), status, reason)
    assert not list(server.folder.parent.rglob("escaped.png"))


def test_a_list_cannot_name_the_servers_images(server, data):
    listing = f"{next(data.rglob('*.png'))} 0\n"
    assert_refused(server, "datasets", zipped({"train.txt": listing}), 422, "lies outside it")


def test_an_upload_of_unstated_length_is_cut_off_at_the_limit(server):
    start = b'--x\r\nContent-Disposition: form-data; name="file"; filename="x"\r\n\r\n'
    headers = {"Content-Type": "multipart/form-data; boundary=x"}
    answer = server.http.post("/v1/weights", content=iter([start, *[bytes(10**6)] * 4]), headers=headers)
    assert answer.status_code == 413


def test_weights_are_known_by_their_content(server, weights, model, ir):
    parameters = sum(map(torch.numel, model.state_dict().values()))
    checkpoint = saved(lambda file: torch.save({"state_dict": model.state_dict(), "epoch": 3}, file))
    for kind, content in {"safetensors": weights.read_bytes(), "checkpoint": checkpoint}.items():
        found = server.upload("weights", content).json()
        assert (found["format"], found["parameters"]) == (kind, parameters)
    assert server.upload("weights", onnx_model()).json()["format"] == "onnx"
    assert server.client.upload_weights(ir).format == "openvino"


def test_a_checkpoint_that_would_run_code_is_refused(server, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert_refused(server, "weights", pickle.dumps(Marker(), 2), 422, "not a plain checkpoint")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda _: onnx_model(external=True), "external data"),
        (lambda _: onnx_model(external=True, in_attribute=True), "external data"),
        (lambda _: zipped({"model.xml": onnx_model(external=True), "model.bin": ""}), "not an OpenVINO IR"),
        (lambda _: zipped({"a.xml": "", "b.xml": ""}), "one .xml file"),
        (lambda weights: weights.read_bytes()[:-10], "damaged"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1", "This is not a safetensors file"),
    ],
)
def test_bad_weights_are_refused(server, weights, make, reason):
    assert_refused(server, "weights", make(weights), 422, reason)


def test_a_class_may_begin_as_a_licence_file_does(server):
    files = {"license_plate/1.png": png(), "sign/old/1.png": png(), "LICENSE.txt": ""}
    assert server.upload("datasets", zipped(files)).json()["classes"] == ["license_plate", "sign"]


def test_uploads_are_listed_and_deleted_by_command(server, weights):
    def uploads(*arguments):
        return tiny.cli("uploads", *arguments, OTX_OPT_URL=server.url, OTX_OPT_TOKEN=TOKEN).stdout

    stored = server.upload("weights", weights.read_bytes(), "best\u202e.safetensors").json()
    assert re.search(rf"{stored['id']} .* weights +0.8 MB  operator  best\?.safetensors", uploads())
    uploads("delete", stored["id"])
    assert stored["id"] not in [each.id for each in server.client.weights()]
