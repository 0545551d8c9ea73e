!> The model state and one time step.
module model
  use accumulators, only: accumulator_t
  use constants, only: earth_radius, seconds_per_day
  use diffusion, only: compute_limiter_wavenumbers
  use field_indices, only: energy, field_count, prognostic_count, temperature, term_count
  use grid_terms, only: create_grid_terms, grid_terms_t
  use kinds, only: dp, lanes, wp
  use layout, only: layout_t
  use leapfrog, only: create_leapfrog, leapfrog_t
  use parallel, only: abort_run, allreduce_max, rank, unstable
  use settings, only: cam_snapshots, dtime, eul_tfilt_eps, mass_fixer
  use storage, only: columns_t, create_columns, create_row, padding_points, row_t
  use transforms, only: create_transform, transform_t
  implicit none (type, external)
  private
  public :: model_t, create_model

  !> Steps between stability checks, which are the only global reductions.
  integer, parameter :: stability_check_interval = 6
  real(dp), parameter :: unstable_courant_number = 2  !< the run aborts from this value on
  real(wp), parameter :: non_finite_energy = 1e30_wp  !< replaces NaN, which `max` may discard

  type :: model_t
    type(layout_t) :: grid
    integer :: step = 0
    type(columns_t) :: current, previous  !< spectral; `previous` is time-filtered
    real(wp), allocatable :: surface_geopotential(:, :)  !< (2, point_count) spectral, m2 s-2
    real(dp) :: target_mass = 0           !< the global mean of ps/p0 to conserve; valid on rank 0
    integer, allocatable :: limiter_wavenumbers(:)  !< (level) the first that the limiter damps
    real(dp) :: max_wind_speed = 0        !< at the last stability check, m s-1
    type(transform_t) :: transform
    type(grid_terms_t) :: dynamics
    type(leapfrog_t) :: integrator
    logical :: is_synthesized = .false.   !< whether the Fourier buffer holds `current`
    type(row_t), allocatable :: rows(:)   !< workspace: a batch's fields, then its terms
    type(columns_t) :: spectral_terms     !< workspace
  contains
    procedure :: advance_step, sample_fields
    procedure, private :: synthesize_rows, advance_spectral_state, fix_mass, check_stability
  end type model_t

