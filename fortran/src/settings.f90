!> The namelist &held_suarez_nl. Variables that exist in CAM have its names and FHS94 defaults.
module settings
  use constants, only: earth_radius, seconds_per_day
  use kinds, only: dp
  use parallel, only: abort_run, invalid_input
  implicit none (type, external)
  private
  public :: read_settings

  integer, parameter, public :: max_path_length = 4096

  integer, protected, public :: truncation = 42, levels = 30
  real(dp), protected, public :: dtime = 1200                    !< time step, s
  integer, protected, public :: stop_step = 0                    !< the step at which the run ends

  logical, protected, public :: forced = .true.                  !< apply the forcing below
  real(dp), protected, public :: held_suarez_efolda = 40         !< 1/ka, days
  real(dp), protected, public :: held_suarez_efolds = 4          !< 1/ks, days
  real(dp), protected, public :: held_suarez_efoldf = 1          !< 1/kf, days
  real(dp), protected, public :: held_suarez_delta_T_y = 60      !< K
  real(dp), protected, public :: held_suarez_delta_theta_z = 10  !< K
  real(dp), protected, public :: held_suarez_sigmab = 0.7_dp     !< top of the boundary layer
  real(dp), protected, public :: held_suarez_t00 = 200           !< minimum Teq, K

  real(dp), protected, public :: eul_hdif_coef = -1     !< m4 s-1; default 12 h at the truncation
  real(dp), protected, public :: eul_dif2_coef = 2.5e5_dp        !< m2 s-1
  integer, protected, public :: eul_hdif_kmnhdn = 4              !< first level with del-4
  integer, protected, public :: eul_kmxhdc = 5                   !< last level with the limiter
  real(dp), protected, public :: eul_tfilt_eps = 0.06_dp         !< Robert-Asselin coefficient
  logical, protected, public :: mass_fixer = .true.

  character(len=max_path_length), protected, public :: restart_file = ""  !< resume bit for bit
  character(len=max_path_length), protected, public :: state_file = ""    !< spectral initial state
  character(len=max_path_length), protected, public :: ncdata = ""        !< gridded initial state
  real(dp), protected, public :: pertlim = 1e-5_dp               !< relative noise on T at rest
  integer, protected, public :: seed = 1

  character(len=8), protected, public :: fincl(16) = ""          !< history fields other than PS
  integer, protected, public :: mean_start = 0                   !< origin of the output intervals
  integer, protected, public :: mean_steps = 0                   !< steps in a mean; 0 for none
  integer, protected, public :: snapshot_steps = 0               !< steps between snapshots
  logical, protected, public :: cam_snapshots = .false.          !< lagged and forced, as in CAM
  integer, protected, public :: state_steps = 0                  !< steps between saved states
  real(dp), protected, public :: restart_seconds = 0             !< wall time between restarts
  logical, protected, public :: final_restart = .false.          !< write one at `stop_step` too

  integer, protected, public :: groups = 1, team = 1             !< see module layout
  logical, protected, public :: shared_memory = .true.           !< share arrays within a node
  integer, protected, public :: shared_memory_ranks = 0          !< ranks that share; 0 for a node
  logical, protected, public :: profile = .false.                !< log each rank's work

contains

  !> Read the namelist from the file `path`, validate it and derive the remaining defaults.
  subroutine read_settings(path)
    character(len=*), intent(in) :: path
    character(len=256) :: io_message
    integer :: unit, io_status
    namelist /held_suarez_nl/ truncation, levels, dtime, stop_step, forced, held_suarez_efolda, &
      held_suarez_efolds, held_suarez_efoldf, held_suarez_delta_T_y, held_suarez_delta_theta_z, &
      held_suarez_sigmab, held_suarez_t00, eul_hdif_coef, eul_dif2_coef, eul_hdif_kmnhdn, &
      eul_kmxhdc, eul_tfilt_eps, mass_fixer, restart_file, state_file, ncdata, pertlim, seed, &
      fincl, mean_start, mean_steps, snapshot_steps, state_steps, restart_seconds, groups, team, &
      cam_snapshots, final_restart, shared_memory, shared_memory_ranks, profile

    io_message = ""
    open (newunit=unit, file=path, status="old", action="read", iostat=io_status, iomsg=io_message)
    if (io_status == 0) read (unit, nml=held_suarez_nl, iostat=io_status, iomsg=io_message)
    call require_condition(io_status == 0, "&held_suarez_nl: "//trim(io_message))
    close (unit)

    call require_condition(truncation >= 5 .and. truncation <= 341, &
                           "truncation must be from 5 to 341")
    call require_condition(levels >= 2 .and. levels <= 255, "levels must be from 2 to 255")
    call require_condition(dtime > 0, "dtime must be positive")
    call require_condition( &
      min(stop_step, mean_start, mean_steps, snapshot_steps, state_steps) >= 0, &
      "stop_step, mean_start, mean_steps, snapshot_steps and state_steps must not be negative")
    call require_condition(held_suarez_efolda > 0, "held_suarez_efolda must be positive")
    call require_condition(held_suarez_efolds > 0, "held_suarez_efolds must be positive")
    call require_condition(held_suarez_efoldf > 0, "held_suarez_efoldf must be positive")
    call require_condition(held_suarez_sigmab < 1, "held_suarez_sigmab must be below 1")
    call require_condition(min(groups, team) >= 1, "groups and team must be at least 1")

    if (eul_hdif_coef < 0) eul_hdif_coef = compute_default_hyperdiffusion()

  contains

    !> Abort with `message`, prefixed by the namelist's path, unless `condition` is true.
    subroutine require_condition(condition, message)
      logical, intent(in) :: condition
      character(len=*), intent(in) :: message

      if (.not. condition) call abort_run(invalid_input, path//": "//message)
    end subroutine require_condition

  end subroutine read_settings

  !> Return the del-4 coefficient, m4 s-1, that damps wavenumber `truncation` in 12 hours.
  !> Rounded to three digits, it equals CAM's 1.17e16 at T42 and 7.14e14 at T85.
  pure real(dp) function compute_default_hyperdiffusion() result(coefficient)
    real(dp), parameter :: damping_seconds = seconds_per_day/2
    real(dp), parameter :: max_coefficient = 2e16_dp  !< more suppresses a coarse grid's eddies
    real(dp) :: rounding_unit

    coefficient = (earth_radius**2/(truncation*(truncation + 1)))**2/damping_seconds
    rounding_unit = 10.0_dp**(floor(log10(coefficient)) - 2)
    coefficient = min(anint(coefficient/rounding_unit)*rounding_unit, max_coefficient)
  end function compute_default_hyperdiffusion

end module settings
