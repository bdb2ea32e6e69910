# otx-opt optimize --preset nncf_quantization_pruning --model timm:resnet18.a1_in1k --data DIR --out OUT
_base_: _int8_with_room.yaml
description: INT8 and filter pruning under one budget. Keeps the input size.
stages:
  search:
    weight: 40
    modifiers:
      pruning_search: {}
  padding:
    modifiers:
      skip_padding: {}
