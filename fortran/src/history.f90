!> History files with CAM's names: h0.STEP.nc holds a time mean and h1.STEP.nc a snapshot.
module history
  use accumulators, only: accumulator_t, surface_pressure_index
  use constants, only: p0, pi, seconds_per_day
  use kinds, only: dp
  use model, only: model_t
  use netcdf_io, only: create_output_file, output_file_t, unlimited
  use parallel, only: abort_run, unstable
  use settings, only: dtime
  use vertical, only: compute_interfaces, compute_midpoints
  implicit none (type, external)
  private
  public :: write_history, format_file_name

  real(dp), parameter :: overflow_threshold = 1e30_dp  !< a larger sum means instability

contains

  !> Return "`prefix`.`step`.nc", with `step` zero-padded to nine digits.
  function format_file_name(prefix, step) result(path)
    character(len=*), intent(in) :: prefix
    integer, intent(in) :: step
    character(len=len(prefix) + len(".123456789.nc")) :: path

    write (path, "(2a,i9.9,a)") prefix, ".", step, ".nc"
  end function format_file_name

  !> Write the mean of `sums` over the last `step_count` steps of `state`, or a snapshot if
  !> `step_count` is 0. Collective.
  subroutine write_history(state, sums, step_count)
    type(model_t), intent(in) :: state
    type(accumulator_t), intent(in) :: sums
    integer, intent(in) :: step_count
    type(output_file_t) :: file
    integer :: i

    file = create_output_file(format_file_name(merge("h0", "h1", step_count > 0), state%step))
    call file%add_attribute("Conventions", "CF-1.0")
    call file%add_attribute("source", "sigmatune Held-Suarez core")
    call add_coordinates(file, state, step_count)
    call add_field(surface_pressure_index, "PS", "lon lat time", "Pa", "Surface pressure")
    do i = 1, size(sums%fields)
      associate (field => sums%fields(i))
        call add_field(i, trim(field%name), "lon lat lev time", trim(field%units), &
                       trim(field%long_name))
      end associate
    end do
    call file%commit_file()

  contains

    !> Add the mean of field `field_index` of `sums` to the file, as the variable `name` with
    !> blank-separated `dimensions`, `units` and `long_name`. Abort if it is not finite.
    subroutine add_field(field_index, name, dimensions, units, long_name)
      integer, intent(in) :: field_index
      character(len=*), intent(in) :: name, dimensions, units, long_name

      associate (global_sum => sums%gather_sum(field_index))
        if (.not. all(abs(global_sum) < overflow_threshold)) then
          call abort_run(unstable, "the model became numerically unstable: "//name//" overflowed")
        end if
        call file%add_variable(name, dimensions, global_sum/max(step_count, 1), units, long_name)
      end associate
      if (step_count > 0) call file%add_attribute("cell_methods", "time: mean")
    end subroutine add_field

  end subroutine write_history

  !> Add the coordinates of `state` to `file`. The time bounds cover the last `step_count` steps.
  subroutine add_coordinates(file, state, step_count)
    type(output_file_t), intent(inout) :: file
    type(model_t), intent(in) :: state
    integer, intent(in) :: step_count
    real(dp), parameter :: p0_hpa = p0/100
    integer :: i

    associate (grid => state%grid, mu => state%transform%mu, weights => state%transform%weights, &
               midpoints => compute_midpoints(state%grid%level_count), &
               interfaces => compute_interfaces(state%grid%level_count))
      call file%add_dimension("time", unlimited)
      call file%add_dimension("nbnd", 2)
      call file%add_dimension("lev", grid%level_count)
      call file%add_dimension("ilev", grid%level_count + 1)
      call file%add_dimension("lat", grid%nlat)
      call file%add_dimension("lon", grid%nlon)
      call file%add_variable("time", "time", [state%step*dtime/seconds_per_day], &
                             "days since 0001-01-01 00:00:00", "time")
      call file%add_attribute("calendar", "noleap")
      call file%add_attribute("bounds", "time_bnds")
      call file%add_variable("time_bnds", "nbnd time", &
                             [state%step - step_count, state%step]*dtime/seconds_per_day, "", &
                             "time interval endpoints")
      call file%add_variable("lon", "lon", [(360.0_dp*i/grid%nlon, i=0, grid%nlon - 1)], &
                             "degrees_east", "longitude")
      call file%add_variable("lat", "lat", asin([-mu, mu(grid%pair_count:1:-1)])*180/pi, &
                             "degrees_north", "latitude")
      call file%add_variable("gw", "lat", [weights, weights(grid%pair_count:1:-1)], "", &
                             "gauss weights")
      call file%add_variable("lev", "lev", p0_hpa*midpoints, "hPa", "hybrid level at midpoints")
      call file%add_attribute("positive", "down")
      call file%add_variable("ilev", "ilev", p0_hpa*interfaces, "hPa", "hybrid level at interfaces")
      call file%add_attribute("positive", "down")
      call file%add_variable("hyam", "lev", 0*midpoints, "", &
                             "hybrid A coefficient at layer midpoints")
      call file%add_variable("hybm", "lev", midpoints, "", &
                             "hybrid B coefficient at layer midpoints")
      call file%add_variable("hyai", "ilev", 0*interfaces, "", &
                             "hybrid A coefficient at layer interfaces")
      call file%add_variable("hybi", "ilev", interfaces, "", &
                             "hybrid B coefficient at layer interfaces")
      call file%add_variable("P0", "", [p0], "Pa", "reference pressure")
      call file%add_variable("mdt", "", [dtime], "s", "timestep")
    end associate
  end subroutine add_coordinates

end module history
