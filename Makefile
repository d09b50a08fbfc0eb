PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --constraint constraints.txt $(PIP_FLAGS)
OLDEST_TRITON := 3.6.0
PACKAGE ?= --editable .
RECOMMENDERS ?= $(VENV)/recommenders

# Lets the environment of a rule's target import whatever it lacks from $(VENV).
SHARE_PACKAGES = $(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
	> "$$(echo $(@D)/lib/*/site-packages)/rest.pth"

.PHONY: demo lesson test test-slow test-all test-newest test-recommenders oldest-triton floors mutations gpu lint format docs names install

demo: install
	$(BIN)/fewmax demo --out build/demo --overwrite
	@printf '  # see how it works, in five pictures (docs/lesson.md)\n  make lesson\n'

lesson: $(VENV)/.plots
	$(BIN)/python docs/lesson/run.py build/lesson

# Two workers share the cores, so a waiting thread must not spin.
test: MARKS := not slow
test-slow: MARKS := slow
test test-slow test-all: $(VENV)/.dev
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2 -m '$(MARKS)'

# The library's tests on the torch of constraints-newest.txt, with its Triton. That takes 6 GB, since
# PyPI's torch brings CUDA.
test-newest: $(VENV)/newest/.installed
	OMP_WAIT_POLICY=passive $(VENV)/newest/bin/python -m pytest -q -n 2 -m 'not commands'

# It holds only torch, and takes the rest from $(VENV). uv unpacks it several times as fast as pip.
$(VENV)/newest/.installed: constraints-newest.txt $(VENV)/.dev
	$(PIP) uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --no-cache --python $(@D) --constraint $< torch
	$(SHARE_PACKAGES)
	@touch $@

# The recipes for RecTools and RePlay. Each pins older packages, so each has its own environment.
test-recommenders: $(RECOMMENDERS)/rectools/.installed $(RECOMMENDERS)/replay/.installed
	$(RECOMMENDERS)/rectools/bin/python -m pytest -q tests/docs/test_recommender_recipes.py -k rectools
	$(RECOMMENDERS)/replay/bin/python -m pytest -q tests/docs/test_recommender_recipes.py -k replay

$(RECOMMENDERS)/rectools/.installed: RELEASE := rectools[torch]==0.19.0
$(RECOMMENDERS)/replay/.installed: RELEASE := replay-rec==0.22.0
$(RECOMMENDERS)/%/.installed: $(VENV)/.dev
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(SHARE_PACKAGES)
	$(@D)/bin/python -m pip install --quiet --no-compile --no-warn-conflicts '$(RELEASE)'
	@touch $@

# The other tests compile the kernels with the newest Triton.
oldest-triton: $(VENV)/.dev
	$(PIP) --no-deps --upgrade --target $(VENV)/oldest-triton triton==$(OLDEST_TRITON)
	PYTHONPATH=$(abspath $(VENV))/oldest-triton $(BIN)/pytest -q tests/gpu/test_gpu_build.py

floors: $(VENV)/.dev
	$(BIN)/python tools/check_floors.py

mutations: $(VENV)/.dev
	$(BIN)/python tools/mutate.py

# It installs nothing: PYTHON brings the machine's own torch and Triton. PARTS="tests-1 shared"
# chooses parts. Add WIKITEXT="wiki.train.tokens wiki.valid.tokens" to train the language models
# too, and VECTORS="text.txt set..." for word vectors.
gpu:
	$(PYTHON) benchmarks/gpu_all.py build/gpu $(if $(PARTS),--only $(PARTS)) \
		$(if $(WIKITEXT),--wikitext $(WIKITEXT)) $(if $(VECTORS),--vectors $(VECTORS))

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# Search needs a server: python3 -m http.server --directory build/site
docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

names: $(VENV)/.dev
	$(BIN)/python tools/manual.py

install: $(VENV)/.installed

$(VENV)/.dev: EXTRAS := [dev]
$(VENV)/.plots: EXTRAS := [plots]
$(VENV)/.docs: EXTRAS := [docs]
$(VENV)/.installed $(VENV)/.plots $(VENV)/.docs $(VENV)/.dev: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"fewmax needs Python 3.11 or later: run make with PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP) $(PACKAGE)'$(EXTRAS)'
	@touch $(VENV)/.installed $@
