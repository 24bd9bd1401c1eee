PYTHON ?= python3
# What pip is given to install torch: another version, or --index-url and the address of another build.
TORCH ?= torch==2.13.0
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4

.PHONY: setup demo test test-slow lint docs gpu-check

setup: .venv/.installed

.venv/.installed: pyproject.toml setup.py $(wildcard nmt/ops/cpu/kernels/*.h nmt/ops/cpu/kernels/*.cpp)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: setup
	$(BIN)/python tools/demo_data.py data/demo
	$(BIN)/nmt-train data.train.path=data/demo/train.tsv out=runs/demo model=transformer_tiny model.dropout=0 \
		train.max_minutes=2.5
	$(BIN)/nmt-translate model=runs/demo input=data/demo/test.en output=runs/demo/test.de
	@paste data/demo/test.en runs/demo/test.de | head -n 5 | tr '\t' '\n'
	$(BIN)/nmt-score hyp=runs/demo/test.de ref=data/demo/test.de

test: lint
	$(PYTEST) --dist loadfile -m "not slow"

test-slow: setup
	$(PYTEST) --dist loadfile -m slow

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: setup
	$(BIN)/python tools/key_reference.py

gpu-check: setup
	$(PYTEST) tests/gpu tests/ops/test_triton*.py --device cuda:0 $(FLAGS)
