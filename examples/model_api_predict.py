"""Runs a result on image files with OpenVINO Model API, which needs neither otx-opt nor torch.

pip install openvino-model-api
otx-opt export out/flowers --embed-preprocessing --out out/photo
python model_api_predict.py out/photo/openvino.xml photo.jpg

It also takes an entity's own openvino.xml. Model API then resizes in its own way, so a few answers differ.
"""

import json
import sys

import cv2
from model_api.adapters import OpenvinoAdapter, create_core
from model_api.models import ClassificationModel, DetectionModel, Model

# The budget holds with or without this hint. The file says which way its reported figures are for.
core = create_core()
description = json.loads(core.read_model(sys.argv[1]).get_rt_info(["otx_opt", "description"]).astype(str))
hint = {} if description.get("inference_precision") == "default" else {"INFERENCE_PRECISION_HINT": "f32"}
adapter = OpenvinoAdapter(core, sys.argv[1], plugin_config=hint)
model = Model.create_model(adapter)
for path in sys.argv[2:]:
    result = model(cv2.cvtColor(cv2.imread(path), cv2.COLOR_BGR2RGB))
    if isinstance(model, ClassificationModel):
        found = {"labels": [{"label": each.name, "score": float(each.confidence)} for each in result.top_labels]}
    elif isinstance(model, DetectionModel):
        objects = zip(result.label_names, result.scores.tolist(), result.bboxes.tolist(), strict=True)
        found = {"objects": [{"label": label, "score": score, "box": box} for label, score, box in objects]}
    else:
        found = {"mask": result.resultImage.tolist()}
    print(json.dumps({"image": path, **found}))
