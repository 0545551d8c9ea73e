#!/bin/bash
# Installs sigmatune in empty environments, from a wheel built from the sdist and from a git URL,
# and has each calibrate the demo and write its report: install.sh [PYTHON]
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd) python=${1:-python3}
temporary_directory=$(mktemp -d) && trap 'rm -rf "$temporary_directory"' EXIT && cd "$temporary_directory"

"$python" -m venv tools && tools/bin/pip install --quiet build
tools/bin/python -m build --outdir dist "$checkout" >/dev/null
for source in "$temporary_directory"/dist/*.whl "git+file://$checkout"; do
    cd "$(mktemp -d -p "$temporary_directory")" && "$python" -m venv env
    env/bin/pip install --quiet "$source"
    env/bin/sigmatune init held-suarez-demo demo
    env/bin/sigmatune run demo --out demo/campaign 2>/dev/null
    test -s "$(env/bin/sigmatune report demo/campaign)" && echo "ok: ${source##*/}"
done
