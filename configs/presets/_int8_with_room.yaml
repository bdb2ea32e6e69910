# INT8, with the settings that cost little speed and win back accuracy for a search to spend.
_base_: _int8.yaml
stages:
  room:
    when: little_room
    modifiers:
      tune_quantization:
        trials:
          channels: {asymmetric_activations: true, channel_ranges: true}
