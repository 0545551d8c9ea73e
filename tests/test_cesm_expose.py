"""`sigmatune cesm expose-held-suarez`, on a small source tree with CAM's structure."""

import shutil
import subprocess

from support import cime, core
from support.commands import run_sigmatune

FORCING = """module held_suarez
  implicit none
  private
  integer, parameter :: r8 = kind(1d0)
  public :: print_values
  real(r8), parameter :: efoldf = 1._r8
  real(r8), parameter :: efolda = 40._r8  ! days
  real(r8), parameter :: efolds = 4._r8
  real(r8), parameter :: sigmab = 0.7_r8
  real(r8), parameter :: t00 = 200._r8
  real(r8), parameter :: rate = 1/efolda
contains
  subroutine print_values(sinsq, cossq)
    real(r8) :: sinsq, cossq
    print *, rate, efolds, 60._r8*sinsq, (60._r8 * sinsq), 10._r8*cossq, 10._r8*cossq
  end subroutine
end module
"""
SUPPORT_MODULES = """module spmd_utils
  use mpi, only: mpi_real8, mpicom => mpi_comm_world
  logical :: masterproc = .true.
  integer :: masterprocid = 0
end module
module cam_abortutils
contains
  subroutine endrun(message)
    character(*) :: message
    error stop message
  end subroutine
end module
module namelist_utils
contains
  subroutine find_group_name(unit, name, status)
    integer :: unit, status
    character(*) :: name
    status = 0
  end subroutine
end module
module dyn_comp
contains
  subroutine dyn_readnl(path)
    character(*) :: path
  end subroutine
end module
"""
PROGRAM = """program options
  use held_suarez, only: print_values
  use dyn_comp, only: dyn_readnl
  character(6) :: nlfilename = "atm_in"
  call mpi_init(i)
  call dyn_readnl(nlfilename)
  call print_values(1d0, 1d0)
  call mpi_finalize(i)
end program
"""


def test_expose_makes_forcing_constants_namelist_variables(tmp_path):
    cam = tmp_path / "cam"
    base = cime.make_case(tmp_path, "2.1", COMP_ROOT_DIR_ATM=str(cam))
    sources = {
        "src/physics/simple/held_suarez.F90": FORCING,
        "src/control/runtime_opts.F90": PROGRAM,
        "bld/namelist_files/namelist_definition.xml": "<namelist_definition></namelist_definition>",
    }
    for name, text in sources.items():
        (cam / name).parent.mkdir(parents=True)
        (cam / name).write_text(text)
    source_mods = base / "SourceMods/src.cam"
    for _ in range(2):
        assert "Now run ./case.build" in run_sigmatune("cesm", "expose-held-suarez", base)
    assert (source_mods / "namelist_definition.xml").read_text().count(
        'id="held_suarez_efolda"'
    ) == 1

    build = shutil.copytree(source_mods, tmp_path / "build")
    (build / "support.f90").write_text(SUPPORT_MODULES)
    (build / "atm_in").write_text(
        "&held_suarez_nl held_suarez_efolda=8, held_suarez_delta_t_y=7 /\n"
    )
    files = ["support.f90", "held_suarez.F90", "runtime_opts.F90"]
    subprocess.run(["mpifort", *files], cwd=build, check=True)
    printed = subprocess.check_output([build / "a.out"], cwd=build, env=core.ENVIRONMENT)
    assert [*map(float, printed.split())] == [1 / 8, 4, 7, 7, 10, 10]

    (source_mods / "held_suarez.F90").write_text(FORCING.replace("60._r8*", "61._r8*"))
    assert "not as expected" in run_sigmatune("cesm", "expose-held-suarez", base, status=2)
