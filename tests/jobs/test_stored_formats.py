"""What each version of each format stored opens whole. The files in stored/ are never made again."""

import zipfile

import numpy as np
import torch
from torch import nn

import otx_opt
from otx_opt import ModelEntity, Recipe
from otx_opt.network.quantizers import QUANTIZERS
from tests.support import tiny
from tests.support.service import Server

RECIPE = """\
- !EpochRangeModifier {start_epoch: 0, end_epoch: 2}
- !SetLearningRateModifier {learning_rate: 1e-4, start_epoch: 0}
- !GMPruningModifier
  {params: [1.0.weight], init_sparsity: 0.2, final_sparsity: 0.5, start_epoch: 0, end_epoch: 0.5, update_frequency: -1}
- !QuantizationModifier {start_epoch: 1}
"""


def small_net():
    layers = tiny.unit(3, 32), tiny.unit(32, 32), tiny.unit(32, 32)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 3))


def unpacked(name, folder):
    with zipfile.ZipFile(tiny.ROOT / "tests/stored" / name) as archive:
        archive.extractall(folder)
    return folder


def test_an_entity_with_its_recipe_and_checkpoints(data, tmp_path):
    entity = ModelEntity.load(unpacked("entity-1.zip", tmp_path / "entity"))
    assert all(entity.get_data(key) for key in entity.data_keys)
    assert [each.name for each in entity.optimization_methods] == ["QUANTIZATION", "SPARSITY"]
    assert (entity.report.verdict, entity.configuration.label_schema.names) == ("accepted", tiny.CLASSES)
    assert Recipe.load(entity.folder / "recipe.yaml").modifiers("pruning")[0].final_sparsity == 0.5
    pictures = [tiny.picture(index, np.random.default_rng(0), spread=0).resize((12, 10)) for index in range(3)]
    assert [each["label"] for each in otx_opt.predict(entity, pictures)] == tiny.CLASSES

    module = otx_opt.load_module(entity, small_net())
    assert hasattr(module, QUANTIZERS)
    assert float(torch.mean(module[1][0].weight == 0, dtype=torch.float)) == 0.5
    starts = {"entity": entity, "checkpoint": entity.folder / "checkpoints/best_pruned_quantized.pth"}
    for name, start in starts.items():
        assert otx_opt.export(small_net(), tmp_path / f"of-{name}", data, weights=start, max_drop=20).score > 70


def test_an_entity_that_resizes_inside_with_its_export(data, tmp_path):
    entity = ModelEntity.load(unpacked("entity-2.zip", tmp_path / "entity"))
    assert all(entity.get_data(key) for key in entity.data_keys)
    chosen = entity.report.lineage()[-1]
    assert (entity.report.format_version, chosen.input_size, chosen.inner_size) == (2, (16, 16), (12, 12))
    assert entity.report.speedup_over_fp32 > entity.report.speedup
    pictures = [tiny.picture(index, np.random.default_rng(0), spread=0) for index in range(3)]
    assert [each["label"] for each in otx_opt.predict(entity, pictures)] == tiny.CLASSES
    assert otx_opt.evaluate(entity.folder / "exports/openvino-int8/openvino.xml", data)["score"] > 70
    starts = {"entity": entity, "checkpoint": entity.folder / "checkpoints/best_quantized.pth"}
    for name, start in starts.items():
        record = otx_opt.export(small_net(), tmp_path / f"of-{name}", data, weights=start, max_drop=20)
        assert record.score > 70
        assert b'type="Interpolate"' in (tmp_path / f"of-{name}/openvino.xml").read_bytes()


def test_the_services_data_with_a_finished_job_and_a_waiting_one(tmp_path):
    with Server(unpacked("service-1.zip", tmp_path / "service"), "--label", "later") as server:
        waiting, finished = server.client.jobs()
        (dataset,) = server.http.get("/v1/datasets").json()["items"]
        (weights,) = server.http.get("/v1/weights").json()["items"]
        assert (dataset["classes"], weights["format"]) == (tiny.CLASSES, "openvino")
        assert (finished.owner, finished.dataset_name, finished.model_name) == (
            "operator",
            dataset["name"],
            weights["name"],
        )
        assert (finished.speedup, waiting.preset) == (
            server.client.job(finished.id).report.speedup,
            "nncf_quantization",
        )
        server.client.download(finished.id, tmp_path / "alone", model_only=True)
        photo = next((tmp_path / "service/uploads").glob("*/val/green/*"))
        assert tiny.by_its_own_script(tmp_path / "alone", [photo])[0]["label"] == "green"
        assert [each.state for each in server.client.events(finished.id)][-1] == "succeeded"
        assert "Calibrating" in server.client.log(finished.id)
        server.client.download(finished.id, tmp_path / "model")
        assert ModelEntity.load(tmp_path / "model").report == server.client.job(finished.id).report
        assert (
            server.client.wait(waiting.id).report.baseline.score == server.client.job(finished.id).report.baseline.score
        )


def test_the_services_data_with_a_token_and_a_picked_job(tmp_path):
    with Server(unpacked("service-2.zip", tmp_path / "service"), "--no-worker") as server:
        picked, missed = server.client.jobs()
        assert (missed.name, missed.owner, missed.state) == ("Strict", "ci", "not_met")
        assert (picked.kind, picked.parent, picked.state) == ("pick", missed.id, "succeeded")
        assert server.client.job(missed.id).outcome.next_steps[0].pick.max_drop == picked.budget
        server.client.download(picked.id, tmp_path / "model")
        assert otx_opt.load_module(tmp_path / "model")(torch.zeros(1, 3, 16, 16)).shape == (1, 3)
        assert tiny.cli("tokens", "list", "--data-dir", server.folder).stdout.endswith("ci\n")
