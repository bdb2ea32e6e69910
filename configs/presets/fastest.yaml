# otx-opt optimize --preset fastest --time-limit 15m --model timm:resnet18.a1_in1k --data DIR --out OUT
_base_: nncf_quantization_pruning.yaml
description: INT8 and pruning, and may also shrink the image inside the model and remove residual blocks.
stages:
  search:
    modifiers:
      pruning_search: {lower_resolution: true, remove_blocks: true}
