PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

# Few of the installed modules are ever imported, so each is compiled on first use, and then kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-fast test-oldest lint docs bench gpu

# A run that resumes keeps the model that it has.
demo: $(READY)
	$(BIN)/stochapprox train $(if $(filter --resume,$(ARGS)),,--model rotary-0.13M) $(ARGS)

# Two workers share the cores, so each takes one thread, and idle threads must sleep and not spin.
PYTEST = OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile

test: $(READY)
	$(PYTEST) $(ARGS)

SLOW_TO_IMPORT := architectures check_command distributed eight_bit experiments no_tuning \
	torch_inputs trainers whitened_distributed
test-fast: $(READY)
	$(PYTEST) -m "not slow" $(SLOW_TO_IMPORT:%=--ignore tests/pytorch/test_%.py) $(ARGS)

# Every lower bound of pyproject.toml at once. PyPI's PyTorch brings CUDA, so this takes 7 GB.
OLDEST := torch==2.8.0 scikit-learn==1.6.0 numpy==2.0.0 scipy==1.13.0 numba==0.60.0 pandas==2.2.2 \
	matplotlib==3.9.0 threadpoolctl==3.5.0 tqdm==4.66.0 filelock==3.12.0 dask==2025.1.0
test-oldest: BIN := .venv-oldest/bin
test-oldest: .venv-oldest/.ready
	$(PYTEST) $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/mkdocs build --strict

bench: $(READY)
	$(BIN)/python -m benchmarks.step $(ARGS)
	$(BIN)/python -m benchmarks.step --dtype bfloat16 $(ARGS)
	$(BIN)/python -m benchmarks.step --dtype float16 $(ARGS)
	$(BIN)/python -m benchmarks.step --matrices $(ARGS)
	$(BIN)/python -m benchmarks.floor
	$(BIN)/python -m benchmarks.host
	$(BIN)/python -m benchmarks.memory

# On the machine's own Python, with nothing installed.
gpu:
	PYTHONPATH="src:tests$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m benchmarks.gpu $(ARGS)

$(READY): REQUIREMENTS := --editable '.[dev]'
.venv-oldest/.ready: REQUIREMENTS := --editable '.[test]' $(OLDEST)
$(READY) .venv-oldest/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile $(REQUIREMENTS)
	$(@D)/bin/pip install --quiet --no-deps timm==1.0.32  # its torchvision would not fit our PyTorch
	touch $@
