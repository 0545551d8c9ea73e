!> Array dimensions and the domain decomposition.
!>
!> A column holds the levels from the top down, then one surface value, then padding to a whole
!> number of vectors. The surface value lets two-dimensional fields share the transforms.
!> A slice is one vector of every column of one field: the unit of work of a transform.
!>
!> The ranks form `group_count` groups of `group_size` ranks. A group owns a range of latitude pairs
!> on the grid and a subset of the zonal wavenumbers in spectral space; either may be empty. Each of
!> its ranks owns the same range of vectors of every column, so the transforms exchange nothing
!> between levels. Ranks with the same levels are consecutive, which keeps the transposes, the bulk
!> of the traffic, within a node if they fit on one.
module layout
  use communicators, only: communicator_t, create_communicator
  use kinds, only: lanes
  use parallel, only: abort_run, format_integer, invalid_input, rank
  implicit none (type, external)
  private
  public :: layout_t, create_layout, strip_range_t, get_block_index, get_lane, get_vector

  !> Consecutive strips of a group, and their points.
  type :: strip_range_t
    integer :: first_strip, last_strip, first_point, last_point
    !> The points before the first strip. The nonlinear terms of point p are stored at p minus this,
    !> so that successive ranges reuse memory that is in cache.
    integer :: point_offset
  end type strip_range_t

  type :: layout_t
    integer :: truncation, level_count, nlon, nlat
    integer :: pair_count                    !< latitudes in one hemisphere
    integer :: vector_count, column_length   !< vectors and values in a padded column
    integer :: surface                       !< index of the surface value in a column
    integer :: group_count, group_size
    integer :: group, rank_in_group          !< of this rank, from 0
    type(communicator_t) :: group_communicator  !< the ranks with this rank's columns
    type(communicator_t) :: level_communicator  !< the ranks with this rank's levels, by group
    integer, allocatable :: vector_owner(:)  !< (vector) its rank in each group
    integer :: first_vector, last_vector, local_vector_count  !< this rank's part of a column
    integer :: first_index, last_index       !< the same part, in values
    integer :: last_level                    !< `last_index`, without the surface value and padding
    integer :: last_level_vector             !< the vector of `last_level`
    logical :: has_surface                   !< whether that part has the surface value
    integer :: first_pair, last_pair         !< the group's latitude pairs
    !> The pairs that pass together from the inverse to the forward FFT. A single pair stays in
    !> cache meanwhile, but a group of several ranks would synchronise for each.
    integer :: pairs_per_batch
    integer, allocatable :: owner_group(:)   !< (0:truncation) of each zonal wavenumber
    !> The group's spectral points are stored in one strip per zonal wavenumber m, from n = m to
    !> truncation + 1 (which the winds need), padded to an even length.
    integer, allocatable :: strip_m(:), strip_start(:)
    integer, allocatable :: m(:), n(:)       !< (point_count) zonal and total wavenumber
    integer :: point_count                   !< this group's spectral points
    type(strip_range_t) :: all_strips
    !> The ranges that pass together from analysis through the time step to synthesis: single
    !> strips, or all if the group has several ranks.
    type(strip_range_t), allocatable :: strip_ranges(:)
  contains
    procedure :: get_latitude_index
  end type layout_t

  integer, parameter :: min_nlon = 16  !< the shortest FFT
  integer, parameter :: max_pairs_per_batch = 4  !< whose rows fit in 512 KB of cache at T42

