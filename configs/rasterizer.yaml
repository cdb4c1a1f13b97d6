# yaml-language-server: $schema=../docs/schemas/spec.schema.json
model: ../examples/rasterizer.py
init_kwargs:
  faces_per_pixel: 1
loop: forward
flags:
  threads: 2 # one thread cannot race with itself
