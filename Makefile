PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet
BENCHMARKS ?= whole_job recurrent untraced cycles footprint report finishing quickstart plain_loop findings casebook tune sampling ranks page
GPU_PYTHON ?= $(BIN)/python
ROUNDS ?= 200
SEED ?= 0
STOCK_RUNS ?= 0
WORKERS := -n logical --maxprocesses 4

# Many tests start Python again, and without bytecode each start would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-newest test-libraries test-gpu lint bench soak constraints

demo: .venv/.demo
	$(BIN)/loopprof train yamls/quickstart.yaml

test: .venv/.dev
	$(BIN)/python -m pytest $(WORKERS)

# The hosts and the recording half on the newest torch and trainers, unpinned and without Composer.
test-newest: .venv/.dev
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-newest
	$(INSTALL) --python .venv-newest/bin/python --upgrade -e . --group test --group hosts
	.venv-newest/bin/python -m pytest $(WORKERS) tests/auto tests/hosts tests/record tests/tracing tests/gpu tests/tuning/test_guard.py \
		$(addprefix --ignore tests/,auto/test_endings.py auto/test_launchers.py auto/test_run_fix_compare.py gpu/test_jobs.py)

# Real jobs of TRL, stable-baselines3, DeepSpeed, Ray Train and torchdata, at their newest versions.
test-libraries: | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-libraries
	$(INSTALL) --python .venv-libraries/bin/python --upgrade -e . --group test --group libraries
	.venv-libraries/bin/python -m pytest tests/libraries

# With GPU_PYTHON=python3 it installs nothing, and uses that interpreter's torch and trainers.
test-gpu: export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
test-gpu: export CUDA_VISIBLE_DEVICES ?= 0
test-gpu: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),.venv/.dev)
	$(GPU_PYTHON) -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'no CUDA device')"
	@status=0; $(GPU_PYTHON) -m pytest -m gpu -rs tests/gpu || status=1; \
		for name in cost whole_job casebook; do $(GPU_PYTHON) -m benchmarks.gpu.$$name || status=1; done; exit $$status

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: export PYTHONPATH := .venv/traceml
bench: .venv/.dev $(if $(filter plain_loop whole_job,$(BENCHMARKS)),.venv/traceml)
	$(BIN)/python -m pytest -q tests/benchmarks --ignore tests/benchmarks/test_soak.py
	@status=0; for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || status=1; done; exit $$status

# Real jobs under random faults. STOCK_RUNS adds runs of a Transformers job with none.
soak: .venv/.dev
	$(BIN)/python -m pytest -q tests/benchmarks/test_soak.py
	$(BIN)/python -m benchmarks.soak --rounds $(ROUNDS) --seed $(SEED) --stock-runs $(STOCK_RUNS)

constraints: | $(BIN)/uv
	$(BIN)/uv pip compile --quiet pyproject.toml --extra composer --group dev --universal \
		--python-version 3.10 --no-header --no-annotate -o constraints.txt

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt uv

.venv/.demo: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --python $(BIN)/python -c constraints.txt -e '.[composer]'
	touch $@

.venv/.dev: .venv/.demo
	$(INSTALL) --python $(BIN)/python -c constraints.txt --group dev
	command -v chromium || command -v chromium-browser || $(BIN)/playwright install chromium
	touch $@

# Only to measure against, and apart, so that it cannot move the pinned versions.
.venv/traceml: | $(BIN)/uv
	$(INSTALL) --python $(BIN)/python --no-deps --target $@ traceml-ai==0.5.0 nvidia-ml-py
