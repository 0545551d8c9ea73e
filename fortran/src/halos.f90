!> The values on the grid that a rank needs from the other ranks of its group, which have the other
!> levels of its columns. A column is numbered by hemisphere within longitude.
module halos
  use communicators, only: shared_array_t
  use field_indices, only: temperature, wind_v
  use kinds, only: lanes, wp
  use layout, only: get_lane, layout_t
  use storage, only: row_t
  use transposes, only: create_all_gather, create_transpose, transpose_t
  implicit none (type, external)
  private
  public :: halo_t, create_halo

  type :: halo_t
    type(layout_t) :: grid
    !> (column, temperature:wind_v, pair in the batch): q and its gradient; T, U and V next to this
    !> rank's levels; and T, U and V at its own first and last level, where another rank reads them.
    real(wp), pointer, contiguous, dimension(:, :, :) :: surface => null(), &
      level_above => null(), level_below => null(), first_level => null(), last_level => null()
    type(shared_array_t) :: boundaries  !< the memory of those, for the whole group
    !> (column, pair in the batch, vector) the mass divergence, summed over the vector's levels
    real(wp), pointer, contiguous :: vector_sums(:, :, :) => null()
    type(shared_array_t) :: sums  !< their memory
    type(transpose_t) :: boundary_transpose, sum_transpose
  contains
    procedure :: store_boundaries, exchange_boundaries, exchange_vector_sums
  end type halo_t

contains

  !> Return the halo of one batch of latitude pairs of `grid`. Collective within the group.
  type(halo_t) function create_halo(grid) result(self)
    type(layout_t), intent(in) :: grid
    real(wp), pointer, contiguous :: cells(:, :, :, :)
    integer :: i

    self%grid = grid
    associate (group => grid%group_communicator, last_rank => grid%group_size - 1, &
               plane_length => 2*grid%nlon*grid%pairs_per_batch)
      ! Cell 0 is the surface. Rank i - 1, which is below rank i, sends it cell 2 i - 1 and receives
      ! cell 2 i.
      self%boundaries = group%allocate_shared(3*plane_length*(2*last_rank + 1))
      cells(1:2*grid%nlon, temperature:wind_v, 1:grid%pairs_per_batch, 0:2*last_rank) => &
        self%boundaries%flat
      self%boundary_transpose = create_transpose( &
        group, 3*plane_length, sender=[0, (i - 1, i, i=1, last_rank)], &
        first_reader=[0, (i, i - 1, i=1, last_rank)], &
        last_reader=[last_rank, (i, i - 1, i=1, last_rank)])
      self%surface(1:, temperature:, 1:) => cells(:, :, :, 0)
      i = grid%rank_in_group
      if (i > 0) self%level_below => cells(:, :, :, 2*i - 1)
      if (i > 0) self%last_level => cells(:, :, :, 2*i)
      if (i < last_rank) self%first_level => cells(:, :, :, 2*i + 1)
      if (i < last_rank) self%level_above => cells(:, :, :, 2*i + 2)

      self%sums = group%allocate_shared(plane_length*grid%vector_count)
      self%vector_sums(1:2*grid%nlon, 1:grid%pairs_per_batch, 1:grid%vector_count) => self%sums%flat
      self%sum_transpose = create_all_gather(group, plane_length, grid%vector_owner)
    end associate
  end function create_halo

  !> Copy this rank's boundary values from `row` to `batch_index` of the halo.
  subroutine store_boundaries(self, batch_index, row)
    class(halo_t), intent(inout) :: self
    integer, intent(in) :: batch_index
    type(row_t), intent(in) :: row

    associate (grid => self%grid)
      if (grid%first_vector > 1) then
        call copy_level(1, grid%first_vector, self%first_level(:, :, batch_index))
      end if
      if (grid%has_surface) then
        call copy_level(get_lane(grid%surface), grid%last_vector, self%surface(:, :, batch_index))
      else
        call copy_level(lanes, grid%last_vector, self%last_level(:, :, batch_index))
      end if
    end associate

  contains

    !> Copy T, U and V at `lane` of `vector` of the row to `destination`.
    subroutine copy_level(lane, vector, destination)
      integer, intent(in) :: lane, vector
      real(wp), intent(out) :: destination(2, self%grid%nlon, temperature:wind_v)

      destination = row%values(lane, :, :self%grid%nlon, vector, temperature:wind_v)
    end subroutine copy_level

  end subroutine store_boundaries

  !> Make the stored boundary values available to their readers. Collective within the group.
  subroutine exchange_boundaries(self)
    class(halo_t), intent(inout) :: self

    call self%boundary_transpose%exchange_cells(self%boundaries)
  end subroutine exchange_boundaries

  !> Make `self%vector_sums` available to every rank. Collective within the group.
  subroutine exchange_vector_sums(self)
    class(halo_t), intent(inout) :: self

    call self%sum_transpose%exchange_cells(self%sums)
  end subroutine exchange_vector_sums

end module halos
