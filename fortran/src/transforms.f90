!> Distributed spherical-harmonic transforms.
!>
!> Spectral fields are transformed to a buffer of Fourier coefficients, and from there to the grid
!> one latitude pair (a row) at a time, so that a row stays in cache from its inverse FFT to its
!> forward FFT. A time step calls `synthesize_fourier` and `transpose_to_rows`, then
!> `synthesize_row` and `analyze_row` for each of the rank's pairs, then `transpose_to_strips` and
!> `analyze_fourier`. The two transposes are collective among the ranks with the same levels.
module transforms
  use communicators, only: shared_array_t
  use constants, only: earth_radius
  use field_indices, only: field_count, flux_u, flux_v, heating, surface_fields, surface_terms
  use fourier, only: create_fft, fft_t
  use fourier_cells, only: combine_parities, mirror_zonal_mean, separate_parities, &
    subtract_zonal_derivative
  use gaussian, only: compute_gaussian_latitudes, compute_legendre_functions
  use kinds, only: dp, lanes, wp
  use memory, only: allocate_aligned
  use layout, only: get_block_index, layout_t, strip_range_t
  use legendre, only: analyze_strip, synthesize_strip
  use storage, only: columns_t, padding_points, row_t
  use transposes, only: create_transpose, no_rank, transpose_t
  implicit none (type, external)
  private
  public :: transform_t, create_transform

  !> Vectors in a cell of the Fourier buffer: two complex values; see module fourier_cells.
  integer, parameter :: cell_vectors = 4
  !> Smaller values of P(m, n) are set to zero, so that no product underflows.
  real(dp), parameter :: min_legendre_value = 1e-20_dp

  !> This rank's part of the inverse (synthesis) or the forward (analysis) transform.
  type :: direction_t
    !> Of each field, the vectors that are transformed, and the slices before them in the buffer. A
    !> vector without levels is transformed only if the field has a surface value.
    integer :: vector_counts(field_count), slice_offsets(field_count), slice_count
    type(transpose_t) :: transpose
    type(fft_t), allocatable :: ffts(:)  !< (pair)
  end type direction_t

  type :: transform_t
    type(layout_t) :: grid
    real(dp), allocatable :: mu(:), weights(:)  !< (pair) sin(latitude) and Gaussian weight
    real(wp), allocatable :: scaled_weights(:)  !< (pair) including the FFT's normalisation
    real(wp), allocatable :: p(:, :)            !< (pair, point) Legendre functions
    !> (0:truncation) Poleward of this pair, P(m, n) is below round-off and m is not transformed.
    integer, allocatable :: first_pair(:)
    type(direction_t) :: inverse, forward
    !> (lanes, cell_vectors, slice, pair, m). The extra m = truncation + 1 supplies the zero padding
    !> and receives the truncated wavenumbers. With m outermost, hardware prefetching loads few
    !> cache lines that another rank is writing.
    type(shared_array_t) :: fourier
    integer :: pair_stride, m_stride  !< cells; odd, to avoid cache conflicts
    real(wp), pointer, contiguous :: workspace(:) => null()
  contains
    procedure :: synthesize_fourier, transpose_to_rows, synthesize_row
    procedure :: analyze_row, transpose_to_strips, analyze_fourier, release_buffer
  end type transform_t

