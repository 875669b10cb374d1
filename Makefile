# Pods of the local cluster run this interpreter as a non-root user, so root keeps it outside its home.
export NRL_TOOLS ?= $(if $(filter 0,$(shell id -u)),/var/cache/nrl,$(or $(XDG_CACHE_HOME),$(HOME)/.cache)/nrl)
export PATH := $(CURDIR)/.venv/bin:$(PATH)
export RAY_USAGE_STATS_ENABLED = 0
export VLLM_NO_USAGE_STATS = 1
PYTHON = .venv/bin/python
WORKERS ?= 2
PARALLEL_PYTEST = $(PYTHON) -m pytest --numprocesses $(WORKERS) --dist loadgroup --no-loadscope-reorder

.PHONY: help install demo test-unit test test-full record test-gpu-sim soak gpu-check gpu-bundle lint cluster-up cluster-down images bench generate pins krew
.NOTPARALLEL:

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## /{printf "%-14s%s\n", $$1, $$2}' Makefile

install: ## Bring .venv up to date, with every extra and the test tools
	@scripts/install.sh

demo: install ## Start the local cluster and train examples/quickstart.yaml on it
	$(PYTHON) -m e2e.cluster demo

test-unit: install ## The tests that need no Ray, no server and no cluster
	$(PARALLEL_PYTEST) -m 'not slow and not integration' tests/unit

test: lint ## Lint, types, unit tests, and the quick training and cluster tests
	$(PARALLEL_PYTEST) -m 'not slow'

test-full: lint ## Those and the slow ones
	$(PARALLEL_PYTEST)

record: install ## Record three short runs on this machine, which a refactoring must then repeat bit for bit
	$(PYTHON) -m tests.recorded.runs

test-gpu-sim: install ## The tests of the GPU path, on simulated GPUs; TESTS names some
	$(PYTHON) -m tests.simulated_gpu --gpus 4 --transformer-engine $(PYTHON) -m pytest $(or $(TESTS),tests/gpu)

soak: install ## Throw random faults at one run; SOAK_SEED and SOAK_FAULTS choose them
	$(PYTHON) -m pytest --capture=no e2e/soak.py

gpu-check: $(if $(filter .venv/%,$(PYTHON)),install) ## The parity tests, on the GPUs of this machine
	@$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("error: PyTorch finds no GPU here")'
	$(PYTHON) -m pytest -m parity --verbose tests/integration/trainer

gpu-bundle: install ## Write dist/gpu-bundle.tar.xz, the checks and benchmarks for a bare GPU machine
	$(PYTHON) -m bench.gpu.pack dist/gpu-bundle.tar.xz

lint: install ## ruff, mypy and import-linter
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	.venv/bin/lint-imports

cluster-up: install ## Start the local cluster with KubeRay, the chart and the claim nrl-workspace
	$(PYTHON) -m e2e.cluster up

cluster-down: install ## Remove the local cluster; run directories stay in .cluster/workspace
	$(PYTHON) -m e2e.cluster down

images: install ## Build the operator's and the CPU trainer's image, and train the quickstart in them
	$(PYTHON) -m e2e.cluster images

bench: install ## The benchmarks of docs/performance.md; BENCH names some
	$(PYTHON) -m bench $(BENCH)

generate: install ## Rewrite the CRD, the RLRun reference and the table of model types
	$(PYTHON) -m nrl_api.generate
	$(PYTHON) -m tests.support.trainer.model_types_page

pins: install ## Rewrite requirements/*.txt from pyproject.toml
	scripts/pin.sh

krew: install ## Build krew's manifest and archive into dist/; KREW_URL is the folder that will serve the archive
	$(PYTHON) krew/build.py dist $(KREW_URL)
