PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

CUDA := .venv-cuda
ZOO := .venv-zoo

.PHONY: docs demo quick test test-long test-cuda lint matrix soak soak-cuda bench gpu-check zoo zoo-cuda

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0 --editable ".[dev]"
	touch $@

# The demo's model has a real race, so the audit must fail with status 1.
demo: $(READY)
	$(BIN)/detaudit run --config configs/graph_net.yaml --fix; test $$? -eq 1

# The unit tests start no process, and must take under 30 s.
quick: $(READY)
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not gpu" tests/unit

test: $(READY)
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not long"

test-long: $(READY)
	$(BIN)/pytest -q -n 2 --dist worksteal -m long

$(CUDA)/.ready: pyproject.toml
	$(PYTHON) -m venv $(CUDA)
	$(CUDA)/bin/pip install --quiet torch==2.14.1 torchvision==0.29.1 --editable ".[dev]"
	touch $@

# Runs the `gpu` tests with torch's CUDA build on the simulated runtime, which needs g++ and no GPU.
SIMULATED := PATH="$(abspath $(CUDA))/bin:$$PATH" tests/cudasim/run pytest -q -rfEs -n 2 --dist worksteal
test-cuda: $(CUDA)/.ready
	CUDASIM_DEVICES=1 CUDASIM_LATE=0 $(SIMULATED) -m one_gpu
	CUDASIM_DEVICES=2 CUDASIM_LATE=0 $(SIMULATED) -m two_gpus
	CUDASIM_DEVICES=2 CUDASIM_LATE=1 $(SIMULATED) -m "two_gpus or (one_gpu and late)"
	CUDASIM_DEVICES=8 CUDASIM_LATE=0 $(SIMULATED) -m more_gpus
	CUDASIM_DEVICES=8 CUDASIM_LATE=1 $(SIMULATED) -m more_gpus

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: $(READY)
	$(BIN)/python -m tools.docs

# MATRIX may name some of the sets: oldest, middle, newest.
matrix: $(READY)
	$(BIN)/python -m tools.matrix $(MATRIX)

soak: $(READY)
	$(BIN)/python -m soak --programs 300 --seed 0 --jobs 2 --keep build/soak $(SOAK)

soak-cuda: $(CUDA)/.ready
	PATH="$(abspath $(CUDA))/bin:$$PATH" tests/cudasim/run \
		python -m soak --device cuda --preload --programs 100 --seed 0 --jobs 2 --keep build/soak-cuda $(SOAK)

bench: $(READY)
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/overhead.py --train resnet18 transformer
	$(BIN)/python benchmarks/audits.py
	$(BIN)/python benchmarks/launches.py
	$(BIN)/python benchmarks/variants.py
	$(BIN)/python benchmarks/drop_ins.py

# Ends within 8 minutes and installs nothing: PYTHON must have a CUDA build of torch, detaudit's dependencies, and
# what the tests import (pytest, hypothesis and jsonschema). A test file that cannot be loaded counts as a failure.
gpu-check:
	PYTHONPATH="$(CURDIR):$$PYTHONPATH" $(PYTHON) benchmarks/gpu_check.py gpu-check.json

$(ZOO)/.ready: pyproject.toml zoo/requirements.txt
	$(PYTHON) -m venv $(ZOO)
	$(ZOO)/bin/pip install --quiet --requirement zoo/requirements.txt --editable .
	$(ZOO)/bin/pip install --quiet --no-deps torchattacks==3.5.1  # its own requirements pin an old `requests`
	touch $@

zoo: $(ZOO)/.ready
	OMP_NUM_THREADS=1 $(ZOO)/bin/pytest -q zoo

# On a machine with two GPUs, `.venv-zoo/bin/pytest zoo/cuda` runs the same on those.
zoo-cuda: $(ZOO)/.ready
	PATH="$(abspath $(ZOO))/bin:$$PATH" CUDASIM_DEVICES=2 tests/cudasim/run pytest -q zoo/cuda
