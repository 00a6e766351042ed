#!/bin/sh
# Runs the tests on the newest Python that lazyad supports, with the newest NumPy and SciPy.
# The emulated GPU is left to run.sh.
# It needs micromamba, and installs into a temporary folder, or into $VENV.
set -eu
cd "$(dirname "$0")/.."
venv=${VENV:-$(mktemp -d)/python}
[ -n "${VENV:-}" ] || trap 'rm -rf "$(dirname "$venv")"' EXIT
[ -d "$venv" ] || timeout 600 micromamba create -q -y -p "$venv" -c conda-forge python=3.14 pip
timeout 900 "$venv/bin/python" -m pip install --quiet --upgrade numpy scipy --editable ".[test]"
timeout 2400 "$venv/bin/python" -m pytest --quiet --numprocesses auto "$@"
