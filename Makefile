# Each target makes the environment that it needs. `make test PYTHON=python3.12` picks a Python.
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= test,models,lint
# The versions to install. `CONSTRAINTS=` takes the newest.
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
EXPORT_VENV ?= .venv-export
OPTIMUM_VENV ?= .venv-optimum
KERAS_VENV ?= .venv-keras

comma := ,
INSTALL := install --quiet $(addprefix --constraint ,$(CONSTRAINTS))
BASE := $(VENV)/.installed
FULL := $(VENV)/.installed-$(subst $(comma),-,$(EXTRAS))

.PHONY: demo environment test test-notebooks test-gpu lint docs constraints models test-models \
	benchmark test-firefox

demo: $(BASE)
	$(BIN)/jaxgraph demo

environment: $(FULL)

test: $(FULL)
	$(BIN)/pytest -n auto --maxprocesses 8 $(ARGS)

test-notebooks: $(FULL)
	$(BIN)/pytest -m notebooks $(ARGS)

# Playwright 1.66 sends a command that Firefox 153 does not know, so this has an older one.
test-firefox: $(FULL)
	$(BIN)/pip install --quiet --upgrade --target $(VENV)/firefox 'playwright==1.60.*'
	PYTHONPATH=$(VENV)/firefox $(BIN)/pytest -m firefox tests/explorer $(ARGS)

# It uses PYTHON as it is, since a GPU's machine may have no network.
test-gpu:
	$(PYTHON) benchmarks/gpu.py $(ARGS)

lint: $(FULL)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy jaxgraph
	$(BIN)/lint-imports

docs: $(FULL)
	$(BIN)/python docs/generate.py

# Records the environments that .ci/run has tested.
constraints:
	$(PYTHON) .ci/versions.py tested .venv-3.11/bin/python .venv-3.12/bin/python >constraints.new
	mv constraints.new constraints.txt

models: $(EXPORT_VENV)/.installed $(OPTIMUM_VENV)/.installed $(KERAS_VENV)/.installed
	PATH="$(abspath $(OPTIMUM_VENV))/bin:$$PATH" KERAS_PYTHON=$(KERAS_VENV)/bin/python \
		$(EXPORT_VENV)/bin/python -m benchmarks.export $(MODELS)

test-models: $(FULL) models
	$(BIN)/pytest -m models $(ARGS)
	$(OPTIMUM_VENV)/bin/python -m benchmarks.optimum_generate
	$(OPTIMUM_VENV)/bin/python -m tests.notebook.without_kernel

benchmark: $(FULL) models
	$(BIN)/pip $(INSTALL) openvino onnxslim onnxsim onnxscript scikit-image "tokenizers<1"
	for each in speed "speed --batch 8" "speed --tokens 16 bert distilgpt2 minilm" "speed --tokens 8 minilm" \
		buckets index_checks dots startup symbols scale growth load debugging explorer \
		optimizers "optimizers --fused minilm bert smollm2-optimum" quantization \
		decoding op_families quantization_errors cold_start trees tuning token_kernels; do \
		$(BIN)/python -m benchmarks.$$each || exit; done
	$(BIN)/python -m benchmarks.generate --genai $(EXPORT_VENV)/bin/python
	$(BIN)/python -m benchmarks.generate --warm-up --cases tokens short-prompt

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(BASE): pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(BIN)/pip $(INSTALL) --editable .
	touch $@

$(FULL): pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(BIN)/pip $(INSTALL) --editable ".[$(EXTRAS)]"
	touch $@ $(BASE)

# PyTorch only exports the models, so it has an environment of its own.
$(EXPORT_VENV)/.installed: benchmarks/requirements.txt $(CONSTRAINTS)
	$(PYTHON) -m venv $(EXPORT_VENV)
	$(EXPORT_VENV)/bin/pip $(INSTALL) --requirement $<
	touch $@

# These two need older releases of some packages than the constraints name.
$(OPTIMUM_VENV)/.installed: benchmarks/requirements-optimum.txt pyproject.toml
	$(PYTHON) -m venv $(OPTIMUM_VENV)
	$(OPTIMUM_VENV)/bin/pip install --quiet --requirement $< --editable .
	touch $@

$(KERAS_VENV)/.installed:
	$(PYTHON) -m venv $(KERAS_VENV)
	$(KERAS_VENV)/bin/pip install --quiet tensorflow-cpu tf2onnx
	touch $@
