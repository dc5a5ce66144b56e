PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
PINNED := $(PIP) --constraint requirements/pins.txt
# One thread per worker, and no model hub: `make test` passes offline.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist loadgroup --timeout 900

.PHONY: demo test test-slow test-legacy test-gpu-kernels lint benchmark

demo: .venv/.train
	rm -rf work_dirs/demo
	$(BIN)/python tools/train.py --cfg configs/digits/sana_came8bit.py --work-dir work_dirs/demo

test: .venv/.test
	HF_HUB_OFFLINE=1 $(PYTEST) -m "not slow and not gpu"

test-slow: .venv/.test
	$(PYTEST) -m slow

test-legacy: .venv-legacy/.ready
	OMP_NUM_THREADS=1 .venv-legacy/bin/python -m pytest --numprocesses auto --maxprocesses 8 --timeout 900 \
		-m "not slow and not gpu" tests/hosts tests/optim

test-gpu-kernels: .venv/.test .venv/oldest-triton
	$(BIN)/python tools/check_gpu_kernels.py
	PYTHONPATH=.venv/oldest-triton $(BIN)/python tools/check_gpu_kernels.py
	PYTHONPATH=.venv/oldest-triton $(PYTEST) -m "not gpu" tests/optim/test_equations.py tests/optim/test_triton_backend.py -k triton

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/.test
	$(BIN)/python tools/benchmark.py --threads 2

# torch goes first, or another package would pull in whichever build is newest.
.venv/.train: setup.cfg requirements/pins.txt
	$(PYTHON) -m venv .venv
	$(PIP) torch==2.13.0
	$(PINNED) --editable '.[train]'
	touch $@

.venv/.test: .venv/.train requirements/test.txt
	$(PINNED) --requirement requirements/test.txt
	$(BIN)/python -c 'import triton' 2>/dev/null || $(PIP) 'triton==3.9.0; sys_platform == "linux"'
	touch $@

.venv/oldest-triton: | .venv/.test
	$(PIP) --no-deps --target $@ triton==3.6.0

.venv-legacy/.ready: tools/make_legacy_env.sh
	tools/make_legacy_env.sh .venv-legacy
	touch $@
