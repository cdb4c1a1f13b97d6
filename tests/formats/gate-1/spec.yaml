version: 1
model: net.py
init_kwargs: {width: 4}
device: cpu
runs: 2
steps: 2
seed: 7
loop: train
inputs:
  - {shape: [2, 8], init: uniform, low: -1, high: 8/255}
targets: {shape: [2], dtype: int64, high: 3}
loss: {name: cross_entropy}
optimizer: {name: sgd, lr: 1e-3}
baseline: baseline.json
