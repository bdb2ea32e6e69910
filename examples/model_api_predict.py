"""Runs a result on image files with OpenVINO Model API, which needs neither otx-opt nor torch.

pip install openvino-model-api
python model_api_predict.py out/flowers/openvino.xml photo.jpg
"""

import json
import sys

import cv2
from model_api.adapters import OpenvinoAdapter, create_core
from model_api.models import ClassificationModel, DetectionModel, Model

# Without the hint, some CPUs run float layers in 16 bits, which the job did not judge.
adapter = OpenvinoAdapter(create_core(), sys.argv[1], plugin_config={"INFERENCE_PRECISION_HINT": "f32"})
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
