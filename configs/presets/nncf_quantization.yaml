# otx-opt optimize --model timm:resnet18.a1_in1k --data DIR --out OUT
_base_: _int8.yaml
description: INT8. Post-training first; better settings, float layers and training only if the budget needs them.
stages:
  qat:
    when: over_budget
    epochs: 10
    weight: 3
    modifiers:
      distil: {}
      quantization_aware_training: {}
      learning_rate: {peak: 1.0e-5}
  padding:
    modifiers:
      skip_padding: {}
