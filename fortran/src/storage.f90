!> The storage of this rank's levels of the fields, in spectral space and on the grid.
module storage
  use field_indices, only: temperature
  use kinds, only: lanes, wp
  use layout, only: get_lane, layout_t
  use memory, only: allocate_aligned
  implicit none (type, external)
  private
  public :: columns_t, create_columns, row_t, create_row, get_log_pressure

  !> Spectral fields, stored by column.
  type :: columns_t
    !> (first_index:last_index, re:im, 0:point_count + padding_points, field)
    real(wp), pointer, contiguous :: values(:, :, :, :) => null()
    real(wp), pointer, contiguous :: flat(:) => null()  !< the same memory
  end type columns_t

  !> The fields of one latitude pair, stored by slice, so that an FFT uses whole cache lines.
  type :: row_t
    !> (lanes, north:south, nlon + padding_points, first_vector:last_vector, field)
    real(wp), pointer, contiguous :: values(:, :, :, :, :) => null()
    real(wp), pointer, contiguous :: flat(:) => null()  !< the same memory
  end type row_t

  !> Points after the last. In spectral space, where point 0 is also padding, stencils and tiles
  !> then need no remainder loop. On the grid, the slices then map to different cache sets.
  integer, parameter, public :: padding_points = 9

contains

  !> Return zeroed storage for `variable_count` spectral fields of `grid`.
  type(columns_t) function create_columns(grid, variable_count) result(self)
    type(layout_t), intent(in) :: grid
    integer, intent(in) :: variable_count

    associate (last_point => grid%point_count + padding_points)
      self%flat => allocate_aligned(2*lanes*grid%local_vector_count*(last_point + 1)*variable_count)
      self%values(grid%first_index:grid%last_index, 1:2, 0:last_point, 1:variable_count) => &
        self%flat
    end associate
  end function create_columns

  !> Return zeroed storage for `variable_count` fields on one latitude pair of `grid`.
  type(row_t) function create_row(grid, variable_count) result(self)
    type(layout_t), intent(in) :: grid
    integer, intent(in) :: variable_count

    associate (last_lon => grid%nlon + padding_points)
      self%flat => allocate_aligned(2*lanes*grid%local_vector_count*last_lon*variable_count)
      self%values(1:lanes, 1:2, 1:last_lon, grid%first_vector:grid%last_vector, &
                  1:variable_count) => self%flat
    end associate
  end function create_row

  !> Return q = ln(ps/p0) in `row` of `grid`, as (hemisphere, lon). Requires `has_surface`.
  pure function get_log_pressure(row, grid) result(q)
    type(row_t), intent(in) :: row
    type(layout_t), intent(in) :: grid
    real(wp) :: q(2, grid%nlon)

    q = row%values(get_lane(grid%surface), :, :grid%nlon, grid%vector_count, temperature)
  end function get_log_pressure

end module storage
