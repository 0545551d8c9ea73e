#!/bin/bash
# Creates .venv with sigmatune in it, and installs a Fortran toolchain if PATH has none.
set -euo pipefail
cd "$(dirname "$0")/.."

has_toolchain() { mpifort --version && nf-config --version && command -v mpiexec; } &>/dev/null

install_with_apt() {
    local sudo=()
    [ "$(id -u)" = 0 ] || sudo=(sudo)
    "${sudo[@]}" apt-get update -qq
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@"
}

find_conda() { command -v micromamba || command -v mamba || command -v conda; }

install_with_conda() {
    local prefix=$1
    shift
    "$(find_conda)" create --yes --quiet --prefix "$PWD/$prefix" --override-channels \
        --channel conda-forge "$@" >&2
}

is_supported_python() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 15))' &>/dev/null; }

# Prints the interpreter named by $PYTHON, or else the first supported one that it finds or installs.
find_python() {
    local candidate candidates=(python3.15 python3 python .python/bin/python)
    [ -z "${PYTHON:-}" ] || candidates=("$PYTHON")
    for candidate in "${candidates[@]}"; do
        if is_supported_python "$candidate"; then
            echo "$candidate"
            return
        fi
    done
    if [ -z "${PYTHON:-}" ] && find_conda >/dev/null; then
        echo "Installing Python 3.15 from conda-forge in .python" >&2
        install_with_conda .python python=3.15 pip && echo .python/bin/python
        return
    fi
    echo "sigmatune requires Python 3.15 or later, and none of these is: ${candidates[*]}." \
        "Load or install it (for example with 'uv python install 3.15'), or install micromamba," \
        "and run make again. 'make PYTHON=/path/to/python3.15' names an interpreter." >&2
    return 2
}

if [ -e .venv ] && ! is_supported_python .venv/bin/python; then
    echo ".venv has a Python older than 3.15. Delete it and run make again." >&2
    exit 2
fi

if [ ! -e .venv/installed ] || [ pyproject.toml -nt .venv/installed ]; then
    python=$(find_python)
    "$python" -c 'import ensurepip' 2>/dev/null || install_with_apt python3.15-venv
    echo "Installing sigmatune in .venv"
    "$python" -m venv .venv
    .venv/bin/python -m pip install --quiet --editable .
    cat >>.venv/bin/activate <<'ACTIVATE'

if [ -d "$VIRTUAL_ENV/../.toolchain" ]; then
    export PATH="$VIRTUAL_ENV/bin:$VIRTUAL_ENV/../.toolchain/bin:$PATH"
    export MPI4PY_LIBMPI="$VIRTUAL_ENV/../.toolchain/lib"
fi
ACTIVATE
    touch .venv/installed
fi

PATH=$PWD/.toolchain/bin:$PATH
if has_toolchain; then
    exit
elif [ -n "${MODULESHOME:-}" ]; then
    echo "This machine has environment modules, so nothing is installed for you." \
        "Load a Fortran compiler, MPI and NetCDF-Fortran, and try again." >&2
    exit 2
elif find_conda >/dev/null; then
    echo "Installing a Fortran compiler, MPI and NetCDF from conda-forge in .toolchain"
    install_with_conda .toolchain gfortran openmpi netcdf-fortran
elif command -v apt-get >/dev/null; then
    echo "Installing a Fortran compiler, MPI and NetCDF with apt"
    install_with_apt gfortran libopenmpi-dev openmpi-bin libnetcdff-dev
else
    echo "Install a Fortran compiler, MPI and NetCDF-Fortran, or micromamba, and try again." >&2
    exit 2
fi
