# Each target builds the virtual environments that it needs.
PYTHON ?= python3
VENVS ?= .venv

CURRENT := $(VENVS)/current
ESTIMATOR := $(VENVS)/estimator
# TensorFlow 2.15 has no wheels for Python 3.12 and later.
HAS_2_15 := $(shell $(PYTHON) -c 'import sys; print("yes" if sys.version_info < (3, 12) else "")')
BOTH := $(CURRENT)/.ready $(if $(HAS_2_15),$(ESTIMATOR)/.ready)
SIDE_BY_SIDE := $(MAKE) --no-print-directory --keep-going -j2 --output-sync
MARKS ?= not slow
PYTEST := -m pytest -q -p no:cacheprovider -m "$(MARKS)" $(ARGS)
# A quick look at every layer of the library.
FAST := tests/compat tests/export tests/specs tests/metrics tests/released/test_names.py \
	tests/heads/test_single.py tests/heads/test_multi_head.py tests/keras_graph/test_completion.py \
	tests/replicated/test_outputs.py tests/runner/test_estimator.py tests/training/test_loop.py

.PHONY: demo demo-estimator test-fast test test-slow test-current test-estimator test-tf-keras lint bench clean

demo: $(CURRENT)/.ready
	@$(CURRENT)/bin/python examples/demo.py

demo-estimator: $(ESTIMATOR)/.ready
	@$(ESTIMATOR)/bin/python examples/demo.py --runner=tf.estimator

test-fast: $(CURRENT)/.ready
	$(CURRENT)/bin/python $(PYTEST) $(FAST)

test: $(BOTH)
	@$(SIDE_BY_SIDE) test-current test-estimator

test-slow: $(BOTH)
	@$(SIDE_BY_SIDE) MARKS=slow test-estimator test-current test-tf-keras

test-current: $(CURRENT)/.ready
	$(CURRENT)/bin/python $(PYTEST)

test-tf-keras: $(CURRENT)/.ready
	TF_USE_LEGACY_KERAS=1 $(CURRENT)/bin/python $(PYTEST) -m tf_keras

ifeq ($(HAS_2_15),yes)
test-estimator: $(ESTIMATOR)/.ready $(CURRENT)/.ready
	CURRENT_STACK_PYTHON=$(abspath $(CURRENT))/bin/python $(ESTIMATOR)/bin/python $(PYTEST)
else
test-estimator:
	@echo "Skipping TensorFlow 2.15: it needs Python 3.11 or older. Try make test PYTHON=python3.11."
endif

lint: $(CURRENT)/.ready
	$(CURRENT)/bin/ruff check .
	$(CURRENT)/bin/ruff format --check .
	$(CURRENT)/bin/mypy
	$(CURRENT)/bin/lint-imports --no-cache

bench: $(ESTIMATOR)/.ready $(CURRENT)/.ready
	@$(ESTIMATOR)/bin/python -m benchmarks $(ARGS)
	@$(CURRENT)/bin/python -m benchmarks $(ARGS)

clean:
	rm -rf $(CURRENT) $(ESTIMATOR) .build *.egg-info

$(CURRENT)/.ready: setup.py
	@echo "Installing the newest TensorFlow into $(CURRENT)"
	@$(PYTHON) -m venv $(CURRENT)
	@$(CURRENT)/bin/pip install -q -e ".[test,lint,bench,tf-keras]"
	@touch $@

$(ESTIMATOR)/.ready: setup.py
	@test -n "$(HAS_2_15)" || { echo "TensorFlow 2.15 needs Python 3.11 or older: set PYTHON."; exit 1; }
	@echo "Installing TensorFlow 2.15 into $(ESTIMATOR)"
	@$(PYTHON) -m venv $(ESTIMATOR)
	@$(ESTIMATOR)/bin/pip install -q -e ".[test,bench,estimator]"
	@touch $@
