PYTHON ?= python$(file < .python-version)
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)

NATIVE_SOURCES = $(shell git ls-files '*.h' '*.cuh' '*.cpp' '*.cu')
# The install compiles nothing. `build` does, in this environment, so that torch is installed once.
INSTALL = AATMATCH_KERNELS=0 $(VENV)/bin/pip install --quiet --only-binary=:all: --no-build-isolation --editable

.PHONY: demo test lint format bench check-install check-floors gpu-kit build

demo: build
	$(VENV)/bin/aatmatch train digits

test: $(VENV)/.dev build
	$(VENV)/bin/pytest $(TEST_OPTIONS)

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/clang-format --dry-run --Werror $(NATIVE_SOURCES)

format: $(VENV)/.dev
	$(VENV)/bin/ruff format .
	$(VENV)/bin/clang-format -i $(NATIVE_SOURCES)

bench: $(VENV)/.dev build
	$(VENV)/bin/pytest bench

check-install: $(VENV)/.dev
	bash scripts/check_install.sh

check-floors:
	bash scripts/check_floors.sh

# For a node with this Python, which lacks the WHEELS and has the packages that are PRESENT.
NODE_PYTHON ?= 3.12
WHEELS ?= pydantic tomli-w platformdirs imagecodecs netpbmfile pillow-heif
PRESENT ?= torch torchvision numpy pillow
gpu-kit: export AATMATCH_CUDA = 1
gpu-kit: build
	$(VENV)/bin/python scripts/gpu_kit.py --python $(NODE_PYTHON) --wheels $(WHEELS) --present $(PRESENT)

build: $(VENV)/.base
	$(VENV)/bin/python setup.py --quiet build_ext --inplace

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -c "import tomllib; print(*tomllib.load(open('$<', 'rb'))['build-system']['requires'], sep='\n')" \
		| $(VENV)/bin/pip install --quiet --requirement /dev/stdin
	$(INSTALL) .
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(INSTALL) ".[dev]"
	touch $@
