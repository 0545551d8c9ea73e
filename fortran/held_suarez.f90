!> held_suarez [NAMELIST]: run the core in the working directory.
!>
!> Exit status: 0 at `stop_step`, 1 on an error or a numerical instability, 74 if a file cannot be
!> written, and 143 after a signal, once the restart file is written.
program held_suarez
  use, intrinsic :: ieee_arithmetic, only: ieee_set_underflow_mode, ieee_support_underflow_control
  use, intrinsic :: iso_fortran_env, only: int64, output_unit
  use accumulators, only: accumulator_t, create_accumulator
  use constants, only: seconds_per_day
  use history, only: format_file_name, write_history
  use initial_conditions, only: initialize_at_rest, initialize_from_file
  use kinds, only: dp, wp
  use layout, only: create_layout
  use model, only: create_model, model_t
  use parallel, only: finalize_run, initialize_mpi, rank
  use profiling, only: counters, reset_counters
  use restarts, only: read_state, write_state
  use settings, only: dtime, final_restart, fincl, groups, levels, max_path_length, mean_start, &
    mean_steps, ncdata, pertlim, profile, read_settings, restart_file, restart_seconds, seed, &
    snapshot_steps, state_file, state_steps, stop_step, team, truncation
  use signals, only: install_signal_handlers, received_signal
  implicit none (type, external)

  integer, parameter :: exit_interrupted = 143  !< 128 + SIGTERM
  integer, parameter :: stop_requested = 1, restart_requested = 2  !< indices of `control_flags`
  !> `profile` excludes the first steps, which fault pages in and compute the implicit matrices.
  integer, parameter :: warm_up_steps = 2

  type(model_t) :: state
  type(accumulator_t) :: time_sums
  character(len=max_path_length) :: namelist_path
  real(dp) :: start_time, last_restart_time, start_cpu_time, end_cpu_time
  logical :: is_interrupted, control_flags(2)
  integer :: first_step, first_timed_step

  call install_signal_handlers()
  if (ieee_support_underflow_control(1.0_wp)) call ieee_set_underflow_mode(gradual=.false.)
  namelist_path = "atm_in"
  if (command_argument_count() > 0) call get_command_argument(1, namelist_path)
  call read_settings(trim(namelist_path))
  call initialize_mpi(groups*team)

  state = create_model(create_layout(truncation, levels, groups, team))
  time_sums = create_accumulator(state%grid, state%transform%mu, fincl)
  if (restart_file /= "") then
    call read_state(trim(restart_file), state, time_sums)
  else if (state_file /= "") then
    call read_state(trim(state_file), state)
  else if (ncdata /= "") then
    call initialize_from_file(state, trim(ncdata))
  else
    call initialize_at_rest(state, pertlim, seed)
  end if
  call state%integrator%derive_winds(state%grid%all_strips, state%current)
  if (stop_step == 0) call write_snapshot()

  first_step = state%step
  call start_timers()
  last_restart_time = start_time
  is_interrupted = .false.
  do while (state%step < stop_step .and. .not. is_interrupted)
    if (profile .and. state%step == first_step + warm_up_steps) call start_timers()
    control_flags(stop_requested) = received_signal /= 0
    control_flags(restart_requested) = &
      restart_seconds > 0 .and. get_wall_time() - last_restart_time > restart_seconds
    if (mean_steps > 0 .and. state%step >= mean_start) then
      call state%advance_step(control_flags, time_sums)
    else
      call state%advance_step(control_flags)
    end if
    call write_scheduled_output()
    is_interrupted = control_flags(stop_requested) .and. state%step < stop_step
    if (any(control_flags) .or. (state%step == stop_step .and. final_restart)) call write_restart()
  end do
  call cpu_time(end_cpu_time)

  if (state%step > first_step) call print_timings(state%step - first_timed_step)
  call finalize_run(merge(exit_interrupted, 0, is_interrupted))

contains

  !> Start the wall-clock and CPU timers and the communication counters at this step.
  subroutine start_timers()
    first_timed_step = state%step
    call reset_counters(profile)
    start_time = get_wall_time()
    call cpu_time(start_cpu_time)
  end subroutine start_timers

  !> Return the monotonic wall-clock time, s.
  real(dp) function get_wall_time() result(seconds)
    integer(int64) :: tick_count, ticks_per_second

    call system_clock(tick_count, ticks_per_second)
    seconds = real(tick_count, dp)/ticks_per_second
  end function get_wall_time

  !> Return whether the step is a positive multiple of `interval` steps after `mean_start`.
  !> An `interval` of 0 disables the output.
  logical function is_output_step(interval)
    integer, intent(in) :: interval

    is_output_step = interval > 0 .and. state%step > mean_start
    if (is_output_step) is_output_step = mod(state%step - mean_start, interval) == 0
  end function is_output_step

  !> Write the state, snapshot and time-mean files that are scheduled for this step.
  subroutine write_scheduled_output()
    if (is_output_step(state_steps)) call write_state(format_file_name("state", state%step), state)
    if (is_output_step(snapshot_steps)) call write_snapshot()
    if (is_output_step(mean_steps)) then
      call write_history(state, time_sums, mean_steps)
      call time_sums%reset_sums()
    end if
  end subroutine write_scheduled_output

  !> Write the instantaneous history file of this step.
  subroutine write_snapshot()
    type(accumulator_t) :: snapshot

    snapshot = create_accumulator(state%grid, state%transform%mu, fincl)
    call state%sample_fields(snapshot)
    call write_history(state, snapshot, 0)
  end subroutine write_snapshot

  !> Write restart.nc, and log the model day and the maximum wind speed.
  subroutine write_restart()
    call write_state("restart.nc", state, time_sums)
    last_restart_time = get_wall_time()
    if (rank > 0) return
    write (output_unit, "(a,f0.2,a,f0.1,a)") "restart on day ", state%step*dtime/seconds_per_day, &
      ", maximum wind speed ", state%max_wind_speed, " m/s"
    flush (output_unit)
  end subroutine write_restart

  !> Log the speed over the last `step_count` steps and, if `profile` is set, each
  !> rank's CPU time and traffic per step.
  subroutine print_timings(step_count)
    integer, intent(in) :: step_count
    real(dp) :: wall_seconds

    wall_seconds = get_wall_time() - start_time
    if (profile) write (output_unit, "(a,i0,5(a,es11.4))") "rank ", rank, &
      " work_seconds ", (end_cpu_time - start_cpu_time - counters%wait_seconds)/step_count, &
      " messages ", counters%message_count/step_count, " bytes ", counters%byte_count/step_count, &
      " barriers ", counters%barrier_count/step_count, " wall_seconds ", wall_seconds/step_count
    if (rank == 0) write (output_unit, "(a,i0,a,es11.4,a)") "reached step ", state%step, " at", &
      wall_seconds/(step_count*dtime/seconds_per_day), " seconds per model day"
  end subroutine print_timings

end program held_suarez