contains

  !> Return the transform on `grid`.
  type(transform_t) function create_transform(grid) result(self)
    type(layout_t), intent(in) :: grid
    real(dp), allocatable :: p(:, :)
    integer :: strip

    self%grid = grid
    call compute_gaussian_latitudes(grid%pair_count, self%mu, self%weights)
    self%scaled_weights = real(self%weights/(4*grid%nlon), wp)
    allocate (self%p(grid%pair_count, grid%point_count + padding_points), source=0.0_wp)
    do strip = 1, size(grid%strip_m)
      associate (first => grid%strip_start(strip), last => grid%strip_start(strip + 1) - 1)
        p = compute_legendre_functions(self%mu, grid%strip_m(strip), last - first + 1)
        self%p(:, first:last) = real(merge(p, 0.0_dp, abs(p) > min_legendre_value), wp)
      end associate
    end do
    allocate (self%first_pair(0:grid%truncation))
    self%first_pair = find_first_pairs(self%mu, grid%truncation)
    self%workspace => allocate_aligned(2*lanes*grid%nlon)

    self%inverse = create_direction(grid, surface_fields)
    self%forward = create_direction(grid, surface_terms)
    self%pair_stride = ior(max(self%inverse%slice_count, self%forward%slice_count), 1)
    self%m_stride = self%pair_stride*grid%pair_count + 1
    call plan_ffts(self)

    self%fourier = &
      grid%level_communicator%allocate_shared(get_cell_index(self, grid%truncation + 2, 1, 1) - 1)
    self%inverse%transpose = create_fourier_transpose(self, is_inverse=.true.)
    self%forward%transpose = create_fourier_transpose(self, is_inverse=.false.)
  end function create_transform

  !> Return a direction with the slices of `grid` counted, but not yet planned. The fields
  !> `surface_indices(:)` have a surface value.
  pure type(direction_t) function create_direction(grid, surface_indices) result(self)
    type(layout_t), intent(in) :: grid
    integer, intent(in) :: surface_indices(:)
    integer :: field

    self%vector_counts = grid%last_level_vector - grid%first_vector + 1
    self%vector_counts(surface_indices) = grid%local_vector_count
    self%slice_offsets = [(sum(self%vector_counts(:field - 1)), field=1, field_count)]
    self%slice_count = sum(self%vector_counts)
  end function create_direction

  !> Return for each m from 0 to `truncation` the first of the latitudes `mu(pair)`, from the pole,
  !> at which any P(m, n) exceeds round-off.
  pure function find_first_pairs(mu, truncation) result(first_pairs)
    real(dp), intent(in) :: mu(:)
    integer, intent(in) :: truncation
    integer :: first_pairs(0:truncation), m
    real(dp) :: amplitude(size(mu))

    do m = 0, truncation
      amplitude = maxval(abs(compute_legendre_functions(mu, m, truncation + 2 - m)), dim=2)
      ! The nonlinear terms are divided by cos(latitude)^2.
      first_pairs(m) = findloc(amplitude > epsilon(1.0_wp)*(1 - mu**2), .true., dim=1)
    end do
  end function find_first_pairs

  !> Plan the FFTs of `self` between the Fourier buffer and a row, for each of this rank's pairs.
  subroutine plan_ffts(self)
    type(transform_t), intent(inout) :: self
    integer, dimension(0:self%grid%nlon - 1) :: lon_offsets, wave_offsets  !< in vectors
    integer :: i, m, pair, zero_offset

    associate (grid => self%grid, stride => cell_vectors*self%m_stride)
      allocate (self%inverse%ffts(grid%first_pair:grid%last_pair))
      allocate (self%forward%ffts(grid%first_pair:grid%last_pair))
      lon_offsets = [(2*i, i=0, grid%nlon - 1)]
      zero_offset = stride*(grid%truncation + 1)
      do pair = grid%first_pair, grid%last_pair
        wave_offsets = zero_offset
        do m = 0, grid%truncation
          if (pair < self%first_pair(m)) cycle
          wave_offsets(modulo(-m, grid%nlon)) = stride*m + 2
          wave_offsets(m) = stride*m
        end do
        self%inverse%ffts(pair) = create_fft(wave_offsets, lon_offsets, self%workspace)
        ! The FFT has one sign, so the forward transform returns z(m) at index -m.
        where (wave_offsets == zero_offset) wave_offsets = zero_offset + 2
        self%forward%ffts(pair) = create_fft( &
          lon_offsets, [wave_offsets(0), wave_offsets(grid%nlon - 1:1:-1)], self%workspace)
      end do
    end associate
  end subroutine plan_ffts

  !> Return the transpose of the Fourier buffer: from the owners of the wavenumbers to those of
  !> the latitudes if `is_inverse`, otherwise back.
  type(transpose_t) function create_fourier_transpose(self, is_inverse) result(transpose)
    type(transform_t), intent(in) :: self
    logical, intent(in) :: is_inverse
    integer, allocatable :: sender(:), reader(:)
    integer :: m, slice, pair, cell, strip_owner, pair_owner

    associate (grid => self%grid)
      allocate (sender(self%m_stride*(grid%truncation + 1)), source=no_rank)
      reader = sender
      do m = 0, grid%truncation
        strip_owner = grid%owner_group(m)
        do slice = 1, merge(self%inverse%slice_count, self%forward%slice_count, is_inverse)
          do pair = self%first_pair(m), grid%pair_count
            cell = get_cell_index(self, m, slice, pair)/(cell_vectors*lanes) + 1
            pair_owner = get_block_index(pair, grid%group_count, grid%pair_count)
            sender(cell) = merge(strip_owner, pair_owner, is_inverse)
            reader(cell) = merge(pair_owner, strip_owner, is_inverse)
          end do
        end do
      end do
    end associate
    transpose = create_transpose(self%grid%level_communicator, cell_vectors*lanes, sender, reader, &
                                 reader)
  end function create_fourier_transpose

  !> Return the index in the Fourier buffer of the cell of wavenumber `m`, `slice` and `pair`.
  pure integer function get_cell_index(self, m, slice, pair) result(first)
    type(transform_t), intent(in) :: self
    integer, intent(in) :: m, slice, pair

    first = 1 + cell_vectors*lanes*(slice - 1 + self%pair_stride*(pair - 1) + self%m_stride*m)
  end function get_cell_index

  !> Return the index in `columns%flat` of this rank's `vector`, from 1, of `field` at `point`.
  pure integer function get_column_index(columns, vector, point, field) result(first)
    type(columns_t), intent(in) :: columns
    integer, intent(in) :: vector, point, field

    first = 1 + lanes*(vector - 1) &
            + 2*size(columns%values, 1)*(point + size(columns%values, 3)*(field - 1))
  end function get_column_index

  !> Return the index in `row%flat` of this rank's `vector`, from 1, of `field`.
  pure integer function get_row_index(row, vector, field) result(first)
    type(row_t), intent(in) :: row
    integer, intent(in) :: vector, field

    first = 1 + 2*lanes*size(row%values, 3)*(vector - 1 + size(row%values, 4)*(field - 1))
  end function get_row_index

  !> Store the inverse Legendre transform of `strips` of `spectral` in the Fourier buffer.
  subroutine synthesize_fourier(self, strips, spectral)
    class(transform_t), intent(inout) :: self
    type(strip_range_t), intent(in) :: strips
    type(columns_t), intent(in) :: spectral
    integer :: field, vector, slice, strip, m, first, degree_count

    do strip = strips%first_strip, strips%last_strip
      m = self%grid%strip_m(strip)
      first = self%grid%strip_start(strip)
      degree_count = self%grid%strip_start(strip + 1) - first
      do field = 1, field_count
        do vector = 1, self%inverse%vector_counts(field)
          slice = self%inverse%slice_offsets(field) + vector
          call synthesize_strip( &
            self%first_pair(m), self%grid%pair_count, degree_count, self%grid%local_vector_count, &
            self%pair_stride, self%p(:, first:), &
            spectral%flat(get_column_index(spectral, vector, first, field):), &
            self%fourier%flat(get_cell_index(self, m, slice, 1):))
        end do
      end do
    end do
  end subroutine synthesize_fourier

  !> Make the synthesised Fourier coefficients available to the owners of the latitude pairs.
  subroutine transpose_to_rows(self)
    class(transform_t), intent(inout) :: self

    call self%inverse%transpose%exchange_cells(self%fourier)
  end subroutine transpose_to_rows

  !> Fill `row` with the inverse FFT of latitude `pair` of the Fourier buffer.
  subroutine synthesize_row(self, pair, row)
    class(transform_t), intent(inout) :: self
    integer, intent(in) :: pair
    type(row_t), intent(inout) :: row
    integer :: field, vector, slice, m

    do m = 0, self%grid%truncation
      if (pair < self%first_pair(m)) cycle
      call combine_parities(self%inverse%slice_count, &
                            self%fourier%flat(get_cell_index(self, m, 1, pair):))
    end do
    do field = 1, field_count
      do vector = 1, self%inverse%vector_counts(field)
        slice = self%inverse%slice_offsets(field) + vector
        call self%inverse%ffts(pair)%execute_fft( &
          self%fourier%flat(get_cell_index(self, 0, slice, pair):), &
          row%flat(get_row_index(row, vector, field):))
      end do
    end do
  end subroutine synthesize_row

  !> Store the forward FFT of `row` as latitude `pair` of the Fourier buffer, with the convergence
  !> of `flux_u` added to `heating`. That saves one Legendre transform.
  subroutine analyze_row(self, pair, row)
    class(transform_t), intent(inout) :: self
    integer, intent(in) :: pair
    type(row_t), intent(in) :: row
    integer :: term, m

    do term = 1, field_count
      if (term /= flux_v) call analyze_term(self, pair, row, term, term)
    end do
    ! The cells of `flux_v` hold the zonal flux until it has been differentiated.
    call analyze_term(self, pair, row, flux_u, flux_v)
    associate (first_slices => self%forward%slice_offsets + 1)
      do m = 1, self%grid%truncation
        if (pair < self%first_pair(m)) cycle
        call subtract_zonal_derivative( &
          self%forward%vector_counts(flux_v), real(m/earth_radius, wp), &
          self%fourier%flat(get_cell_index(self, m, first_slices(flux_v), pair):), &
          self%fourier%flat(get_cell_index(self, m, first_slices(heating), pair):))
      end do
    end associate
    call analyze_term(self, pair, row, flux_v, flux_v)
  end subroutine analyze_row

  !> Store the forward FFT of the term `source` of `row` as the term `destination` at latitude
  !> `pair` of the Fourier buffer.
  subroutine analyze_term(self, pair, row, source, destination)
    type(transform_t), intent(inout) :: self
    integer, intent(in) :: pair, source, destination
    type(row_t), intent(in) :: row
    integer :: vector, first

    do vector = 1, self%forward%vector_counts(destination)
      first = get_cell_index(self, 0, self%forward%slice_offsets(destination) + vector, pair)
      call self%forward%ffts(pair)%execute_fft( &
        row%flat(get_row_index(row, vector, source):), self%fourier%flat(first:))
      call mirror_zonal_mean(self%fourier%flat(first:))
    end do
  end subroutine analyze_term

  !> Make the rows' Fourier coefficients available to the owners of the wavenumbers.
  subroutine transpose_to_strips(self)
    class(transform_t), intent(inout) :: self

    call self%forward%transpose%exchange_cells(self%fourier)
  end subroutine transpose_to_strips

  !> Store the forward Legendre transform of the Fourier buffer in `strips` of the terms `spectral`.
  subroutine analyze_fourier(self, strips, spectral)
    class(transform_t), intent(inout) :: self
    type(strip_range_t), intent(in) :: strips
    type(columns_t), intent(inout) :: spectral
    integer :: term, vector, slice, strip, m, first, degree_count, pair

    do strip = strips%first_strip, strips%last_strip
      m = self%grid%strip_m(strip)
      first = self%grid%strip_start(strip)
      degree_count = self%grid%strip_start(strip + 1) - first
      do pair = self%first_pair(m), self%grid%pair_count
        call separate_parities(self%forward%slice_count, self%scaled_weights(pair), &
                               self%fourier%flat(get_cell_index(self, m, 1, pair):))
      end do
      do term = 1, field_count
        do vector = 1, self%forward%vector_counts(term)
          slice = self%forward%slice_offsets(term) + vector
          call analyze_strip( &
            self%first_pair(m), self%grid%pair_count, degree_count, self%grid%local_vector_count, &
            self%pair_stride, self%p(:, first:), &
            self%fourier%flat(get_cell_index(self, m, slice, 1):), &
            spectral%flat(get_column_index(spectral, vector, first - strips%point_offset, term):))
        end do
      end do
    end do
  end subroutine analyze_fourier

  !> Wait until no rank reads the Fourier buffer, after a synthesis without an analysis.
  subroutine release_buffer(self)
    class(transform_t), intent(in) :: self

    call self%fourier%synchronize_node()
  end subroutine release_buffer

end module transforms
