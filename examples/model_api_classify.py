"""Classifies image files with OpenVINO Model API, which needs neither otx-opt nor torch.

pip install openvino-model-api
python model_api_classify.py out/flowers/openvino.xml photo.jpg
"""

import json
import sys

import cv2
from model_api.models import Model

model = Model.create_model(sys.argv[1])
for path in sys.argv[2:]:
    rgb = cv2.cvtColor(cv2.imread(path), cv2.COLOR_BGR2RGB)
    best = model(rgb).top_labels[0]
    print(json.dumps({"image": path, "label": best.name, "score": float(best.confidence)}))
