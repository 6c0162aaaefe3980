PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench fuzz fixtures schemas

demo: .venv/.installed
	scripts/system-packages.sh hwloc
	@PATH="$(CURDIR)/$(BIN):$$PATH" examples/demo.sh

test: lint
	scripts/system-packages.sh hwloc cc slurm
	$(BIN)/python -m compileall -q rverify rspec topology plugins  # the tests start thousands of processes
	$(BIN)/pytest $(PYTEST_FLAGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p rverify
	$(BIN)/lint-imports

bench: .venv/.installed
	scripts/system-packages.sh hwloc
	$(if $(TRACES),RVERIFY_TRACES="$(TRACES)") $(BIN)/python -m benchmarks $(SUITES)

fuzz: .venv/.installed
	$(BIN)/python tests/fuzzer.py 20000 $$(date +%s)

fixtures: .venv/.installed
	for xml in fixtures/*.xml; do $(BIN)/rverify synth "$$(basename $$xml .xml)" -o "$$xml"; done

schemas: .venv/.installed
	$(BIN)/python -c 'from rverify.formats.schemas import write_schema_files; write_schema_files()'

$(BIN)/pip:
	$(PYTHON) -c 'import ensurepip' || scripts/system-packages.sh venv
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=21.3'

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/.installed
