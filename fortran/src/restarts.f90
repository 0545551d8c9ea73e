!> State and restart files, in a format that is independent of the rank count and the precision.
!>
!> A state file initialises a new run at any truncation. A restart file also contains the previous
!> time level and the running sums, and resumes its run bit for bit.
module restarts
  use accumulators, only: accumulator_t, surface_pressure_index
  use field_indices, only: prognostic_count
  use kinds, only: dp, wp
  use layout, only: layout_t
  use model, only: model_t
  use netcdf_io, only: create_output_file, input_file_t, open_input_file, output_file_t
  use parallel, only: abort_run, invalid_input, reduce_sum
  use settings, only: dtime
  use storage, only: columns_t
  implicit none (type, external)
  private
  public :: write_state, read_state

  character(len=3), parameter :: variable_names(prognostic_count) = ["VOR", "DIV", "T  "]
  character(len=*), parameter :: spectral_dimensions = "column part n m"

contains

  !> Write `state` to the file `path`. With `time_sums`, it is a restart file. Collective.
  subroutine write_state(path, state, time_sums)
    character(len=*), intent(in) :: path
    type(model_t), intent(in) :: state
    type(accumulator_t), intent(in), optional :: time_sums
    type(output_file_t) :: file
    real(wp) :: phis(1, 2, state%grid%point_count)
    integer :: i

    file = create_output_file(path)
    associate (grid => state%grid)
      call file%add_dimension("column", grid%surface)
      call file%add_dimension("part", 2)
      call file%add_dimension("n", grid%truncation + 1)
      call file%add_dimension("m", grid%truncation + 1)
      call file%add_variable("nstep", "", [real(state%step, dp)], "", "steps taken")
      call file%add_variable("mdt", "", [dtime], "s", "timestep")
      phis(1, :, :) = merge(state%surface_geopotential, 0.0_wp, grid%has_surface)
      call file%add_variable("PHIS", "part n m", gather_spectrum(grid, phis), "m2/s2", &
                             "surface geopotential")
      do i = 1, prognostic_count
        call file%add_variable( &
          trim(variable_names(i)), spectral_dimensions, &
          gather_spectrum(grid, expand_columns(grid, state%current, i)), &
          "", "present time level")
        if (present(time_sums)) call file%add_variable( &
          trim(variable_names(i))//"_old", spectral_dimensions, &
          gather_spectrum(grid, expand_columns(grid, state%previous, i)), &
          "", "previous time level")
      end do
      if (present(time_sums)) then
        call file%add_dimension("lev", grid%level_count)
        call file%add_dimension("lat", grid%nlat)
        call file%add_dimension("lon", grid%nlon)
        call file%add_variable("mass", "", [state%target_mass], "", &
                               "mean of ps/p0 that the mass fixer holds")
        call file%add_variable("limited", "lev", real(state%limiter_wavenumbers, dp), "", &
                               "first limited wavenumber")
        call file%add_variable("PS_sum", "lon lat", time_sums%gather_sum(surface_pressure_index), &
                               "", "running sum")
        do i = 1, size(time_sums%fields)
          call file%add_variable(trim(time_sums%fields(i)%name)//"_sum", "lon lat lev", &
                                 time_sums%gather_sum(i), "", "running sum")
        end do
      end if
    end associate
    call file%commit_file()
  end subroutine write_state

  !> Read `state` from the file `path`. With `time_sums`, the file must be a restart file and its
  !> run is resumed; otherwise a new run starts at step 0.
  subroutine read_state(path, state, time_sums)
    character(len=*), intent(in) :: path
    type(model_t), intent(inout) :: state
    type(accumulator_t), intent(inout), optional :: time_sums
    type(input_file_t) :: file
    real(wp) :: phis(1, 2, state%grid%point_count)
    integer :: i, extent(3)

    file = open_input_file(path)
    associate (grid => state%grid)
      call file%require_dimension("column", grid%surface)
      phis = read_spectrum(file, grid, "PHIS", [2])
      state%surface_geopotential = phis(1, :, :)
      do i = 1, prognostic_count
        call read_columns(file, grid, trim(variable_names(i)), state%current, i)
        if (.not. present(time_sums)) cycle
        call read_columns(file, grid, trim(variable_names(i))//"_old", state%previous, i)
      end do
      if (present(time_sums)) then
        call file%require_dimension("n", grid%truncation + 1)
        if (abs(file%read_scalar("mdt") - dtime) > 0) then
          call abort_run(invalid_input, path//": the time step mdt differs from dtime")
        end if
        state%step = nint(file%read_scalar("nstep"))
        state%target_mass = file%read_scalar("mass")
        state%limiter_wavenumbers = nint(file%read_array("limited", [grid%level_count]))
        extent = [grid%nlon, grid%nlat, 1]
        call time_sums%scatter_sum(surface_pressure_index, &
                                   reshape(file%read_array("PS_sum", extent(:2)), extent))
        extent(3) = grid%level_count
        do i = 1, size(time_sums%fields)
          call time_sums%scatter_sum( &
            i, reshape(file%read_array(trim(time_sums%fields(i)%name)//"_sum", extent), extent))
        end do
      end if
    end associate
    call file%close_file()
  end subroutine read_state

  !> Read this rank's part of `grid` of the variable `name` of `file` into `field` of `columns`.
  subroutine read_columns(file, grid, name, columns, field)
    type(input_file_t), intent(in) :: file
    type(layout_t), intent(in) :: grid
    character(len=*), intent(in) :: name
    type(columns_t), intent(inout) :: columns
    integer, intent(in) :: field

    associate (coefficients => read_spectrum(file, grid, name, [grid%surface, 2]), &
               first => grid%first_index, last => min(grid%last_index, grid%surface))
      columns%values(first:last, :, 1:grid%point_count, field) = coefficients(first:last, :, :)
    end associate
  end subroutine read_columns

  !> Return the spectral variable `name` of `file`, whose dimensions before (n, m) have the lengths
  !> `leading_extent(:)`, as (value, 2, point) at this group's points of `grid`.
  !> Wavenumbers above the file's truncation are zero.
  function read_spectrum(file, grid, name, leading_extent) result(coefficients)
    type(input_file_t), intent(in) :: file
    type(layout_t), intent(in) :: grid
    character(len=*), intent(in) :: name
    integer, intent(in) :: leading_extent(:)
    real(wp), allocatable :: coefficients(:, :, :)
    real(dp), allocatable :: spectrum(:, :, :, :)
    integer :: wavenumber_count, point

    allocate (coefficients(product(leading_extent)/2, 2, grid%point_count), source=0.0_wp)
    wavenumber_count = min(file%get_dimension_length("n"), grid%truncation + 1)
    spectrum = reshape( &
      file%read_array(name, [leading_extent, wavenumber_count, wavenumber_count]), &
      [size(coefficients, 1), 2, wavenumber_count, wavenumber_count])
    do point = 1, grid%point_count
      associate (m => grid%m(point), n => grid%n(point))
        if (n < wavenumber_count) coefficients(:, :, point) = real(spectrum(:, :, n + 1, m + 1), wp)
      end associate
    end do
  end function read_spectrum

  !> Return `field` of `columns` as (level and surface, 2, point) of `grid`, with zeros at the
  !> levels of other ranks.
  pure function expand_columns(grid, columns, field) result(coefficients)
    type(layout_t), intent(in) :: grid
    type(columns_t), intent(in) :: columns
    integer, intent(in) :: field
    real(wp), allocatable :: coefficients(:, :, :)

    allocate (coefficients(grid%surface, 2, grid%point_count), source=0.0_wp)
    associate (first => grid%first_index, last => min(grid%last_index, grid%surface))
      coefficients(first:last, :, :) = columns%values(first:last, :, 1:grid%point_count, field)
    end associate
  end function expand_columns

  !> Return on rank 0 the sum of all ranks' `coefficients(value, 2, point)`, at the points of their
  !> `grid`, as a flattened array (value, 2, n, m). Collective.
  function gather_spectrum(grid, coefficients) result(flat)
    type(layout_t), intent(in) :: grid
    real(wp), intent(in) :: coefficients(:, :, :)
    real(dp), allocatable :: flat(:), spectrum(:, :, :, :)
    integer :: point

    allocate (spectrum(size(coefficients, 1), 2, 0:grid%truncation, 0:grid%truncation), &
              source=0.0_dp)
    do point = 1, grid%point_count
      if (grid%n(point) > grid%truncation) cycle
      spectrum(:, :, grid%n(point), grid%m(point)) = coefficients(:, :, point)
    end do
    call reduce_sum(size(spectrum), spectrum)
    flat = reshape(spectrum, [size(spectrum)])
  end function gather_spectrum

end module restarts
