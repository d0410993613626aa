BIN := .venv/bin
READY := .venv/.ready
# The GPU targets build nothing. They use the Python that is named, or else a .venv that is there.
EXISTING_PYTHON := $(or $(PYTHON),$(if $(wildcard $(READY)),$(BIN)/python,python3))
PYTHON ?= python3
CALLERS_PATH := $(PATH)
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: help venv run test test-system test-gpu faults chaos fuzz lint format bench bench-peers
.PHONY: bench-cadence constraints clean wheels tools

check_python = $(1) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	{ echo "error: gpubus needs Python 3.11 or later. Name one: make PYTHON=python3.12"; exit 2; }

help: ## List these commands
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-14s %s\n", $$1, $$2}' Makefile

venv: $(READY) ## Build .venv, the development environment

$(READY): pyproject.toml constraints.txt
	@$(call check_python,$(PYTHON))
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@echo "Installing gpubus and PyTorch into .venv; the first time takes a few minutes."
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

run: $(READY) ## Run a sweep of real trainings on a throwaway cluster
	@$(BIN)/python examples/sweep.py

test: $(READY) ## Run the tests that need no root, network or GPU
	$(BIN)/pytest -q -n 5 --dist worksteal

tools: .tools/bin/apptainer ## Install Apptainer and pixi for the system tests, with micromamba

# The tests run these programs under other accounts, which must be able to read them.
.tools/bin/apptainer:
	umask 022 && micromamba create --quiet --yes --prefix "$(CURDIR)/.tools" \
		--override-channels --channel conda-forge apptainer pixi

test-system: export PATH := $(PATH):$(CURDIR)/.tools/bin
test-system: $(READY) ## Run the tests that need root, a package index or the programs in .ci/run
	$(BIN)/pytest -q -m system -n 2 --dist loadfile

test-gpu wheels: export PATH := $(CALLERS_PATH)
test-gpu: export PYTHONDONTWRITEBYTECODE := 1

test-gpu: ## Run the tests that need an NVIDIA card: make test-gpu PYTHON=python3 WHEELS=wheels
	@$(call check_python,$(EXISTING_PYTHON))
	$(EXISTING_PYTHON) tests/gpu/offline.py test $(if $(WHEELS),--wheels "$(WHEELS)") -- $(ARGS)

wheels: ## Download what test-gpu needs with no network: make wheels PYTHON_VERSION=3.12 ARCH=x86_64
	@$(call check_python,$(EXISTING_PYTHON))
	$(EXISTING_PYTHON) tests/gpu/offline.py download "$(or $(WHEELS),wheels)" \
		$(PYTHON_VERSION:%=--python-version %) $(ARCH:%=--arch %)

faults: $(READY) ## Run the fault simulation: make faults SEEDS=10000 FIRST=0
	$(BIN)/python -m gpubus.sim.faults --seeds $(or $(SEEDS),10000) --first $(or $(FIRST),0) $(if $(ONLY),--only $(ONLY))

chaos: $(READY) ## Run real jobs under real faults: make chaos JOBS=10000 FAULTS=200 SEED=1
	PYTHONPATH=$(CURDIR)/tests $(BIN)/python -m chaos $(JOBS:%=--jobs %) $(FAULTS:%=--faults %) $(SEED:%=--seed %)

fuzz: $(READY) ## Feed the parsers damaged input, for this long each: make fuzz SECONDS=120
	PYTHONPATH=$(CURDIR)/tests $(BIN)/python -m fuzz $(SECONDS:%=--seconds %) $(SEED:%=--seed %)

lint: $(READY) ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p gpubus
	$(BIN)/mypy examples
	MYPYPATH=benchmarks $(BIN)/mypy --explicit-package-bases benchmarks
	$(BIN)/lint-imports

format: $(READY) ## Format the code
	$(BIN)/ruff check --select I --fix --quiet .
	$(BIN)/ruff format .

bench: $(READY) ## Measure gpubus beside HyperQueue, Ray and Slurm: make bench ARGS=--help
	$(BIN)/python -m benchmarks.versus $(ARGS)

bench-cadence: $(READY) ## Measure cadence beside DistributedDataParallel; takes ARGS too
	$(BIN)/python -m benchmarks.cadence $(ARGS)

bench-peers: ## Build .venv-peers, with the HyperQueue and Ray that make bench runs
	test -x .venv-peers/bin/pip || $(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement benchmarks/versus/requirements.txt

constraints: ## Pin the versions that .venv holds
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt

clean: ## Remove .venv and build output
	rm -rf .venv .venv-peers .tools build dist src/*.egg-info
