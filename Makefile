PYTHON ?= python3
ENGINE ?= vllm
export MODEL ?= benchmarks/models/qwen3-30b-a3b
UV := .tools/bin/uv
# SGLang's newest release cannot be installed with its CUDA kernels, so this has the one before.
CUDA_ENVIRONMENT = .venv-$(ENGINE:sglang=sglang-cuda)
CORE := .venv/bin
ENVIRONMENTS := .venv .venv-vllm .venv-sglang .venv-sglang-cuda .venv-vllm-oldest \
	.venv-sglang-oldest .venv-aiconfigurator

# Trust the same certificates as pip does.
export UV_SYSTEM_CERTS ?= 1
# Without bytecode files, every engine start spends 20 s compiling its imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo demo-oldest test test-core test-tools test-triton test-vllm test-sglang lint bench stress
.PHONY: bench-start check test-dry test-full test-gpu test-latest
.PHONY: chromium prometheus $(ENVIRONMENTS)

demo: .venv-$(ENGINE)
	$</bin/moe-autotune demo --engine $(ENGINE)

demo-oldest: .venv-vllm-oldest .venv-sglang-oldest
	.venv-vllm-oldest/bin/moe-autotune demo --engine vllm --out moe-autotune-demo/vllm-oldest
	.venv-sglang-oldest/bin/moe-autotune demo --engine sglang --out moe-autotune-demo/sglang-oldest

check: lint test-core

test: test-core test-tools test-triton test-vllm test-sglang test-dry

test-full: test demo-oldest prometheus
	$(MAKE) test-vllm test-sglang test-dry MARKED=full

# The tests that are marked `full` are slow variations, which only `test-full` runs.
MARKED = not full
test-dry: .venv-vllm .venv-sglang-cuda
	TEST_ENGINE=vllm .venv-vllm/bin/python -m tests.dry pytest tests/dry -m "$(MARKED)"
	TEST_ENGINE=sglang .venv-sglang-cuda/bin/python -m tests.dry pytest tests/dry -m "$(MARKED)"

# These environments are made anew each time, from the pinned lists without their versions.
test-latest: test-latest-vllm test-latest-sglang

test-latest-%: | $(UV)
	$(UV) venv --quiet --clear --python $(PYTHON_PATH) .venv-$*-latest
	sed -e 's/==.*//' -e '/^-r/d' requirements/$*.txt | $(LATEST) -r - -r requirements/tools.txt -e .
	$(if $(filter sglang,$*),$(LATEST) --no-deps sglang)
	$(UV) pip list --quiet --python .venv-$*-latest | grep -E '^($*|triton|torch) '
	TEST_ENGINE=$* .venv-$*-latest/bin/pytest -n 2 $(TABLE_TESTS)
	$(if $(filter vllm,$*),TEST_ENGINE=vllm .venv-vllm-latest/bin/python -m tests.dry pytest tests/dry/test_default_backends.py)
	.venv-$*-latest/bin/moe-autotune demo --engine $* --out $$(mktemp -d)

LATEST = $(UV) pip install --quiet --refresh --python .venv-$*-latest
TABLE_TESTS = $(addprefix tests/engine/test_,lists.py fixed_backend.py bundled_files.py plan_layers.py)

test-gpu: $(CUDA_ENVIRONMENT)
	TEST_ENGINE=$(ENGINE) $</bin/pytest -rA tests/gpu

test-core: .venv
	$(CORE)/pytest -n 2 tests/core

# Our kernels must compile well on the oldest Triton too, on which they were timed.
test-triton: .venv
	$(UV) pip install --quiet --python .venv --no-deps --target .venv-triton-oldest triton==3.6.0
	PYTHONPATH=.venv-triton-oldest $(CORE)/pytest --noconftest tests/compiler/test_own_kernels.py

test-tools: .venv .venv-aiconfigurator chromium
	$(CORE)/pytest -n 2 tests/tools

# The report's tests open it. Installing it takes apt and root.
chromium:
	@command -v chromium || command -v chromium-browser \
		|| { apt-get update -qq && apt-get install -y -qq --no-install-recommends chromium >/dev/null; } \
		|| { echo "install Chromium, in which the tests open the report"; exit 1; }

prometheus:
	@command -v prometheus \
		|| { apt-get update -qq && apt-get install -y -qq --no-install-recommends prometheus >/dev/null; } \
		|| { echo "install Prometheus, which the tests point at a server"; exit 1; }

test-vllm test-sglang: test-%: .venv-%
	TEST_ENGINE=$* UV=$(abspath $(UV)) $</bin/pytest -n 2 --dist loadgroup tests/engine -m "$(MARKED)"
	$(if $(filter not,$(MARKED)),TEST_ENGINE=$* $</bin/pytest tests/compiler)

stress: .venv
	STRESS=1 $(CORE)/pytest tests/core/test_stress.py tests/core/test_spool.py
	$(CORE)/python benchmarks/fleet.py
	$(CORE)/python benchmarks/cache_size.py
	$(CORE)/python benchmarks/stall.py
	$(CORE)/python benchmarks/show.py

lint: .venv
	$(CORE)/ruff check .
	$(CORE)/ruff format --check .
	$(CORE)/mypy

bench: .venv-vllm .venv-sglang-cuda
	$</bin/python benchmarks/overhead.py
	$</bin/python benchmarks/tables.py
	$</bin/python benchmarks/promotion.py
	$</bin/python benchmarks/pruning.py

bench-start: $(CUDA_ENVIRONMENT)
	@$</bin/python benchmarks/start.py $(ENGINE) "$$MODEL" $(ARGS)

$(ENVIRONMENTS): %: %/installed

$(UV):
	$(PYTHON) -m pip install --quiet --target .tools uv==0.13.15

PYTHON_PATH = $$($(PYTHON) -c 'import sys; print(sys.executable)')
OURS = -e .
INSTALL = $(UV) pip install --quiet --python $(@D)
define CREATE
	$(UV) venv --quiet --allow-existing --python $(PYTHON_PATH) $(@D)
	$(INSTALL) $(PRERELEASES) -r $< $(OURS)
	$(AFTERWARDS)
	touch $@
endef

.venv-sglang/installed: AFTERWARDS = $(INSTALL) --no-deps sglang==1.0.1
.venv-aiconfigurator/installed: OURS =
.venv-sglang-cuda/installed .venv-sglang-oldest/installed: PRERELEASES = --prerelease allow

.venv/installed: requirements/dev.txt requirements/tools.txt pyproject.toml | $(UV)
	$(CREATE)

.venv-%/installed: requirements/%.txt requirements/tools.txt pyproject.toml | $(UV)
	$(CREATE)
