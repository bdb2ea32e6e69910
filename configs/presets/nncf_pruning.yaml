# otx-opt optimize --preset nncf_pruning --model timm:resnet18.a1_in1k --data DIR --out OUT
description: Filter pruning alone, in FP32. Keeps the input size.
stages:
  search:
    modifiers:
      pruning_search: {quantize: false}
