PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP_INSTALL := -m pip install --quiet --no-compile --constraint constraints.txt
INSTALL := $(BIN)/python $(PIP_INSTALL)
# Many tests mostly wait, so three run at once, and BLAS threads in the references would only spin.
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder
GENERATOR := .venv-protos
NVRTC := .venv-nvrtc
CLIENTS := .venv-clients
CONDA := .tools/conda
CONDA_SDK_TESTS := $(addprefix tests/sdk/test_,client.py command.py round_trip.py)
# The extra that the GPU targets install: cuda12 or cuda13. It has an environment of its own, since
# PyTorch brings CUDA 13 into the main one.
CUDA ?= cuda12
GPU := .venv-$(CUDA)
REPORT ?= gpu-report.md
# A clone of spcl/npbench.
NPBENCH ?= ../npbench
# A clone of the array API standard's test suite.
SUITE ?= ../array-api-tests
# The module of ndwire that it tests: array_api or numpy.
NAMESPACE ?= array_api

.PHONY: demo serve test test-all test-release test-conda test-conformance test-system test-install
.PHONY: test-cuda test-clients test-docstrings test-networks test-npbench test-onnx
.PHONY: stress up down bench check-gpu test-gpu bench-gpu lint protos check-protos docs pins clean

demo: $(VENV)/.base
	$(BIN)/python examples/demo.py

serve: $(VENV)/.base
	$(BIN)/ndwire serve $(ARGS)

test: $(VENV)/.test
	$(PYTEST) $(ARGS)

# This adds the slow tests, and those that download a model or need PyTorch.
test-all: $(VENV)/.test $(VENV)/.torch
	$(PYTEST) -m 'not system and not release and not stress and not nvrtc and not clients' $(ARGS)

test-release: $(VENV)/.test $(VENV)/.lint
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -m release tests/release $(ARGS)

# conda's Python lacks some system calls that other builds have, and its newest is ahead of theirs.
test-conda:
	test -d $(CONDA) || micromamba create --quiet --yes --prefix $(CURDIR)/$(CONDA) \
		--override-channels --channel conda-forge python
	$(MAKE) test PYTHON=$(CONDA)/bin/python VENV=.venv-conda \
		ARGS='$(or $(ARGS),-q tests/test_examples.py tests/server/test_lanes.py $(CONDA_SDK_TESTS))'

# FAKE_CUPY_SOURCES may name a folder that an earlier run of the tests has filled.
test-cuda: $(VENV)/.test $(NVRTC)/.ready
ifeq ($(FAKE_CUPY_SOURCES),)
	rm -rf $(NVRTC)/sources && mkdir $(NVRTC)/sources
	FAKE_CUPY_SOURCES=$(abspath $(NVRTC))/sources $(PYTEST) -q tests/cuda tests/loops tests/ops \
		-k 'cuda or gpu'
endif
	FAKE_CUPY_SOURCES=$(or $(FAKE_CUPY_SOURCES),$(NVRTC)/sources) \
		$(BIN)/pytest -m nvrtc tests/cuda/test_real_cupy.py $(ARGS)

test-clients: $(VENV)/.test $(CLIENTS)/.ready
	$(BIN)/pytest -m clients tests/inference/test_stock_clients.py $(ARGS)

test-conformance: $(VENV)/.conformance
	$(BIN)/python scripts/check_conformance.py $(SUITE) --namespace $(NAMESPACE) $(ARGS)

test-docstrings: $(VENV)/.base
	OPENBLAS_NUM_THREADS=1 $(BIN)/python scripts/check_docstrings.py $(ARGS)

test-onnx: $(VENV)/.base
	OPENBLAS_NUM_THREADS=1 $(BIN)/python scripts/check_onnx.py $(ARGS)

test-networks: $(VENV)/.test $(VENV)/.torch
	$(PYTEST) -m torch tests/models/test_onnx_networks.py $(ARGS)

test-npbench: $(VENV)/.base
	$(BIN)/python -u benchmarks/check_npbench.py $(NPBENCH) $(ARGS)

# `scripts/install_system_tools.sh` installs the programs that these need.
test-system: $(VENV)/.test $(VENV)/.system
	$(BIN)/pytest -m system --numprocesses 2 --dist loadfile tests/system $(ARGS)

stress: $(VENV)/.test
	$(BIN)/pytest -m stress --capture=no --quiet tests/stress $(ARGS)

up:
	$(PYTHON) docker/up.py $(PROFILE)

down:
	$(PYTHON) docker/up.py --down

test-install: $(VENV)/.lint
	$(BIN)/python scripts/check_resolution.py
	$(BIN)/python scripts/check_install.py

bench: $(VENV)/.bench
	NPBENCH=$(NPBENCH) $(BIN)/python benchmarks/run.py $(ARGS)

