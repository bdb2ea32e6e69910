# otx-opt run --mode train --model timm:resnet18.a1_in1k --data DIR --out OUT
description: Fine-tunes a dense model, for `otx-opt run --mode train`.
mode: train
stages:
  fine_tune:
    epochs: 5
    modifiers:
      learning_rate: {peak: 5.0e-4, warmup: 0.1, weight_decay: 0.01, head_factor: 10}
      keep_best: {}
