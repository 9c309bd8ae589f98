PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
PEERS := .venv-peers/.installed
# gensim, a benchmark peer, has no wheel for Python 3.14 or later.
GENSIM_PYTHON ?= python3.13
GENSIM := .venv-gensim/.installed

.PHONY: install demo test lint format docs notebook bench quality

demo: $(READY)
	$(BIN)/shapeprobe demo --out out/demo

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff check --fix --exit-zero --quiet .
	$(BIN)/ruff format .

docs: $(READY)
	rm -rf site
	$(BIN)/sphinx-build --quiet --fail-on-warning docs site

notebook: $(READY)
	$(BIN)/jupytext --to ipynb --update docs/tutorial.md

install: $(READY)

bench: $(READY) $(PEERS) $(GENSIM)
	$(BIN)/python bench/all.py

quality: $(READY) $(PEERS)
	$(BIN)/python bench/parity.py
	$(BIN)/python bench/placements.py
	$(BIN)/python bench/real_calibration.py named --seed 101 --repeats 2
	$(BIN)/python bench/real_calibration.py plain --seed 102 --repeats 5
	$(BIN)/python bench/real_calibration.py strengths --seed 103 --ground roberta --ground smollm-wide --ground pythia
	$(BIN)/python bench/real_calibration.py sensitivity --seed 104
	$(BIN)/python bench/real_calibration.py tasks --seed 107
	$(BIN)/python bench/calibration.py --seed 11 --repeats 8
	$(BIN)/python bench/geometry.py
	$(BIN)/python bench/geometry_real.py
	$(BIN)/python bench/use.py
	$(BIN)/python bench/confounds.py --seed 201 --cases 200
	$(BIN)/python bench/confounded_use.py built
	$(BIN)/python bench/confounded_use.py real
	$(BIN)/python bench/serial_correlation.py --seed 5001
	$(BIN)/python bench/discover_calibration.py
	$(BIN)/python bench/sculpt.py
	$(BIN)/python bench/monitors.py accuracy
	$(BIN)/python bench/causalgym.py --unsampled

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --only-binary :all: --constraint constraints.txt --editable '.[dev]'
	touch $@

$(PEERS): bench/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --only-binary :all: --no-binary transformers-stream-generator \
		--requirement bench/peers.txt
	@# smds asks for a dashboard's libraries, which its search does not need.
	.venv-peers/bin/pip install --quiet --no-deps --ignore-requires-python smds==1.6.6
	touch $@

$(GENSIM): bench/gensim.txt
	$(GENSIM_PYTHON) -m venv .venv-gensim
	.venv-gensim/bin/pip install --quiet --only-binary :all: --requirement bench/gensim.txt
	touch $@
