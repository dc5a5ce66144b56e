PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
PINNED := $(PIP) --constraint requirements/pins.txt
# A worker takes whole files, so that no fixture is built twice. tests/conftest.py puts the long ones first.
WORKERS := --numprocesses auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder --timeout 900
# One thread per worker.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest $(WORKERS)
# The oldest that we support, the one that CUDA builds of the pinned torch bring, and the newest.
TRITONS := 3.4.0 3.7.1 3.9.0
SPREAD ?= 4

.PHONY: demo environments test test-slow test-legacy test-gpu-simulated test-gpu-kernels
.PHONY: test-gpu-kernels-all lint docs benchmark pins

demo: .venv/.train
	rm -rf work_dirs/demo
	$(BIN)/python tools/train.py --cfg configs/digits/sana_cautious_came.py --work-dir work_dirs/demo

environments: .venv/.test .venv-legacy/.ready $(TRITONS:%=.venv/triton-%)

test: .venv/.test
	HF_HUB_OFFLINE=1 $(PYTEST) -m "not slow and not gpu"

test-slow: .venv/.test
	$(PYTEST) -m slow

test-legacy: .venv-legacy/.ready
	OMP_NUM_THREADS=1 .venv-legacy/bin/python -m pytest $(WORKERS) -m "not gpu" --legacy

# Needs Linux, gcc, g++ and a CPU build of torch. SPREAD= runs every case of every test.
test-gpu-simulated: .venv/.test
	HF_HUB_OFFLINE=1 $(PYTEST) -m gpu --simulated-cuda $(SPREAD:%=--spread %)

# A pairwise sample of the variants, shared among three versions of Triton; then the oldest one's interpreter.
test-gpu-kernels: .venv/.test $(TRITONS:%=.venv/triton-%)
	set -e; for version in $(TRITONS); do \
		PYTHONPATH=.venv/triton-$$version $(BIN)/python tools/check_gpu_kernels.py --sample $(TRITONS); done
	PYTHONPATH=.venv/triton-$(firstword $(TRITONS)) $(PYTEST) -m "not gpu" \
		-k "triton and any_shape or test_triton" tests/optimizers/test_equations.py tests/backends/test_triton.py

# Every variant for every card, on each version. It takes hours, and is not in CI.
test-gpu-kernels-all: $(TRITONS:%=.venv/triton-%)
	set -e; for version in $(TRITONS); do \
		PYTHONPATH=.venv/triton-$$version $(BIN)/python tools/check_gpu_kernels.py; done

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The site is build/docs/index.html.
docs: .venv/.test
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . build/docs

benchmark: .venv/.test
	$(BIN)/python tools/benchmark.py --threads 2

# Needs uv. Versions stay as they are, unless their lines are deleted first. What a CUDA build of torch
# brings, Triton included, is left to that build.
pins:
	uv pip compile --quiet --universal --python-version 3.10 --no-annotate --custom-compile-command 'make pins' \
		--extra train setup.cfg requirements/make.txt requirements/test.txt --output-file requirements/pins.txt
	sed -E -i.all '/^(cuda-|nvidia-|triton=)/d' requirements/pins.txt
	rm requirements/pins.txt.all

# torch goes first, or another package would pull in whichever build is newest.
# mmengine asks for the OpenCV that needs a desktop's libraries. Both builds own cv2/, so it is removed first.
.venv/.train: setup.cfg requirements/pins.txt
	@$(PYTHON) tools/check_python.py
	$(PYTHON) -m venv .venv
	$(PINNED) torch==2.13.0
	$(PINNED) --editable '.[train]'
	$(BIN)/python -m pip uninstall --quiet --yes opencv-python
	$(PINNED) --force-reinstall --no-deps opencv-python-headless
	touch $@

.venv/.test: .venv/.train requirements/test.txt
	$(PINNED) --requirement requirements/test.txt
	$(PIP) --no-deps timm==1.0.32 mmpretrain==1.2.0
	$(BIN)/python -c 'import triton' 2>/dev/null || $(PIP) 'triton==3.9.0; sys_platform == "linux"'
	touch $@

.venv/triton-%: | .venv/.test
	$(PIP) --no-deps --target $@ triton==$*

.venv-legacy/.ready: tools/make_legacy_env.sh
	tools/make_legacy_env.sh .venv-legacy
	touch $@
