!> Initial states from gridded fields: CAM's isothermal atmosphere at rest, or an initial file.
module initial_conditions
  use, intrinsic :: iso_fortran_env, only: int64
  use constants, only: p0, reference_temperature
  use field_indices, only: divergence, energy, force_u, force_v, heating, temperature, vorticity
  use kinds, only: dp, wp
  use layout, only: get_lane, get_vector
  use model, only: model_t
  use netcdf_io, only: input_file_t, open_input_file
  use operators, only: compute_divergence_and_curl
  implicit none (type, external)
  private
  public :: initialize_at_rest, initialize_from_file

  real(dp), parameter :: initial_temperature = 250  !< K
  !> The MINSTD generator. Unlike `random_number`, it is the same under every compiler.
  integer(int64), parameter :: minstd_multiplier = 48271, minstd_modulus = 2147483647

contains

  !> Set `state` to an isothermal atmosphere at rest. The temperature has uniform noise of relative
  !> amplitude `noise_amplitude`, drawn from `seed`.
  subroutine initialize_at_rest(state, noise_amplitude, seed)
    type(model_t), intent(inout) :: state
    real(dp), intent(in) :: noise_amplitude
    integer, intent(in) :: seed
    real(dp), allocatable :: t(:, :, :), zeros(:, :, :)
    integer(int64) :: random_state
    integer :: i, j, k

    allocate (t(state%grid%nlon, state%grid%nlat, state%grid%level_count))
    allocate (zeros, mold=t)
    zeros = 0
    random_state = 1 + modulo(int(seed, int64), minstd_modulus - 1)
    do k = 1, size(t, 3)
      do j = 1, size(t, 2)
        do i = 1, size(t, 1)
          random_state = mod(minstd_multiplier*random_state, minstd_modulus)
          t(i, j, k) = initial_temperature &
                       *(1 + noise_amplitude*(2*random_state/real(minstd_modulus, dp) - 1))
        end do
      end do
    end do
    call set_state_from_grid(state, zeros, zeros, t, zeros(:, :, 1) + p0, zeros(:, :, 1))
  end subroutine initialize_at_rest

  !> Set `state` from U, V, T, PS and, if present, PHIS in the NetCDF file `path`, which has the
  !> dimensions of a history file on the model's grid.
  subroutine initialize_from_file(state, path)
    type(model_t), intent(inout) :: state
    character(len=*), intent(in) :: path
    type(input_file_t) :: file
    real(dp), allocatable :: phis(:, :)
    integer :: extent(3)

    file = open_input_file(path)
    extent = [state%grid%nlon, state%grid%nlat, state%grid%level_count]
    call file%require_dimension("lon", extent(1))
    call file%require_dimension("lat", extent(2))
    call file%require_dimension("lev", extent(3))
    allocate (phis(extent(1), extent(2)), source=0.0_dp)
    if (file%has_variable("PHIS")) phis = reshape(file%read_array("PHIS", extent(:2)), extent(:2))
    call set_state_from_grid(state, reshape(file%read_array("U", extent), extent), &
                             reshape(file%read_array("V", extent), extent), &
                             reshape(file%read_array("T", extent), extent), &
                             reshape(file%read_array("PS", extent(:2)), extent(:2)), phis)
    call file%close_file()
  end subroutine initialize_from_file

  !> Set `state` to the spectral analysis of `u`, `v` (m s-1) and `t` (K), each (lon, lat, level),
  !> and of `ps` (Pa) and `phis` (m2 s-2), each (lon, lat). Latitudes run from south to north.
  !> The fields use the storage of the nonlinear terms for the forward transform. Collective.
  subroutine set_state_from_grid(state, u, v, t, ps, phis)
    type(model_t), intent(inout) :: state
    real(dp), intent(in) :: u(:, :, :), v(:, :, :), t(:, :, :), ps(:, :), phis(:, :)
    real(dp) :: secant, log_pressure(size(ps, 1), size(ps, 2))
    integer :: pair, hemisphere, latitude, level, point

    log_pressure = log(ps/p0)
    associate (grid => state%grid, row => state%rows(1), terms => state%spectral_terms, &
               current => state%current)
      do pair = grid%first_pair, grid%last_pair
        secant = 1/sqrt(1 - state%transform%mu(pair)**2)
        do hemisphere = 1, 2
          latitude = grid%get_latitude_index(hemisphere, pair)
          do level = grid%first_index, grid%last_level
            call set_level(force_u, level, secant*u(:, latitude, level))
            call set_level(force_v, level, secant*v(:, latitude, level))
            call set_level(heating, level, t(:, latitude, level) - reference_temperature)
          end do
          if (grid%has_surface) call set_level(heating, grid%surface, log_pressure(:, latitude))
          call set_level(energy, grid%first_index, phis(:, latitude))
        end do
        call state%transform%analyze_row(pair, row)
      end do
      call state%transform%transpose_to_strips()
      call state%transform%analyze_fourier(grid%all_strips, terms)

      do point = 1, grid%point_count
        if (grid%n(point) > grid%truncation) cycle
        call compute_divergence_and_curl( &
          grid%local_vector_count, state%integrator%stencils(point)%derivative, &
          terms%values(:, :, point - 1:point + 1, force_u), &
          terms%values(:, :, point - 1:point + 1, force_v), &
          current%values(:, :, point, divergence), current%values(:, :, point, vorticity))
        current%values(:, :, point, temperature) = terms%values(:, :, point, heating)
        state%surface_geopotential(:, point) = terms%values(grid%first_index, :, point, energy)
      end do
    end associate

  contains

    !> Set `field` of the row at `level` and `hemisphere` to `values(lon)`.
    subroutine set_level(field, level, values)
      integer, intent(in) :: field, level
      real(dp), intent(in) :: values(:)

      state%rows(1)%values(get_lane(level), hemisphere, :size(values), get_vector(level), field) &
        = real(values, wp)
    end subroutine set_level

  end subroutine set_state_from_grid

end module initial_conditions
