PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
GENERATOR := .venv-protos
# The extra that `make test-gpu` and `make bench-gpu` install: cuda12 or cuda13.
CUDA ?= cuda12

.PHONY: demo serve test test-all test-system test-gpu test-install stress up down bench bench-gpu lint protos check-protos docs pins clean

demo: $(VENV)/.base
	$(BIN)/python examples/demo.py

serve: $(VENV)/.base
	$(BIN)/ndwire serve $(ARGS)

test: $(VENV)/.test
	$(BIN)/pytest $(ARGS)

# This adds the tests that download a model or need PyTorch. Many tests mostly wait, so three run at
# once, and BLAS threads in the references would only spin.
test-all: $(VENV)/.test $(VENV)/.torch
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -m 'not system and not stress' \
		--numprocesses 3 --dist loadfile $(ARGS)

# `scripts/install_system_tools.sh` installs the programs that these need.
test-system: $(VENV)/.test $(VENV)/.system
	$(BIN)/pytest -m system --numprocesses 2 --dist loadfile tests/system $(ARGS)

stress: $(VENV)/.test
	$(BIN)/pytest -m stress --capture=no --quiet tests/stress $(ARGS)

up:
	$(PYTHON) docker/up.py $(PROFILE)

down:
	$(PYTHON) docker/up.py --down

test-gpu: $(VENV)/.test
	$(INSTALL) --editable '.[$(CUDA)]'
	$(BIN)/pytest --gpu tests/ops $(ARGS)

test-install: $(VENV)/.base
	$(BIN)/python scripts/check_install.py

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/run.py $(ARGS)

# It looks first, since what it installs is gigabytes.
bench-gpu:
	@if nvidia-smi --list-gpus 2>/dev/null | grep -q GPU; then \
		$(MAKE) $(VENV)/.bench && $(INSTALL) --editable '.[$(CUDA)]' && $(BIN)/python benchmarks/gpu.py; \
	else echo 'There is no NVIDIA GPU here, so nothing was measured.'; fi

lint: $(VENV)/.lint check-protos
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint
	$(BIN)/buf format --diff --exit-code

# $(call generate,FOLDER) writes the generated code under FOLDER/ndwire/v1.
generate = $(GENERATOR)/bin/python -m grpc_tools.protoc --proto_path=protos \
	--plugin=protoc-gen-mypy=$(GENERATOR)/bin/protoc-gen-mypy \
	--python_out=$(1) --mypy_out=quiet:$(1) protos/ndwire/v1/*.proto && \
	$(GENERATOR)/bin/python -m grpc_tools.protoc --proto_path=protos \
	--plugin=protoc-gen-mypy_grpc=$(GENERATOR)/bin/protoc-gen-mypy_grpc \
	--grpc_python_out=$(1) --mypy_grpc_out=quiet:$(1) protos/ndwire/v1/*service.proto

protos: $(GENERATOR)/.ready
	rm -f client/ndwire/v1/*_pb2*
	$(call generate,client)

check-protos: $(GENERATOR)/.ready
	rm -rf $(GENERATOR)/fresh && mkdir $(GENERATOR)/fresh
	@$(call generate,$(GENERATOR)/fresh)
	@diff -r -x __init__.py -x __pycache__ $(GENERATOR)/fresh/ndwire/v1 client/ndwire/v1 || \
		{ echo 'The generated code is stale: run `make protos`.'; exit 1; }

docs: $(VENV)/.base
	$(BIN)/python scripts/write_reference.py docs

pins: $(VENV)/.base
	$(INSTALL) uv
	$(BIN)/uv pip compile --quiet --universal --upgrade --no-header --no-annotate \
		--python-version 3.11 pyproject.toml --extra cuda12 --group test --group system --group lint -o constraints.txt

clean:
	rm -rf $(VENV) $(GENERATOR) dist

# pip reads dependency groups from version 25.1.
$(VENV)/pyvenv.cfg $(GENERATOR)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and \
		sys.exit("ndwire needs Python 3.11 or later: try `make PYTHON=python3.11 ...`")'
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet 'pip>=25.1'

$(VENV)/.base: pyproject.toml constraints.txt | $(VENV)/pyvenv.cfg
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.test $(VENV)/.system $(VENV)/.torch $(VENV)/.lint $(VENV)/.bench: $(VENV)/.%: $(VENV)/.base
	$(INSTALL) --group $*
	@touch $@

$(GENERATOR)/.ready: pyproject.toml | $(GENERATOR)/pyvenv.cfg
	$(GENERATOR)/bin/python -m pip install --quiet --group protos
	@touch $@

.DELETE_ON_ERROR:
