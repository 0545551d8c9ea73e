!> Operations on the cells of the Fourier buffer: one slice, latitude pair and zonal wavenumber m.
!>
!> For the Legendre transform a cell holds the symmetric and the antisymmetric complex part. For the
!> FFT the pair is one complex row z = north + i south, and the cell holds z(m) and z(-m) instead.
!> The conversions are separate passes in address order, which the hardware prefetches.
module fourier_cells
  use kinds, only: ip, lanes, wp
  implicit none (type, external)
  private
  public :: combine_parities, mirror_zonal_mean, separate_parities, subtract_zonal_derivative

contains

  !> Replace the symmetric and the antisymmetric part in the `cell_count` consecutive `cells` of one
  !> latitude pair by z(m) and z(-m).
  pure subroutine combine_parities(cell_count, cells)
    integer, intent(in) :: cell_count
    real(wp), intent(inout) :: cells(lanes, 4, cell_count)
    real(wp) :: north_re, north_im, south_re, south_im
    integer(ip) :: i, k

    do i = 1, cell_count
      !$omp simd private(north_re, north_im, south_re, south_im)
      do k = 1, lanes
        north_re = cells(k, 1, i) + cells(k, 3, i)
        north_im = cells(k, 2, i) + cells(k, 4, i)
        south_re = cells(k, 1, i) - cells(k, 3, i)
        south_im = cells(k, 2, i) - cells(k, 4, i)
        cells(k, 1, i) = north_re - south_im
        cells(k, 2, i) = south_re + north_im
        cells(k, 3, i) = north_re + south_im
        cells(k, 4, i) = south_re - north_im
      end do
    end do
  end subroutine combine_parities

  !> Set z(-0) to z(0) in the `cell` of m = 0, of which the FFT writes only z(0).
  pure subroutine mirror_zonal_mean(cell)
    real(wp), intent(inout) :: cell(2*lanes, 2)

    cell(:, 2) = cell(:, 1)
  end subroutine mirror_zonal_mean

  !> Replace z(m) and z(-m) in the `cell_count` consecutive `cells` of one latitude pair by the
  !> symmetric and the antisymmetric part, times the quadrature `weight`.
  pure subroutine separate_parities(cell_count, weight, cells)
    integer, intent(in) :: cell_count
    real(wp), intent(in) :: weight
    real(wp), intent(inout) :: cells(lanes, 4, cell_count)
    real(wp) :: north_re, north_im, south_re, south_im
    integer(ip) :: i, k

    do i = 1, cell_count
      !$omp simd private(north_re, north_im, south_re, south_im)
      do k = 1, lanes
        north_re = weight*(cells(k, 1, i) + cells(k, 3, i))
        north_im = weight*(cells(k, 2, i) - cells(k, 4, i))
        south_re = weight*(cells(k, 2, i) + cells(k, 4, i))
        south_im = weight*(cells(k, 3, i) - cells(k, 1, i))
        cells(k, 1, i) = north_re + south_re
        cells(k, 2, i) = north_im + south_im
        cells(k, 3, i) = north_re - south_re
        cells(k, 4, i) = north_im - south_im
      end do
    end do
  end subroutine separate_parities

  !> Subtract the zonal derivative of `flux` from `tendency`, each `cell_count` consecutive cells of
  !> z(m) and z(-m). `wavenumber` is m divided by the radius, m-1.
  pure subroutine subtract_zonal_derivative(cell_count, wavenumber, flux, tendency)
    integer, intent(in) :: cell_count
    real(wp), intent(in) :: wavenumber, flux(lanes, 4, cell_count)
    real(wp), intent(inout) :: tendency(lanes, 4, cell_count)
    integer(ip) :: i, k

    do i = 1, cell_count
      !$omp simd
      do k = 1, lanes
        tendency(k, 1, i) = tendency(k, 1, i) + wavenumber*flux(k, 2, i)
        tendency(k, 2, i) = tendency(k, 2, i) - wavenumber*flux(k, 1, i)
        tendency(k, 3, i) = tendency(k, 3, i) - wavenumber*flux(k, 4, i)
        tendency(k, 4, i) = tendency(k, 4, i) + wavenumber*flux(k, 3, i)
      end do
    end do
  end subroutine subtract_zonal_derivative

end module fourier_cells
