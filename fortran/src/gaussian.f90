!> Gaussian latitudes and the associated Legendre functions.
module gaussian
  use constants, only: pi
  use kinds, only: dp
  implicit none (type, external)
  private
  public :: compute_gaussian_latitudes, compute_legendre_functions, compute_recurrence_coefficient

  integer, parameter :: newton_iterations = 6  !< enough for double precision at every truncation

contains

  !> Compute `mu(pair_count)` = sin(latitude) and the quadrature `weights(pair_count)` of the
  !> northern hemisphere, from the pole to the equator. The weights sum to 1.
  pure subroutine compute_gaussian_latitudes(pair_count, mu, weights)
    integer, intent(in) :: pair_count
    real(dp), allocatable, intent(out) :: mu(:), weights(:)
    real(dp), dimension(pair_count) :: p, p_minus_1, p_minus_2, derivative
    integer :: j, n, iteration

    mu = cos(pi*([(j, j=1, pair_count)] - 0.25_dp)/(2*pair_count + 0.5_dp))
    do iteration = 1, newton_iterations  ! on the Legendre polynomial of degree 2 * pair_count
      p = 1
      p_minus_1 = 0
      do n = 1, 2*pair_count
        p_minus_2 = p_minus_1
        p_minus_1 = p
        p = ((2*n - 1)*mu*p_minus_1 - (n - 1)*p_minus_2)/n
      end do
      derivative = 2*pair_count*(p_minus_1 - mu*p)/(1 - mu**2)
      mu = mu - p/derivative
    end do
    weights = 2/((1 - mu**2)*derivative**2)
  end subroutine compute_gaussian_latitudes

  !> Return P(`m`, n) at `mu(:)` for `degree_count` values of n from `m`, as (latitude, n).
  !> Each function has a mean square of 1 on the sphere.
  pure function compute_legendre_functions(mu, m, degree_count) result(p)
    real(dp), intent(in) :: mu(:)
    integer, intent(in) :: m, degree_count
    real(dp) :: p(size(mu), degree_count)
    integer :: i

    p(:, 1) = sqrt(product([((2*i + 1.0_dp)/(2*i), i=1, m)]))*sqrt(1 - mu**2)**m
    p(:, 2) = mu*p(:, 1)/compute_recurrence_coefficient(m, m + 1)
    do i = 3, degree_count
      p(:, i) = (mu*p(:, i - 1) - compute_recurrence_coefficient(m, m + i - 2)*p(:, i - 2)) &
                /compute_recurrence_coefficient(m, m + i - 1)
    end do
  end function compute_legendre_functions

  !> Return e(`n`) of  mu P(n) = e(n+1) P(n+1) + e(n) P(n-1)  at zonal wavenumber `m`.
  elemental real(dp) function compute_recurrence_coefficient(m, n) result(e)
    integer, intent(in) :: m, n

    e = sqrt(real(n**2 - m**2, dp)/(4*n**2 - 1))
  end function compute_recurrence_coefficient

end module gaussian
