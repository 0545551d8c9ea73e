!> Running sums of the history fields on the grid, always in double precision.
module accumulators
  use constants, only: p0, reference_temperature
  use field_indices, only: temperature, wind_u, wind_v
  use kinds, only: dp, lanes, wp
  use layout, only: get_lane, get_vector, layout_t
  use parallel, only: abort_run, invalid_input, reduce_sum
  use storage, only: get_log_pressure, row_t
  implicit none (type, external)
  private
  public :: accumulator_t, create_accumulator, surface_pressure_index

  integer, parameter :: surface_pressure_index = 0  !< the field index that selects PS

  !> A history field is one model field, or the product of two.
  type :: history_field_t
    character(len=2) :: name
    integer :: factors(2)  !< indices of the model fields; the second is 0 if there is no product
    character(len=8) :: units
    character(len=32) :: long_name
  end type history_field_t

  type(history_field_t), parameter :: available_fields(*) = [ &
    history_field_t("T", [temperature, 0], "K", "Temperature"), &
    history_field_t("U", [wind_u, 0], "m/s", "Zonal wind"), &
    history_field_t("V", [wind_v, 0], "m/s", "Meridional wind"), &
    history_field_t("TT", [temperature, temperature], "K2", "Temperature squared"), &
    history_field_t("UU", [wind_u, wind_u], "m2/s2", "Zonal wind squared"), &
    history_field_t("VV", [wind_v, wind_v], "m2/s2", "Meridional wind squared"), &
    history_field_t("VT", [wind_v, temperature], "K m/s", "Meridional heat transport"), &
    history_field_t("VU", [wind_v, wind_u], "m2/s2", "Meridional flux of zonal wind")]

  type :: accumulator_t
    type(layout_t) :: grid
    real(dp), allocatable :: secant(:)                  !< (pair) 1/cos(latitude)
    type(history_field_t), allocatable :: fields(:)
    !> (lanes, hemisphere, lon, vector, pair, field), as in a row
    real(dp), allocatable :: sums(:, :, :, :, :, :)
    real(dp), allocatable :: pressure_sums(:, :, :)     !< (hemisphere, lon, pair) Pa
  contains
    procedure :: add_row, reset_sums, gather_sum, scatter_sum
  end type accumulator_t

