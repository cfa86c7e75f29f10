# Every target does its own set-up in .venv.
PYTHON ?= python3
PYTHON_VERSION := 3.15
BIN := .venv/bin
CORE := $(wildcard nbdist/core/*.cpp nbdist/core/*.hpp)
CXX_FILES := $(CORE) tests/core/stress.cpp
FRONTEND := nbdist/display/charts/frontend
FRONTEND_FILES := $(wildcard $(FRONTEND)/*.json) $(shell find $(FRONTEND)/src -type f)
NON_PROTOCOL_SOURCES := %/bindings.cpp %/operand.cpp %/python_calls.cpp %/quantiser.cpp \
	%/result_pool.cpp %/tensors.cpp

FOUND_VERSION = $(word 2,$(shell $(PYTHON) --version 2>/dev/null))
OLDER_VERSION = $(shell printf '%s\n' '$(FOUND_VERSION)' $(PYTHON_VERSION) | sort -V | head -n 1)
CHECK_PYTHON = $(if $(filter $(PYTHON_VERSION),$(OLDER_VERSION)),,$(error nbdist needs Python \
	$(PYTHON_VERSION) or later, but $(PYTHON) is $(or $(FOUND_VERSION),missing). Choose another with PYTHON=/path/to/python))

.PHONY: demo lab docs test test-slow test-simulated test-gpu test-hosts test-binder soak sanitize lint \
	format bench install clean

demo: install
	$(BIN)/python scripts/demo.py notebooks/01_quickstart.ipynb build/01_quickstart.html

# The root directory includes docs/, to which the tutorials link.
lab: install
	PATH="$(CURDIR)/$(BIN):$$PATH" jupyter lab --ServerApp.allow_root=True --ServerApp.root_dir=. \
		notebooks/01_quickstart.ipynb

docs: install
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . build/site
	ln -sf README.html build/site/index.html

# Many tests mostly wait, so two run at a time. ARGS="-n 0" runs one.
test: install
	$(BIN)/pytest -n 2 --dist loadgroup -m "not slow" $(ARGS)

test-slow: install
	$(BIN)/pytest -n 2 --dist loadgroup -m slow $(ARGS)

# The tests that use tensors, with the ranks' tensors on an accelerator.
DEVICE_TESTS := tests/devices tests/integrations \
	$(addprefix tests/ranks/test_,accumulation.py algorithms.py backend.py checkpoints.py \
		collective_gradients.py kept_variables.py pushed_models.py replica_comparison.py \
		scatter.py serialization.py step_consistency.py tensors.py tracking.py training.py \
		wrapping.py) \
	$(addprefix tests/faults/test_,checkpoint_faults.py keep_all.py training_recovery.py) \
	$(addprefix tests/sweeps/test_,own_world_torch.py sweep_training.py trial_isolation.py)
# Ends with the lines of device code that did not run.
test-simulated: install
	$(BIN)/coverage erase
	$(BIN)/coverage run -m pytest -n 2 --dist loadfile --device=sim \
		-m "not slow or device" $(DEVICE_TESTS) $(ARGS)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

test-gpu: install
	$(BIN)/pytest --device=cuda $(DEVICE_TESTS) $(ARGS)

# Needs root. Also the runtime's tests, with the ranks spread over two hosts.
SPREAD_TESTS := tests/ranks tests/integrations tests/faults/test_release.py \
	tests/faults/test_training_recovery.py tests/faults/test_gloo_groups.py
test-hosts: install
	scripts/testbed.sh run $(BIN)/pytest --basetemp=/run/testbed/shared/pytest --spread=a,b \
		-k "not cliques" tests/hosts $(SPREAD_TESTS) $(ARGS)

test-binder:
	$(CHECK_PYTHON)
	PYTHON=$(PYTHON) scripts/binder.sh

soak: install
	$(BIN)/python tests/soak.py $(ARGS)

# The core's protocol under ThreadSanitizer, and under AddressSanitizer with UBSan.
sanitize: build/stress-thread build/stress-address,undefined
	for program in $^; do timeout --foreground 300 $$program $(ARGS) || exit 1; done

build/stress-%: $(CXX_FILES)
	mkdir -p build
	$(CXX) -std=c++20 -O1 -g -Wno-psabi -pthread -fsanitize=$* -fno-sanitize-recover=all \
		-Inbdist/core $(filter-out %.hpp $(NON_PROTOCOL_SOURCES),$^) -o $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	npm --prefix $(FRONTEND) run lint

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(CXX_FILES)
	npm --prefix $(FRONTEND) run format

bench: install
	$(BIN)/python -m benchmarks $(ARGS)

install: .venv/installed .venv/bundled

# The file name holds the version, so that an environment of an older Python is replaced.
.venv/python-$(PYTHON_VERSION):
	$(CHECK_PYTHON)
	$(PYTHON) -m venv --clear .venv
	touch $@

.venv/installed: pyproject.toml constraints.txt CMakeLists.txt $(CORE) .venv/python-$(PYTHON_VERSION)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[all]" --group dev
	touch $@

.venv/bundled: $(FRONTEND_FILES) | .venv/installed
	npm --prefix $(FRONTEND) run --silent bundle
	touch $@

clean:
	rm -rf .venv build dist $(FRONTEND)/node_modules $(FRONTEND)/../static
