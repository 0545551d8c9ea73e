!> Legendre transforms of one slice at one zonal wavenumber m.
!>
!> The terms with n - m even are symmetric about the equator and the others antisymmetric, so each
!> sum covers one hemisphere. A cell holds these two complex parts for one latitude pair.
module legendre
  use kinds, only: ip, lanes, wp
  implicit none (type, external)
  private
  public :: synthesize_strip, analyze_strip

  !> Latitudes in a tile of the synthesis, and degrees of one parity in a tile of the analysis. A
  !> tile loads 6 values for 8 multiply-adds. Its sums stay in registers if its loops are unrolled.
  integer, parameter :: tile_length = 4

contains

  !> Compute `cells` at the latitudes `first_pair` to `pair_count`, which are `pair_stride` cells
  !> apart, from the `degree_count` coefficients in `spectral`, whose real and imaginary parts are
  !> `stride` vectors apart. `p(pair, n)` are the Legendre functions.
  !> The first tile may also overwrite cells before `first_pair`.
  pure subroutine synthesize_strip(first_pair, pair_count, degree_count, stride, pair_stride, p, &
                                   spectral, cells)
    integer, intent(in) :: first_pair, pair_count, degree_count, stride, pair_stride
    real(wp), intent(in) :: p(pair_count, degree_count)
    real(wp), intent(in) :: spectral(lanes, 0:(2*degree_count - 1)*stride)
    real(wp), intent(inout) :: cells(lanes, 4*pair_stride, pair_count)
    real(wp), dimension(lanes, tile_length) :: re, im
    integer(ip) :: parity, j, n, i, k, offset

    do parity = 0, 1
      do j = tile_length*((first_pair - 1)/tile_length), pair_count - 1, tile_length
        offset = 2*parity*stride
        !GCC$ unroll 4
        do i = 1, tile_length
          !$omp simd
          do k = 1, lanes
            re(k, i) = p(j + i, 1 + parity)*spectral(k, offset)
            im(k, i) = p(j + i, 1 + parity)*spectral(k, offset + stride)
          end do
        end do
        !GCC$ unroll 2
        do n = 3 + parity, degree_count, 2
          offset = 2*(n - 1)*stride
          !GCC$ unroll 4
          do i = 1, tile_length
            !$omp simd
            do k = 1, lanes
              re(k, i) = re(k, i) + p(j + i, n)*spectral(k, offset)
              im(k, i) = im(k, i) + p(j + i, n)*spectral(k, offset + stride)
            end do
          end do
        end do
        !GCC$ unroll 4
        do i = 1, tile_length
          !$omp simd
          do k = 1, lanes
            cells(k, 1 + 2*parity, j + i) = re(k, i)
            cells(k, 2 + 2*parity, j + i) = im(k, i)
          end do
        end do
      end do
    end do
  end subroutine synthesize_strip

  !> Compute the `degree_count` coefficients in `spectral` from the `cells` of `separate_parities`.
  !> `first_pair`, `pair_count`, `stride`, `pair_stride` and `p` are as in `synthesize_strip`.
  !> Up to six points of the next strip are overwritten, so call it in strip order.
  pure subroutine analyze_strip(first_pair, pair_count, degree_count, stride, pair_stride, p, &
                                cells, spectral)
    integer, intent(in) :: first_pair, pair_count, degree_count, stride, pair_stride
    real(wp), intent(in) :: p(pair_count, degree_count + 2*tile_length)
    real(wp), intent(in) :: cells(lanes, 4*pair_stride, pair_count)
    real(wp), intent(inout) :: spectral(lanes, 0:(2*(degree_count + 2*tile_length) - 1)*stride)
    real(wp), dimension(lanes, 0:tile_length - 1) :: re, im
    integer(ip) :: parity, j, n, i, k, offset

    do parity = 0, 1
      do n = 1 + parity, degree_count, 2*tile_length
        !GCC$ unroll 4
        do i = 0, tile_length - 1
          !$omp simd
          do k = 1, lanes
            re(k, i) = p(first_pair, n + 2*i)*cells(k, 1 + 2*parity, first_pair)
            im(k, i) = p(first_pair, n + 2*i)*cells(k, 2 + 2*parity, first_pair)
          end do
        end do
        !GCC$ unroll 2
        do j = first_pair + 1, pair_count
          !GCC$ unroll 4
          do i = 0, tile_length - 1
            !$omp simd
            do k = 1, lanes
              re(k, i) = re(k, i) + p(j, n + 2*i)*cells(k, 1 + 2*parity, j)
              im(k, i) = im(k, i) + p(j, n + 2*i)*cells(k, 2 + 2*parity, j)
            end do
          end do
        end do
        !GCC$ unroll 4
        do i = 0, tile_length - 1
          offset = 2*(n + 2*i - 1)*stride
          !$omp simd
          do k = 1, lanes
            spectral(k, offset) = re(k, i)
            spectral(k, offset + stride) = im(k, i)
          end do
        end do
      end do
    end do
  end subroutine analyze_strip

end module legendre
