PYTHON ?= python3
UV := .tools/bin/uv
CORE := .venv/bin
VLLM := .venv-vllm/bin

# Trust the same certificates as pip does.
export UV_SYSTEM_CERTS ?= 1
# Without bytecode files, every engine start spends 20 s compiling its imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-core test-vllm lint bench .venv .venv-vllm

demo: .venv-vllm
	$(VLLM)/moe-autotune demo

test: test-core test-vllm

test-core: .venv
	$(CORE)/pytest -n 2 tests/core

test-vllm: .venv-vllm
	UV=$(abspath $(UV)) $(VLLM)/pytest -n 2 --dist loadgroup tests/engine
	$(VLLM)/pytest tests/compiler

lint: .venv
	$(CORE)/ruff check .
	$(CORE)/ruff format --check .
	$(CORE)/mypy

bench: .venv-vllm
	$(VLLM)/python benchmarks/overhead.py
	$(VLLM)/python benchmarks/promotion.py
	$(VLLM)/python benchmarks/pruning.py

.venv: .venv/installed
.venv-vllm: .venv-vllm/installed

$(UV):
	$(PYTHON) -m pip install --quiet --target .tools uv==0.13.15

.venv/installed: requirements/dev.txt
.venv-vllm/installed: requirements/vllm.txt requirements/dev.txt
.venv/installed .venv-vllm/installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $$($(PYTHON) -c 'import sys; print(sys.executable)') $(@D)
	$(UV) pip install --quiet --python $(@D) $(addprefix -r ,$(filter %.txt,$^)) -e .
	touch $@