contains

  !> Return a model on the layout `grid`, with all fields zero.
  type(model_t) function create_model(grid) result(self)
    type(layout_t), intent(in) :: grid
    integer :: i

    self%grid = grid
    self%current = create_columns(grid, field_count)
    self%previous = create_columns(grid, prognostic_count)
    allocate (self%surface_geopotential(2, grid%point_count), source=0.0_wp)
    allocate (self%limiter_wavenumbers(grid%level_count), source=grid%truncation + 1)
    self%transform = create_transform(grid)
    self%dynamics = create_grid_terms(grid, self%transform%mu)
    self%integrator = create_leapfrog(grid)
    self%rows = [(create_row(grid, term_count), i=1, grid%pairs_per_batch)]
    self%spectral_terms = create_columns(grid, field_count)
  end function create_model

  !> Advance one time step, and add the state at its start to `time_sums`. Collective.
  !> On a step with a stability check, `control_flags(:)` become their logical OR over all ranks.
  !> On other steps they become false.
  subroutine advance_step(self, control_flags, time_sums)
    class(model_t), intent(inout) :: self
    logical, intent(inout) :: control_flags(:)
    type(accumulator_t), intent(inout), optional :: time_sums
    real(wp) :: max_energy(self%grid%column_length)
    logical :: is_check_step
    integer :: first_pair, i

    is_check_step = mod(self%step + 1, stability_check_interval) == 0
    max_energy = 0
    if (.not. self%is_synthesized) then
      call self%transform%synthesize_fourier(self%grid%all_strips, self%current)
    end if
    call self%transform%transpose_to_rows()
    do first_pair = self%grid%first_pair, self%grid%last_pair, size(self%rows)
      call self%synthesize_rows(first_pair)
      call self%dynamics%exchange_vector_sums(first_pair, self%rows)
      do i = 1, size(self%rows)
        associate (pair => first_pair + i - 1, row => self%rows(i))
          if (present(time_sums)) call time_sums%add_row(pair, row)
          call self%dynamics%compute_terms(pair, i, row)
          if (is_check_step) then
            call update_max_energy(self%grid, row%values(:, :, :, :, energy), &
                                   max_energy(self%grid%first_index:))
          end if
          call self%transform%analyze_row(pair, row)
        end associate
      end do
    end do
    call self%transform%transpose_to_strips()
    if (is_check_step) then
      call self%check_stability(sqrt(2*real(max_energy(:self%grid%level_count), dp)), control_flags)
    end if
    control_flags = control_flags .and. is_check_step
    call self%advance_spectral_state()
    self%step = self%step + 1
  end subroutine advance_step

  !> Fill `self%rows` and their halos with the batch of latitude pairs from `first_pair`.
  !> Collective within the group.
  subroutine synthesize_rows(self, first_pair)
    class(model_t), intent(inout) :: self
    integer, intent(in) :: first_pair
    integer :: i

    ! Another rank may still be reading the previous batch's boundary values.
    if (first_pair > self%grid%first_pair) call self%dynamics%halo%boundaries%synchronize_node()
    do i = 1, size(self%rows)
      call self%transform%synthesize_row(first_pair + i - 1, self%rows(i))
      call self%dynamics%halo%store_boundaries(i, self%rows(i))
    end do
    call self%dynamics%halo%exchange_boundaries()
  end subroutine synthesize_rows

  !> Advance the spectral state from the nonlinear terms in the Fourier buffer, and replace them by
  !> the new state's Fourier coefficients. Collective.
  subroutine advance_spectral_state(self)
    class(model_t), intent(inout) :: self
    real(dp) :: filter_coefficient
    integer :: i

    if (self%step == 0) then  ! a forward step starts the leapfrog scheme
      call copy_prognostic_fields(self%current, self%previous)
      call self%integrator%update_coefficients(dtime/2, self%limiter_wavenumbers)
      filter_coefficient = 0
    else
      call self%integrator%update_coefficients(dtime, self%limiter_wavenumbers)
      filter_coefficient = eul_tfilt_eps
    end if
    do i = 1, size(self%grid%strip_ranges)
      associate (strips => self%grid%strip_ranges(i))
        call self%transform%analyze_fourier(strips, self%spectral_terms)
        if (mass_fixer .and. i == 1) call self%fix_mass()
        call self%integrator%advance_state(strips, filter_coefficient, self%spectral_terms, &
                                           self%surface_geopotential, self%previous, self%current)
        call self%transform%synthesize_fourier(strips, self%current)
      end associate
    end do
    self%is_synthesized = .true.
  end subroutine advance_spectral_state

  !> Add the current state to `snapshot`. With `cam_snapshots`, add what CAM's history contains:
  !> the filtered previous state after two steps of forcing. Collective.
  subroutine sample_fields(self, snapshot)
    class(model_t), intent(inout) :: self
    type(accumulator_t), intent(inout) :: snapshot
    type(columns_t) :: sampled
    logical :: is_lagged
    integer :: first_pair, i

    is_lagged = cam_snapshots .and. self%step > 0
    sampled = self%current
    if (is_lagged) then
      sampled = self%spectral_terms  ! unused between steps
      call copy_prognostic_fields(self%previous, sampled)
      call self%integrator%derive_winds(self%grid%all_strips, sampled)
    end if
    if (is_lagged .or. .not. self%is_synthesized) then
      call self%transform%synthesize_fourier(self%grid%all_strips, sampled)
    end if
    call self%transform%transpose_to_rows()
    do first_pair = self%grid%first_pair, self%grid%last_pair, size(self%rows)
      call self%synthesize_rows(first_pair)
      do i = 1, size(self%rows)
        associate (pair => first_pair + i - 1, row => self%rows(i))
          if (is_lagged) call self%dynamics%apply_forcing(pair, i, 2*dtime, row)
          call snapshot%add_row(pair, row)
        end associate
      end do
    end do
    call self%dynamics%halo%boundaries%synchronize_node()  ! the next step overwrites them
    call self%transform%release_buffer()
    if (is_lagged) sampled%flat = 0  ! `analyze_fourier` skips the slices that are zero
    self%is_synthesized = .false.  ! `synthesize_row` converts the buffer in place
  end subroutine sample_fields

  !> Copy the prognostic fields from `source` to `destination`.
  subroutine copy_prognostic_fields(source, destination)
    type(columns_t), intent(in) :: source
    type(columns_t), intent(inout) :: destination

    destination%values(:, :, :, :prognostic_count) = source%values(:, :, :, :prognostic_count)
  end subroutine copy_prognostic_fields

  !> Raise `max_energy(lane, vector)` to the maximum of the kinetic energy `row_energy`, m2 s-2,
  !> over the columns of a row of `grid`.
  pure subroutine update_max_energy(grid, row_energy, max_energy)
    type(layout_t), intent(in) :: grid
    real(wp), intent(in) :: row_energy(lanes, 2*(grid%nlon + padding_points), &
                                       grid%local_vector_count)
    real(wp), intent(inout) :: max_energy(lanes, grid%local_vector_count)
    integer :: vector, column, k

    do vector = 1, grid%local_vector_count
      do column = 1, 2*grid%nlon
        !$omp simd
        do k = 1, lanes
          max_energy(k, vector) = max(max_energy(k, vector), row_energy(k, column, vector))
        end do
      end do
    end do
    ! The transforms spread a NaN to every column, so testing one is enough.
    where (.not. row_energy(:, 1, :) < non_finite_energy) max_energy = non_finite_energy
  end subroutine update_max_energy

  !> Reduce `max_speed(level)`, m s-1, and `control_flags(:)` over all ranks, update the Courant
  !> limiter, and abort if the run is numerically unstable. Collective.
  subroutine check_stability(self, max_speed, control_flags)
    class(model_t), intent(inout) :: self
    real(dp), intent(in) :: max_speed(:)
    logical, intent(inout) :: control_flags(:)
    real(dp) :: reduction_buffer(size(max_speed) + size(control_flags)), advective_limit
    character(len=200) :: message

    reduction_buffer = [max_speed, merge(1.0_dp, 0.0_dp, control_flags)]
    call allreduce_max(reduction_buffer)
    control_flags = reduction_buffer(size(max_speed) + 1:) > 0
    associate (global_max_speed => reduction_buffer(:size(max_speed)))
      self%limiter_wavenumbers = compute_limiter_wavenumbers(global_max_speed)
      self%max_wind_speed = maxval(global_max_speed)
      advective_limit = earth_radius/(self%grid%truncation*dtime)
      if (self%max_wind_speed < unstable_courant_number*advective_limit) return
      write (message, "(a,f0.2,a,es8.2,a,i0,a,i0,a)") &
        "the model became numerically unstable on day ", self%step*dtime/seconds_per_day, &
        ": the wind speed is ", self%max_wind_speed, " m/s at level ", maxloc(global_max_speed), &
        ", and the advective limit of dtime is ", nint(advective_limit), " m/s"
    end associate
    call abort_run(unstable, trim(message))
  end subroutine check_stability

  !> Shift q at both time levels so that the global mean of ps/p0 equals `self%target_mass`.
  !> That mean is the (0, 0) coefficient of a transformed term, so no reduction is needed.
  subroutine fix_mass(self)
    class(model_t), intent(inout) :: self
    real(dp) :: mass
    real(wp) :: correction

    if (rank > 0) return  ! rank 0 owns that coefficient
    associate (current_q => self%current%values(self%grid%surface, 1, 1, temperature), &
               previous_q => self%previous%values(self%grid%surface, 1, 1, temperature))
      mass = 1 + real(self%spectral_terms%values(self%grid%surface, 1, 1, energy), dp)
      if (self%step == 0) self%target_mass = mass
      correction = real(log(self%target_mass/mass), wp)
      current_q = current_q + correction
      previous_q = previous_q + correction
    end associate
  end subroutine fix_mass

end module model