# It installs only if $(PYTHON) lacks a package, and there is a GPU, since that is gigabytes.
check-gpu:
	@if $(PYTHON) scripts/check_gpu.py --has-packages; then python=$(PYTHON); \
	elif nvidia-smi --list-gpus 2>/dev/null | grep -q GPU; then \
		make $(GPU)/.ready || exit; python=$(GPU)/bin/python; \
	else echo 'There is no NVIDIA GPU here, so nothing was run.'; exit 1; fi; \
	$$python scripts/check_gpu.py --report '$(REPORT)' $(PARTS)

test-gpu: $(GPU)/.ready
	$(GPU)/bin/pytest --gpu tests/ops $(ARGS)

bench-gpu:
	@$(MAKE) --no-print-directory check-gpu PARTS='resident placement'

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

# $(call generate_inference,FOLDER) writes FOLDER/inference, with a descriptor pool of its own.
INFERENCE := server/ndwire_server/rpc/inference
generate_inference = $(GENERATOR)/bin/python -m grpc_tools.protoc --proto_path=protos \
	--plugin=protoc-gen-mypy=$(GENERATOR)/bin/protoc-gen-mypy \
	--python_out=$(1) --mypy_out=quiet:$(1) protos/inference/inference.proto && \
	sed -i.old 's/_descriptor_pool.Default()/_descriptor_pool.DescriptorPool()/' \
		$(1)/inference/inference_pb2.py && rm $(1)/inference/inference_pb2.py.old

protos: $(GENERATOR)/.ready
	rm -f client/ndwire/v1/*_pb2*
	$(call generate,client)
	$(call generate_inference,$(dir $(INFERENCE)))

check-protos: $(GENERATOR)/.ready
	rm -rf $(GENERATOR)/fresh && mkdir $(GENERATOR)/fresh
	@$(call generate,$(GENERATOR)/fresh)
	@$(call generate_inference,$(GENERATOR)/fresh)
	@diff -r -x __init__.py -x __pycache__ $(GENERATOR)/fresh/ndwire/v1 client/ndwire/v1 && \
		diff --to-file=$(INFERENCE) $(GENERATOR)/fresh/inference/* || \
		{ echo 'The generated code is stale: run `make protos`.'; exit 1; }

docs: $(VENV)/.base
	$(BIN)/python scripts/write_reference.py docs

# NVIDIA's libraries are left to CuPy and PyTorch, which need different versions of them.
compile = $(BIN)/uv pip compile --quiet --universal --no-header --no-annotate --python-version 3.11 \
	--prerelease disallow pyproject.toml
pins: $(VENV)/.lint
	$(compile) --extra cluster --extra jit --extra onnx --extra tracing --extra cuda13 \
		$(addprefix --group ,test system conformance bench lint) > $(VENV)/pins
	$(compile) --extra cuda12 | grep '^cupy' >> $(VENV)/pins
	grep -vE '^(cuda|nvidia)-' $(VENV)/pins | LC_ALL=C sort > constraints.txt

clean:
	rm -rf $(VENV) $(VENV)-* $(CONDA) dist

# pip reads dependency groups from version 25.1.
$(VENV)/pyvenv.cfg $(GENERATOR)/pyvenv.cfg $(NVRTC)/pyvenv.cfg $(GPU)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and \
		sys.exit("ndwire needs Python 3.11 or later: try `make PYTHON=python3.11 ...`")'
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet 'pip>=25.1'

$(VENV)/.base: pyproject.toml constraints.txt | $(VENV)/pyvenv.cfg
	$(INSTALL) --editable '.[jit,onnx,storage,tracing]'
	@touch $@

$(addprefix $(VENV)/.,test system torch conformance lint bench): $(VENV)/.%: $(VENV)/.base
	$(INSTALL) --group $*
	@touch $@

# PyTorch is a peer in the benchmark, but cannot be installed beside CUDA 12.
$(GPU)/.ready: pyproject.toml constraints.txt | $(GPU)/pyvenv.cfg
	$(GPU)/bin/python $(PIP_INSTALL) --editable '.[$(CUDA)]' --group op-tests \
		$(if $(filter cuda13,$(CUDA)),--group torch)
	@touch $@

$(NVRTC)/.ready: pyproject.toml constraints.txt | $(NVRTC)/pyvenv.cfg
	$(NVRTC)/bin/python $(PIP_INSTALL) --group nvrtc
	@touch $@

# uv installs their 80 packages in a fraction of pip's time.
$(CLIENTS)/.ready: pyproject.toml | $(VENV)/.lint
	$(BIN)/uv venv --quiet --allow-existing --no-project --python $(BIN)/python $(CLIENTS)
	$(BIN)/uv pip install --quiet --python $(CLIENTS) --group clients
	@touch $@

$(GENERATOR)/.ready: pyproject.toml | $(GENERATOR)/pyvenv.cfg
	$(GENERATOR)/bin/python -m pip install --quiet --group protos
	@touch $@

.DELETE_ON_ERROR:
