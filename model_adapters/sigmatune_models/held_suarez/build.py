"""Compile the core on first use, into a cache keyed by source, toolchain and processor."""

import hashlib
import platform
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from cmake import CMAKE_BIN_DIR

from sigmatune.model import InputError, Toolchain, get_resource_path
from sigmatune_models.locking import create_once

PRECISIONS = ("single", "double")
_INSTALLATION_HINT = (
    "On a cluster, load them with `modules` in the site file. Elsewhere, run "
    "`conda install -c conda-forge gfortran openmpi netcdf-fortran make` or "
    "`sudo apt install gfortran libopenmpi-dev libnetcdff-dev make`."
)


def install_core(toolchain: Toolchain) -> Path:
    """Build both precisions with `toolchain`, and return the directory of this source's builds."""
    digest = hashlib.sha256(shlex.join(toolchain.flags).encode())
    for program in (toolchain.compiler, "nf-config", "make"):
        digest.update(_identify_program(program, toolchain).encode())
    for path in sorted(get_resource_path("fortran").rglob("*")):
        if path.is_file():
            digest.update(path.read_bytes())
    build_directory = toolchain.cache / f"held-suarez-{digest.hexdigest()[:16]}"
    with ThreadPoolExecutor() as executor:
        build_precision = partial(ensure_executable, build_directory, toolchain=toolchain)
        list(executor.map(build_precision, PRECISIONS))
    return build_directory


def ensure_executable(build_directory: Path, precision: str, toolchain: Toolchain) -> Path:
    """Return the executable for `precision` in `build_directory`, compiling it if it is missing.

    Unless `toolchain` has its own flags, the build is specific to this processor, so a compute
    node that differs from the login node compiles its own.
    """
    target = "any" if toolchain.flags else _hash_instruction_set()
    executable = build_directory / f"{precision}-{target}"
    create_once(executable, lambda: _compile_core(executable, precision, toolchain))
    return executable


def _compile_core(executable: Path, precision: str, toolchain: Toolchain) -> None:
    """Compile the core in `precision` with `toolchain`, and move it atomically to `executable`."""
    cmake = str(Path(CMAKE_BIN_DIR, "cmake"))
    environment = {**toolchain.environment, "FC": toolchain.compiler}
    options = [f"-DPRECISION={precision}", f"-DCORE_FLAGS={shlex.join(toolchain.flags)}"]
    log_path = executable.with_suffix(".log")
    with tempfile.TemporaryDirectory() as directory, log_path.open("w") as log:
        source = shutil.copytree(get_resource_path("fortran"), Path(directory, "source"))
        for arguments in (["-S", str(source), "-B", ".", *options], ["--build", "."]):
            process = subprocess.run(
                [cmake, *arguments], cwd=directory, env=environment, stdout=log, stderr=log
            )
            if process.returncode:
                lines = log_path.read_text(errors="replace").splitlines()
                first_error = next((line.strip() for line in lines if "error" in line.lower()), "")
                raise InputError(
                    f"The Held-Suarez core did not build with {toolchain.compiler}: {first_error} "
                    f"The full output is in {log_path}."
                )
        temporary_path = executable.with_suffix(f".{Path(directory).name}")
        shutil.copy(Path(directory, "held_suarez"), temporary_path)
        temporary_path.replace(executable)


def _identify_program(program: str, toolchain: Toolchain) -> str:
    """Return the path and `--version` output of `program` in the environment of `toolchain`."""
    path = shutil.which(program, path=toolchain.environment.get("PATH"))
    if path:
        process = subprocess.run(
            [path, "--version"], env=toolchain.environment, capture_output=True, text=True
        )
        if process.returncode == 0:
            return path + process.stdout
    raise InputError(
        "The Held-Suarez core needs a Fortran compiler with MPI, NetCDF-Fortran and make, but "
        f"{program} {'does not run' if path else 'is not on PATH'}. {_INSTALLATION_HINT}"
    )


@cache
def _hash_instruction_set() -> str:
    """Return a digest of this processor's instruction set, which the default flags target."""
    features = platform.machine()
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        features += next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return hashlib.sha256(features.encode()).hexdigest()[:8]
