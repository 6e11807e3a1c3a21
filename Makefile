PYTHON ?= python3
VENV ?= .venv
# With `CONSTRAINTS=/dev/null` and a new VENV, pip takes the newest versions that pyproject.toml allows.
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: install demo test test-sweep test-gpu lint bench bench-quality generate images push test-cluster test-night

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint $(CONSTRAINTS) --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/lessjob run jobs/demo.yaml

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses=3 --dist=worksteal $(ARGS)

# The tests that go through many architectures, faults or inputs.
test-sweep: $(INSTALLED) $(VENV)/kernels
	$(BIN)/pytest -m 'sweep and not cluster' --numprocesses=2 --dist=worksteal $(ARGS)

# Linear attention's kernels, for Triton's interpreter. On the usual path they would slow every test's imports.
$(VENV)/kernels: images/cuda-constraints.txt | $(INSTALLED)
	rm -rf $@
	$(BIN)/pip install --quiet --no-deps --target $@ --constraint $< einops fla-core flash-linear-attention triton

# On a machine with a GPU. It downloads no model.
test-gpu: $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --constraint images/cuda-constraints.txt -e '.[cuda]'
	$(BIN)/python -c 'import torch; torch.cuda.init()'
	$(BIN)/pytest -m gpu -rP --show-capture=stdout $(ARGS)
	$(BIN)/python -m benchmarks.gradients

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# See docs/performance.md. bergson, the peer that is timed, gets an environment of its own.
bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.gradients $(ARGS)

# See docs/quality.md. Name the data folders in ARGS.
bench-quality: $(INSTALLED)
	$(BIN)/python -m benchmarks.quality $(ARGS)

# The stages' charts and image targets, and the configuration page, from the job models and the stages.
generate: $(INSTALLED)
	$(BIN)/python -m lessjob.generate

# See docs/kubernetes.md. BUILDER is anything with Docker's `build` and `push`.
BUILDER ?= docker
VARIANT ?= cuda
TAG ?= $(shell sed -n 's/^__version__ = "\(.*\)"/\1/p' lessjob/__init__.py)
targets = $(shell sed -n 's/^FROM lessjob-$1 AS //p' images/Dockerfile)
MODEL_IMAGES := $(call targets,model)
IMAGES ?= $(call targets,[a-z]*) curate controller
registry = $(or $(REGISTRY),$(error Name a registry, as in `make push REGISTRY=registry.example.com/team`))
image = $(registry)/lessjob-$1:$(TAG)$(if $(filter $1,$(MODEL_IMAGES)),$(if $(filter cpu,$(VARIANT)),-cpu))

images: $(IMAGES:%=image-%)

push: $(IMAGES:%=push-%)

image-%:
	$(BUILDER) build --file images/Dockerfile --target $* --tag $(call image,$*) \
		--build-arg VARIANT=$(VARIANT) --build-arg TORCH_CPU_INDEX=$(TORCH_CPU_INDEX) $(BUILD_ARGS) .

push-%: image-%
	$(BUILDER) push $(call image,$*)

# Uses the cluster and the bucket in the environment: see docs/kubernetes.md.
test-cluster: $(INSTALLED)
	$(BIN)/pytest -m 'cluster and not sweep' --numprocesses=2 --dist=worksteal --timeout=1200 tests/cluster $(ARGS)

# The same, for outages at their real length. These mostly sleep.
test-night: $(INSTALLED)
	$(BIN)/pytest -m 'cluster and sweep' --numprocesses=4 --timeout=1800 tests/cluster $(ARGS)
