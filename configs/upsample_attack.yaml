# yaml-language-server: $schema=../docs/schemas/spec.schema.json
# On a CPU, add --forecast cuda to see which of them is at risk.
inputs:
  - shape: [1, 3, 96, 96]
    dtype: float32
    init: uniform
loop: attack
attack:
  method: bim
  eps: 8/255
  step_size: 1/255
  clamp: [0, 1]
steps: 20
flags: # rules the convolutions out, and does nothing for Upsample
  cudnn_deterministic: true
  cudnn_benchmark: false

audits:
  - name: bilinear
    model: ../examples/upsample_attack.py
  - name: nearest
    model: ../examples/upsample_attack.py:nearest
  - name: fixed
    model: ../examples/upsample_attack.py:fixed
