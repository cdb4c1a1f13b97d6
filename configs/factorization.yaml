# yaml-language-server: $schema=../docs/schemas/spec.schema.json
model: ../examples/factorization.py
loop: step
steps: 20
