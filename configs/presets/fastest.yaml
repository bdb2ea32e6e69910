# otx-opt optimize --preset fastest --time-limit 15m --model timm:resnet18.a1_in1k --data DIR --out OUT
_base_: _int8_with_room.yaml
description: INT8, pruning, a smaller image inside the model, fewer blocks and, for a classifier, a cascade.
stages:
  cascade:
    weight: 20
    modifiers:
      cascade: {}
  search:
    weight: 20
    modifiers:
      pruning_search: {lower_resolution: true, remove_blocks: true}
  padding:
    modifiers:
      skip_padding: {}
