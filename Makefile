PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

.PHONY: demo test lint bench

demo: $(READY)
	$(BIN)/python examples/softmax.py
	$(BIN)/python examples/gemm.py
	$(BIN)/python examples/attention.py

test: $(READY)
	$(BIN)/pytest -n auto

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	cd .venv && bin/lint-imports --config ../pyproject.toml --no-cache

# Where these two are set, they make NumPy's OpenBLAS a slower peer than it should be.
bench: $(READY)
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/latency.py

# -P keeps the folder wave/ from hiding the standard module of that name.
$(READY): pyproject.toml
	$(PYTHON) -P -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[test,bench,lint]"
	touch $@