contains

  !> Return zeroed sums of PS and the history fields `names(:)`, on this rank's part of `grid`.
  !> `mu(pair)` is sin(latitude).
  type(accumulator_t) function create_accumulator(grid, mu, names) result(self)
    type(layout_t), intent(in) :: grid
    real(dp), intent(in) :: mu(:)
    character(len=*), intent(in) :: names(:)
    integer :: i

    do i = 1, size(names)
      if (all(names(i) /= [character(len=2) :: available_fields%name, "PS", ""])) then
        call abort_run(invalid_input, "fincl: unknown history field "//trim(names(i)))
      end if
    end do
    self%grid = grid
    self%secant = 1/sqrt(1 - mu**2)
    self%fields = pack(available_fields, &
                       [(any(names == available_fields(i)%name), i=1, size(available_fields))])
    allocate (self%sums(lanes, 2, grid%nlon, grid%first_vector:grid%last_vector, &
                        grid%first_pair:grid%last_pair, size(self%fields)))
    allocate (self%pressure_sums(2, grid%nlon, grid%first_pair:grid%last_pair))
    call self%reset_sums()
  end function create_accumulator

  !> Set all sums of `self` to zero.
  subroutine reset_sums(self)
    class(accumulator_t), intent(inout) :: self

    self%sums = 0
    self%pressure_sums = 0
  end subroutine reset_sums

  !> Add latitude `pair` to the sums, from its gridded `fields`.
  subroutine add_row(self, pair, fields)
    class(accumulator_t), intent(inout) :: self
    integer, intent(in) :: pair
    type(row_t), intent(in) :: fields
    real(dp) :: scales(2), offsets(2)
    real(wp) :: pressure_ratio(2, self%grid%nlon)
    integer :: i, vector, nlon

    nlon = self%grid%nlon
    do i = 1, size(self%fields)
      associate (factors => self%fields(i)%factors)
        scales = merge(1.0_dp, self%secant(pair), factors == temperature)
        offsets = merge(reference_temperature, 0.0_dp, factors == temperature)
        do vector = self%grid%first_vector, self%grid%last_level_vector
          call add_values(2*lanes*nlon, factors(2) > 0, scales, offsets, &
                          fields%values(:, :, :nlon, vector, factors(1)), &
                          fields%values(:, :, :nlon, vector, max(factors(2), 1)), &
                          self%sums(:, :, :, vector, pair, i))
        end do
      end associate
    end do
    if (.not. self%grid%has_surface) return
    pressure_ratio = exp(get_log_pressure(fields, self%grid))
    self%pressure_sums(:, :, pair) = self%pressure_sums(:, :, pair) + p0*real(pressure_ratio, dp)
  end subroutine add_row

  !> Add `a`, or `a` times `b` if `is_product`, to `sums`, each of `length` values.
  !> Factor i is first converted to physical units as `scales(i)` x + `offsets(i)`.
  pure subroutine add_values(length, is_product, scales, offsets, a, b, sums)
    integer, intent(in) :: length
    logical, intent(in) :: is_product
    real(dp), intent(in) :: scales(2), offsets(2)
    real(wp), intent(in) :: a(length), b(length)
    real(dp), intent(inout) :: sums(length)

    if (is_product) then
      sums = sums + (scales(1)*a + offsets(1))*(scales(2)*b + offsets(2))
    else
      sums = sums + (scales(1)*a + offsets(1))
    end if
  end subroutine add_values

  !> Return on rank 0 the sum of field `field_index` as a flat (lon, lat, level), with latitudes
  !> from south to north. PS has one level. Collective.
  function gather_sum(self, field_index) result(flat)
    class(accumulator_t), intent(in) :: self
    integer, intent(in) :: field_index
    real(dp), allocatable, target :: flat(:)
    real(dp), pointer, contiguous :: global_sum(:, :, :)
    integer :: level_count, pair, hemisphere, latitude, k

    associate (grid => self%grid, is_pressure => field_index == surface_pressure_index)
      level_count = merge(1, grid%level_count, is_pressure)
      allocate (flat(grid%nlon*grid%nlat*level_count), source=0.0_dp)
      global_sum(1:grid%nlon, 1:grid%nlat, 1:level_count) => flat
      do pair = grid%first_pair, grid%last_pair
        do hemisphere = 1, 2
          latitude = grid%get_latitude_index(hemisphere, pair)
          associate (row => global_sum(:, latitude, :))
            if (is_pressure) then
              row(:, 1) = self%pressure_sums(hemisphere, :, pair)
            else
              do k = grid%first_index, grid%last_level
                row(:, k) = self%sums(get_lane(k), hemisphere, :, get_vector(k), pair, field_index)
              end do
            end if
          end associate
        end do
      end do
    end associate
    call reduce_sum(size(flat), flat)
  end function gather_sum

  !> Set this rank's part of field `field_index` from `global_sum(lon, lat, level)`, which every
  !> rank has. This is the inverse of `gather_sum`.
  subroutine scatter_sum(self, field_index, global_sum)
    class(accumulator_t), intent(inout) :: self
    integer, intent(in) :: field_index
    real(dp), intent(in) :: global_sum(:, :, :)
    integer :: pair, hemisphere, latitude, k

    associate (grid => self%grid)
      do pair = grid%first_pair, grid%last_pair
        do hemisphere = 1, 2
          latitude = grid%get_latitude_index(hemisphere, pair)
          associate (row => global_sum(:, latitude, :))
            if (field_index == surface_pressure_index) then
              if (grid%has_surface) self%pressure_sums(hemisphere, :, pair) = row(:, 1)
            else
              do k = grid%first_index, grid%last_level
                self%sums(get_lane(k), hemisphere, :, get_vector(k), pair, field_index) = row(:, k)
              end do
            end if
          end associate
        end do
      end do
    end associate
  end subroutine scatter_sum

end module accumulators
