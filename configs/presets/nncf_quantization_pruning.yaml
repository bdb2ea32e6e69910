# otx-opt optimize --preset nncf_quantization_pruning --model timm:resnet18.a1_in1k --data DIR --out OUT
_base_: _int8.yaml
description: INT8 and filter pruning under one budget. Keeps the input size.
stages:
  # These settings cost little speed, and the search can spend the accuracy that they win back.
  room:
    when: little_room
    modifiers:
      tune_quantization:
        trials:
          channels: {asymmetric_activations: true, channel_ranges: true}
  search:
    weight: 40
    modifiers:
      pruning_search: {}
