"""A check that the site's launcher starts N processes as one world of the model's MPI library."""

import ctypes
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

lazy from mpi4py import MPI

lazy from sigmatune._support.atomic_io import write_json
lazy from sigmatune.execution.placement import TaskContext
lazy from sigmatune.execution.shell import build_environment

LOG_FILE, RESULT_FILE = "probe.log", "probe.json"
_TIMEOUT_SECONDS = 120
_WORLD_SIZE_PREFIX = "MPI_COMM_WORLD size:"
_FORTRAN_SOURCE = "program probe\ninteger :: status\ncall MPI_Init(status)\nend program\n"
_MPICH_COMM_WORLD = 0x44000000
"""The handle in the MPICH ABI, which Intel MPI, MVAPICH and Cray MPICH share."""


def run_mpi_probe(context: TaskContext, output_directory: str, model_files: Sequence[str]) -> None:
    """Launch the probe on the ranks of `context`, and record the size of each MPI world.

    The log and the result go to `output_directory`. `model_files` are the model's input files.
    """
    log = Path(output_directory, LOG_FILE)
    library = find_mpi_library(model_files, context.site.compiler, build_environment(context.site))
    argv = [sys.executable, "-P", "-m", __name__, *([library] if library else [])]
    with context.create_process(argv, Path(output_directory), log) as process, context.reservation:
        process.start()
        process.wait(context.stop, inactivity_timeout_seconds=_TIMEOUT_SECONDS)
    sizes = re.findall(rf"{_WORLD_SIZE_PREFIX} (\d+)", log.read_text(errors="replace"))
    write_json(
        Path(output_directory, RESULT_FILE), {"worlds": list(map(int, sizes)), "library": library}
    )


def find_mpi_library(
    model_files: Sequence[str], compiler: str, environment: Mapping[str, str]
) -> str | None:
    """Return the path of the MPI library that a model loads in `environment`.

    That is the one linked to any of `model_files`, or else the one that `compiler` links. Return
    None, which selects mpi4py's library, for a Python model or if neither links one dynamically.
    """
    for path in model_files:
        if library := _find_linked_library(Path(path), environment):
            return library
    if any(path.endswith(".py") for path in model_files):
        return None
    with tempfile.TemporaryDirectory() as directory, suppress(OSError):
        Path(directory, "probe.f90").write_text(_FORTRAN_SOURCE)
        argv = [compiler, "probe.f90", "-o", "probe"]
        subprocess.run(argv, cwd=directory, env=environment, capture_output=True)
        return _find_linked_library(Path(directory, "probe"), environment)
    return None


def _find_linked_library(executable: Path, environment: Mapping[str, str]) -> str | None:
    """Return the MPI library that `executable` loads in `environment`, if it is an ELF file."""
    with suppress(OSError), executable.open("rb") as file:
        if file.read(4) == b"\x7fELF":
            reply = subprocess.run(
                ["ldd", executable], env=environment, capture_output=True, text=True
            )
            if match := re.search(r"^\s*libmpi\S* => (/.*) \(0x", reply.stdout, re.MULTILINE):
                return match[1]
    return None


def _join_world(library_path: str) -> tuple[int, int]:
    """Return this process's rank and the world size in the MPI library `library_path`.

    mpi4py cannot do this, because its wheels load a library only under two fixed names.
    """
    library = ctypes.CDLL(library_path, ctypes.RTLD_GLOBAL)
    # Open MPI's handle is the address of a symbol.
    world = getattr(library, "ompi_mpi_comm_world", _MPICH_COMM_WORLD)
    rank, size = ctypes.c_int(), ctypes.c_int()
    library.MPI_Init(None, None)
    library.MPI_Comm_rank(world, ctypes.byref(rank))
    library.MPI_Comm_size(world, ctypes.byref(size))
    library.MPI_Barrier(world)
    library.MPI_Finalize()
    return rank.value, size.value


if __name__ == "__main__":
    if sys.argv[1:]:
        rank, size = _join_world(sys.argv[1])
    else:
        rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.allreduce(1)
    if rank == 0:
        print(_WORLD_SIZE_PREFIX, size)
