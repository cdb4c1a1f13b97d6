# yaml-language-server: $schema=../docs/schemas/spec.schema.json
model: ../examples/graph_net.py
flags:
  threads: 2 # one thread cannot race with itself
