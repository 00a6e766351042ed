#!/bin/sh
# Sets up a virtual environment (.venv, or $VENV), then runs ruff, mypy and the tests.
set -eu
cd "$(dirname "$0")/.."
venv=${VENV:-.venv}
python3 -m venv "$venv"
"$venv/bin/pip" install --quiet --editable ".[test,emulation]"
"$venv/bin/ruff" check .
"$venv/bin/ruff" format --check .
"$venv/bin/mypy"
"$venv/bin/pytest" --quiet --numprocesses auto "$@"
