PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -n 3 --dist worksteal
BED := tests/testbeds
# The test beds build their NATS image around the program that this variable names.
WITH_SERVER := VOLERY_NATS_SERVER=$$($(BIN)/volery install-server) && export VOLERY_NATS_SERVER &&
ON_DOCKER := $(WITH_SERVER) $(BED)/install-docker.sh && $(BED)/sandbox.sh $(BED)/with-docker.sh

.PHONY: demo test-unit test test-all test-trace test-compose test-compose-all test-kubernetes test-vm lint format reference bench chaos simulate nats-server

demo: $(VENV)/.runtime nats-server
	@$(BIN)/python examples/demo.py

test-unit: $(VENV)/.dev
	$(PYTEST) tests/unit -m "not slow"

test: $(VENV)/.dev nats-server
	$(PYTEST) -m "not slow and not alone"

test-all: $(VENV)/.dev nats-server
	$(PYTEST) -m "slow and not alone"
	$(BIN)/pytest -m alone

test-trace: $(VENV)/.dev
	$(BIN)/pytest -n 2 tests/unit/scheduler/kth_trace.py

# These four need root, and start their own Docker, Kubernetes or virtual machines in a sandbox.
test-compose: $(VENV)/.dev nats-server
	$(ON_DOCKER) $(BIN)/pytest tests/deployment/compose tests/deployment/kubernetes

test-compose-all: $(VENV)/.dev nats-server
	$(BED)/install-object-stores.sh
	$(ON_DOCKER) $(BIN)/pytest $(addprefix tests/deployment/compose/,test_compose.py test_users.py rotation.py lifecycle.py object_store.py upgrade.py)

test-kubernetes: $(VENV)/.dev nats-server
	$(BED)/install-object-stores.sh
	$(WITH_SERVER) $(BED)/kubernetes.sh $(BIN)/python

test-vm: $(VENV)/.dev nats-server
	$(WITH_SERVER) $(BED)/install-vm.sh && $(BED)/sandbox.sh $(BED)/with-vm.sh $(BIN)/pytest --timeout 3600 tests/deployment/vm

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: $(VENV)/.dev
	$(BIN)/ruff check --fix --silent --exit-zero .
	$(BIN)/ruff format .

reference: $(VENV)/.dev
	$(BIN)/python -m scripts.reference

bench: $(VENV)/.dev nats-server
	$(BIN)/pip install --quiet boto3 hyperqueue ray
	$(BED)/install-images.sh
	$(BED)/sandbox.sh $(BIN)/python -m benchmarks.peers
	for name in submits enqueue array core scale retention eviction footprint flood latency launch images recovery \
		transfer large_files takeover slow_links overload interactive backup functions monitor dashboard \
		topology_placement topology_scale topology_live; do \
		$(BIN)/python -m benchmarks.$$name || exit; done

chaos: $(VENV)/.dev nats-server
	$(BIN)/python -m benchmarks.chaos

simulate: $(VENV)/.dev
	$(BIN)/python -m tests.simulation --seeds 20000

nats-server: | $(VENV)/.runtime
	@$(BIN)/volery install-server >/dev/null

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Volery needs Python 3.11 or later: try make PYTHON=python3.11")'
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || scripts/install-package python3-venv
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	@touch $@ $(VENV)/.runtime
