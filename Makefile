PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

.PHONY: demo test test-slow test-gpus test-library test-triton test-arm test-oldest-torch fuzz fuzz-nn lint bench bench-hunt bench-accuracy bench-models bench-gpu kit

demo: $(READY)
	$(BIN)/python examples/softmax.py
	$(BIN)/python examples/gemm.py
	$(BIN)/python examples/attention.py

# Each core has a process of its own, so a spinning thread would only take time from another test.
test test-slow test-gpus test-library test-arm test-oldest-torch fuzz fuzz-nn: export OMP_WAIT_POLICY := passive

# The tests' many subprocesses would each compile the package's source again.
test test-slow test-arm: export PYTHONDONTWRITEBYTECODE :=
test: $(READY)
	$(BIN)/pytest -n auto -m "not slow"

test-slow: $(READY)
	$(BIN)/pytest -n auto -m slow

# The kernel tests in full on every generation of simulated chip, and every subgroup size.
test-gpus: $(READY)
	$(BIN)/pytest -n auto tests/kernel --targets sim:gfx942,sim:sm_80,vulkan
	$(BIN)/pytest -n auto tests/kernel --targets sim:gfx90a,sim:gfx950,sim:gfx1100,sim:gfx1201
	$(BIN)/pytest -n auto tests/kernel --targets sim:gfx1151,sim:sm_75,sim:sm_90a
	LP_NATIVE_VECTOR_WIDTH=128 $(BIN)/pytest -n auto tests/kernel --targets vulkan
	LP_NATIVE_VECTOR_WIDTH=512 $(BIN)/pytest -n auto tests/kernel --targets vulkan

# The library's tests, compiled. `make test` runs most of them only on the interpreter.
test-library: $(READY)
	$(BIN)/pytest -n auto tests/library --targets cpu
	$(BIN)/pytest -n auto tests/library --targets vulkan,sim:gfx942,sim:sm_80,sim:sm_90a -k "strided_input or test_edges or test_scaled"

# Triton's own kernels for sm_90 in the simulator, which check its model of Hopper. It needs no GPU.
test-triton: $(READY)
	$(BIN)/pip install --quiet --editable ".[bench-gpu]"
	$(BIN)/pytest tests/simulator/test_triton.py

# The CPU's tests on an emulated Arm core. It needs Debian 12 with qemu-user, and PyTorch for Arm takes gigabytes.
test-arm: .venv/arm/python
	$< -P -m pytest -n auto --targets cpu tests/kernel tests/backends/cpu/test_float_mode.py tests/backends/cpu/test_launch.py

.venv/arm/python: tests/arm/install.sh $(READY)
	tests/arm/install.sh $(BIN)/python $(@D)

# The suite under the oldest PyTorch that Wave supports. Its build for CUDA takes gigabytes.
test-oldest-torch:
	$(PYTHON) -P -m venv .venv/oldest
	.venv/oldest/bin/pip install --quiet torch==2.11.0 --editable ".[test]"
	.venv/oldest/bin/pytest -n auto

# Random programs against the interpreter, or with ORACLE=pytorch against PyTorch. ORACLE=products
# makes large matrix products, for the GPUs. ORACLE=gradients checks derived gradients against autograd,
# and is fastest with TARGETS=interpret. A failure is shrunk to a script in .fuzz/.
MINUTES ?= 10
TARGETS ?= cpu,sim:gfx942,sim:sm_80
ORACLE ?= interpreter
fuzz: $(READY)
	$(BIN)/python tests/fuzz/run.py --minutes $(MINUTES) --targets $(TARGETS) --oracle $(ORACLE)

# Random nn programs with and without accelerate(). DEVICE=cuda puts their tensors on a GPU.
DEVICE ?= cpu
fuzz-nn: $(READY)
	$(BIN)/python tests/fuzz/run_nn.py --minutes $(MINUTES) --device $(DEVICE)

# The examples are checked as a user's code would be, against the package under its installed name.
lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	mkdir -p .venv/typed && ln -sfn ../../wave .venv/typed/wave_dsl
	MYPYPATH=.venv/typed $(BIN)/mypy --explicit-package-bases examples
	cd .venv && bin/lint-imports --no-cache ../pyproject.toml

# Where these two are set, they make NumPy's OpenBLAS a slower peer than it should be.
bench: $(READY)
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/latency.py
	$(BIN)/python benchmarks/launch.py
	$(BIN)/python benchmarks/limits.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/gradient_cases.py

# Generated kernels and shapes beside PyTorch, with the worst at the end. DEVICE=cuda times them on a GPU.
FIRST ?= 0
bench-hunt: $(READY)
	$(BIN)/python benchmarks/hunt.py --first $(FIRST) --device $(DEVICE)

bench-accuracy: $(READY)
	$(BIN)/python benchmarks/accuracy.py

# It downloads five models from Hugging Face, 850 MB in all.
bench-models: $(READY)
	$(BIN)/python examples/smollm.py
	$(BIN)/python benchmarks/models.py
	$(BIN)/python benchmarks/gains.py

# It needs no GPU, but llvm-mca 17 or later on the PATH.
bench-gpu: $(READY)
	$(BIN)/pip install --quiet --editable ".[bench-gpu]"
	$(BIN)/python benchmarks/gpu_code.py
	$(BIN)/python benchmarks/hopper_code.py
	$(BIN)/python benchmarks/formula_code.py
	$(BIN)/python benchmarks/gpu_filling.py sm_80 sm_90a

# What a GPU machine with no network needs in order to run `.kit/run PART FOLDER` in this checkout.
kit: .kit/packages.tar.xz
	install kit/run.sh .kit/run

.kit/packages.tar.xz: kit/pack.sh kit/requirements.txt
	PYTHON=$(PYTHON) kit/pack.sh $@

# -P keeps the folder wave/ from hiding the standard module of that name.
$(READY): pyproject.toml
	$(PYTHON) -P -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[test,sim,bench,lint]"
	touch $@