contains

  !> Return this rank's layout for triangular `truncation` and `level_count` levels, among
  !> `group_count` groups of `group_size` ranks. The grid is alias-free for quadratic terms.
  type(layout_t) function create_layout(truncation, level_count, group_count, group_size) &
    result(self)
    integer, intent(in) :: truncation, level_count, group_count, group_size
    integer :: m, i, strip

    self%truncation = truncation
    self%level_count = level_count
    self%nlon = min_nlon
    do while (self%nlon < 3*truncation + 1)
      self%nlon = 2*self%nlon
    end do
    self%nlat = self%nlon/2
    self%pair_count = self%nlat/2
    self%surface = level_count + 1
    self%vector_count = level_count/lanes + 1
    self%column_length = self%vector_count*lanes
    if (group_size > self%vector_count) then
      call abort_run(invalid_input, "team must not exceed the number of vectors in a column, " &
                     //format_integer(self%vector_count))
    end if

    self%group_count = group_count
    self%group_size = group_size
    self%group = mod(rank, group_count)
    self%rank_in_group = rank/group_count
    self%group_communicator = create_communicator(self%group, group_size)
    self%level_communicator = create_communicator(self%rank_in_group, group_count)
    call distribute_levels(self)
    self%first_pair = get_block_start(self%group, group_count, self%pair_count)
    self%last_pair = get_block_start(self%group + 1, group_count, self%pair_count) - 1
    self%pairs_per_batch = 1
    if (group_size > 1) then
      self%pairs_per_batch = select_batch_size(self%last_pair - self%first_pair + 1)
    end if

    call distribute_wavenumbers(self)
    self%strip_m = pack([(m, m=0, truncation)], self%owner_group == self%group)
    self%strip_start = [1]
    allocate (self%m(0), self%n(0))
    do strip = 1, size(self%strip_m)
      m = self%strip_m(strip)
      self%m = [self%m, spread(m, 1, get_strip_length(m, truncation))]
      self%n = [self%n, (m + i, i=0, get_strip_length(m, truncation) - 1)]
      self%strip_start = [self%strip_start, size(self%n) + 1]
    end do
    self%point_count = size(self%n)
    self%all_strips = strip_range_t(1, size(self%strip_m), 1, self%point_count, 0)
    if (group_size == 1) then
      self%strip_ranges = [(strip_range_t(strip, strip, self%strip_start(strip), &
                                          self%strip_start(strip + 1) - 1, &
                                          self%strip_start(strip) - 1), &
                            strip=1, size(self%strip_m))]
    else
      self%strip_ranges = [self%all_strips]
    end if
  end function create_layout

  !> Return the index, from the south pole, of latitude `pair` in `hemisphere` (1 north, 2 south).
  pure integer function get_latitude_index(self, hemisphere, pair) result(latitude)
    class(layout_t), intent(in) :: self
    integer, intent(in) :: hemisphere, pair

    latitude = merge(self%nlat + 1 - pair, pair, hemisphere == 1)
  end function get_latitude_index

  !> Set `self%vector_owner` and this rank's part of a column. The parts are numbered upwards, so
  !> that rank 0 has the surface value.
  subroutine distribute_levels(self)
    type(layout_t), intent(inout) :: self
    integer :: vector

    self%vector_owner = get_block_index([(vector, vector=self%vector_count, 1, -1)], &
                                        self%group_size, self%vector_count)
    self%first_vector = findloc(self%vector_owner, self%rank_in_group, dim=1)
    self%local_vector_count = count(self%vector_owner == self%rank_in_group)
    self%last_vector = self%first_vector + self%local_vector_count - 1
    self%first_index = lanes*(self%first_vector - 1) + 1
    self%last_index = lanes*self%last_vector
    self%last_level = min(self%last_index, self%level_count)
    self%last_level_vector = get_vector(self%last_level)
    self%has_surface = self%last_vector == self%vector_count
  end subroutine distribute_levels

  !> Set `self%owner_group` greedily: the longest strip first, each to the least loaded group.
  subroutine distribute_wavenumbers(self)
    type(layout_t), intent(inout) :: self
    integer :: point_counts(self%group_count), m, least_loaded

    allocate (self%owner_group(0:self%truncation))
    point_counts = 0
    do m = 0, self%truncation
      least_loaded = minloc(point_counts, dim=1)
      self%owner_group(m) = least_loaded - 1
      point_counts(least_loaded) = point_counts(least_loaded) + get_strip_length(m, self%truncation)
    end do
  end subroutine distribute_wavenumbers

  !> Return the largest divisor of `pair_count` up to `max_pairs_per_batch`, or 1 if it is 0.
  pure integer function select_batch_size(pair_count) result(batch_size)
    integer, intent(in) :: pair_count

    batch_size = max(1, min(pair_count, max_pairs_per_batch))
    do while (mod(pair_count, batch_size) /= 0)
      batch_size = batch_size - 1
    end do
  end function select_batch_size

  !> Return the number of points from n = `m` to `truncation` + 1, rounded up to an even number.
  pure integer function get_strip_length(m, truncation) result(length)
    integer, intent(in) :: m, truncation

    length = 2*((truncation - m + 3)/2)
  end function get_strip_length

  !> Return the first item, from 1, of block `block_index`, from 0, when `item_count` items are
  !> divided into `block_count` contiguous blocks.
  elemental integer function get_block_start(block_index, block_count, item_count) result(first)
    integer, intent(in) :: block_index, block_count, item_count

    first = (block_index*item_count + block_count - 1)/block_count + 1
  end function get_block_start

  !> Return the block, from 0, that contains `item`, from 1, when `item_count` items are divided
  !> into `block_count` contiguous blocks.
  elemental integer function get_block_index(item, block_count, item_count) result(block_index)
    integer, intent(in) :: item, block_count, item_count

    block_index = (item - 1)*block_count/item_count
  end function get_block_index

  !> Return the vector of a column, from 1, that contains `level`.
  elemental integer function get_vector(level) result(vector)
    integer, intent(in) :: level

    vector = (level - 1)/lanes + 1
  end function get_vector

  !> Return the index of `level`, from 1, within its vector.
  elemental integer function get_lane(level) result(lane)
    integer, intent(in) :: level

    lane = mod(level - 1, lanes) + 1
  end function get_lane

end module layout
