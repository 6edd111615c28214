# Every target but test-gpu first makes .venv, and installs again when pyproject.toml changes.
#
#   make lab                          open the course; LAB="--no-browser --port 9000" adds options
#   make test TORCH="torch==2.13.0"   any target, on that torch
#   make lab TORCH_INDEX=URL          torch from another index, such as that of its small CPU build,
#                                     whose URL is at pytorch.org/get-started
#   make lab PYTHON=python3.12        the interpreter that .venv is made from
#   make notebooks ONLY="04 07"       run notebooks on an idle machine, and store their outputs
#   make site                         the static site, in build/site; ONLY="02" records fewer figures
#   make test-answers                 grade every kept answer, and record that
#   make test-hostgpu PARTS="stages"  what test-gpu runs, on a second device in host memory
#   make test-gpu PARTS="one-rank"    installs nothing: it uses PYTHON if given, or else .venv if any

GPU_PYTHON := $(or $(PYTHON),$(wildcard .venv/bin/python),python3)
PYTHON ?= python3
PY := .venv/bin/python
# Ranks spend much of their time waiting for each other, so two tests at a time fit in two cores.
PYTEST := $(PY) -m pytest -n 2 --dist worksteal
# Idle threads of a notebook's own torch would spin on the cores that its ranks need.
NBVAL := OMP_WAIT_POLICY=passive $(PYTEST) --dist loadscope --nbval-lax --nbval-current-env notebooks
HOSTGPU := $(PY) -m tests.hostgpu
# The tests start many interpreters, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
TORCH_RANGE := $(shell grep -o 'torch>=[^"]*' pyproject.toml)

.PHONY: lab test test-quick test-answers test-hostgpu test-gpu notebooks site lint setup chosen-torch

lab: setup
	$(PY) -m dpcourse lab $(LAB)

test: setup
	$(PYTEST) -m "not gpu"
	$(HOSTGPU) -m pytest -n 2 -m "gpu and gpu_in_ci"
	$(NBVAL)

test-quick: setup
	$(PYTEST) -m "not slow and not gpu"

test-answers: setup
	DPCOURSE_TEST_EVERY_ANSWER=1 $(PYTEST) tests/course/grading/test_exercises.py
	$(PY) -m tests.course.grading.graded

test-hostgpu: setup
	$(HOSTGPU) -m tests.gpu.run --out build/hostgpu-report $(PARTS)

test-gpu:
	"$(GPU_PYTHON)" -m tests.gpu.run $(PARTS)

notebooks: setup
	$(PY) -m tests.notebooks.store $(ONLY)

site: setup
	$(PY) -m website $(ONLY)

lint: setup
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	.venv/bin/lint-imports

setup: .venv/.installed

.venv/.installed: pyproject.toml | .venv/bin/pip chosen-torch
	$(PY) -m pip install --editable ".[course,dev,site]"
	@touch $@

# Before the package, which would otherwise bring the default build of torch.
chosen-torch: | .venv/bin/pip
ifneq ($(TORCH)$(TORCH_INDEX),)
	$(PY) -m pip install --quiet "$(or $(TORCH),$(TORCH_RANGE))" \
	  $(if $(TORCH_INDEX),--index-url "$(TORCH_INDEX)")
else
	@[ "$$(uname)" != Linux ] || command -v nvidia-smi >/dev/null || \
	  ls -d .venv/lib/*/site-packages/torch >/dev/null 2>&1 || { \
	  echo "No GPU found, and torch's default build is several GB."; \
	  echo "For the small one, press Ctrl-C and see docs/installing.md."; [ ! -t 0 ] || sleep 10; }
endif

.venv/bin/pip:
	@"$(PYTHON)" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	  { echo "dpcourse needs Python 3.11 or newer. Name one: make lab PYTHON=python3.12"; exit 1; }
	"$(PYTHON)" -m venv .venv
