# The steps to an INT8 model within the budget, cheapest first. Presets build on this file.
stages:
  post_training:
    weight: 3
    modifiers:
      quantize: {}
  better_settings:
    when: over_budget
    weight: 2
    modifiers:
      tune_quantization:
        trials:
          channels: {asymmetric_activations: true, channel_ranges: true}
          overflow: {overflow_fix: enable}
          smoothing: {smooth_quant_alpha: 0.5}
  float_layers:
    when: over_budget
    modifiers:
      keep_float_layers: {}
  # These take longer than a few float layers, and help less often.
  rarer_settings:
    when: over_budget
    modifiers:
      tune_quantization:
        trials:
          minmax: {range_estimator: minmax}
          bias: {bias_correction: accurate}
  more_float_layers:
    when: over_budget
    modifiers:
      keep_float_layers: {}
