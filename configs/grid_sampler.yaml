# yaml-language-server: $schema=../docs/schemas/spec.schema.json
model: ../examples/grid_sampler.py
inputs:
  - shape: [500000]
    low: 0
    high: 1
atol: 1e-3
rtol: 1e-4
flags:
  threads: 2 # one thread cannot race with itself
