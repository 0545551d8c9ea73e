RUN = . .venv/bin/activate &&

.PHONY: demo test lint setup

demo: setup
	@$(RUN) { test -e demo/experiment.toml || sigmatune init held-suarez-demo demo; }
	@$(RUN) sigmatune run demo --out demo/campaign
	@$(RUN) sigmatune report demo/campaign

test: setup .venv/dev-tools
	$(RUN) pytest -n 6 --dist worksteal

lint: setup .venv/dev-tools
	$(RUN) ruff check && ruff format --check && fortitude check && mypy && lint-imports

setup:
	@scripts/setup.sh

.venv/dev-tools: pyproject.toml | setup
	$(RUN) python -m pip install --quiet --editable ".[dev]"
	@touch $@
