!> Horizontal derivatives of spectral fields. Each couples n to n - 1 and n + 1.
module operators
  use constants, only: earth_radius
  use gaussian, only: compute_recurrence_coefficient
  use kinds, only: dp, ip, lanes, wp
  use layout, only: layout_t
  implicit none (type, external)
  private
  public :: stencil_t, create_stencils, compute_winds, compute_divergence_and_curl

  !> Weights for the point itself (multiplied by i), and for n - 1 and n + 1.
  type :: weights_t
    real(wp) :: zonal = 0, lower = 0, higher = 0
  end type weights_t

  type :: stencil_t
    real(wp) :: wavenumber_squared  !< n (n + 1) / radius^2, m-2: the eigenvalue of -Laplacian
    type(weights_t) :: wind, derivative
  end type stencil_t

contains

  !> Return the stencil of each spectral point of `grid`. Weights beyond the truncation are zero.
  pure function create_stencils(grid) result(stencils)
    type(layout_t), intent(in) :: grid
    type(stencil_t) :: stencils(grid%point_count)
    real(dp) :: e_n, e_n_plus_1
    integer :: point, m, n

    do point = 1, grid%point_count
      m = grid%m(point)
      n = grid%n(point)
      e_n = compute_recurrence_coefficient(m, n)
      e_n_plus_1 = compute_recurrence_coefficient(m, n + 1)
      associate (stencil => stencils(point))
        stencil%wavenumber_squared = real(n*(n + 1)/earth_radius**2, wp)
        if (n <= grid%truncation + 1) stencil%wind%lower = real(earth_radius*e_n/max(n, 1), wp)
        if (n <= grid%truncation) then
          stencil%wind%zonal = real(earth_radius*m/max(n*(n + 1), 1), wp)
          stencil%wind%higher = real(earth_radius*e_n_plus_1/(n + 1), wp)
          stencil%derivative = weights_t(real(m/earth_radius, wp), &
                                         real((n + 1)*e_n/earth_radius, wp), &
                                         real(n*e_n_plus_1/earth_radius, wp))
        end if
      end associate
    end do
  end function create_stencils

  !> Compute `u` and `v` (level, re:im), m s-1, at one spectral point from `vor` and `div`
  !> (level, re:im, n - 1:n + 1), s-1, with its weights `w`. A column has `vector_count` vectors.
  pure subroutine compute_winds(vector_count, w, vor, div, u, v)
    integer, intent(in) :: vector_count
    type(weights_t), intent(in) :: w
    real(wp), dimension(lanes*vector_count, 2, -1:1), intent(in) :: vor, div
    real(wp), dimension(lanes*vector_count, 2), intent(out) :: u, v
    integer(ip) :: offset, k

    do offset = 0, lanes*vector_count - 1, lanes
      !$omp simd
      do k = offset + 1, offset + lanes
        u(k, 1) = w%zonal*div(k, 2, 0) - w%lower*vor(k, 1, -1) + w%higher*vor(k, 1, 1)
        u(k, 2) = -w%zonal*div(k, 1, 0) - w%lower*vor(k, 2, -1) + w%higher*vor(k, 2, 1)
        v(k, 1) = w%zonal*vor(k, 2, 0) + w%lower*div(k, 1, -1) - w%higher*div(k, 1, 1)
        v(k, 2) = -w%zonal*vor(k, 1, 0) + w%lower*div(k, 2, -1) - w%higher*div(k, 2, 1)
      end do
    end do
  end subroutine compute_winds

  !> Compute `div` and `curl` (level, re:im) at one spectral point, with the weights `w`.
  !> `a` and `b` (level, re:im, n - 1:n + 1) are the transforms of the vector's zonal and meridional
  !> components divided by cos(latitude). A column has `vector_count` vectors.
  pure subroutine compute_divergence_and_curl(vector_count, w, a, b, div, curl)
    integer, intent(in) :: vector_count
    type(weights_t), intent(in) :: w
    real(wp), dimension(lanes*vector_count, 2, -1:1), intent(in) :: a, b
    real(wp), dimension(lanes*vector_count, 2), intent(out) :: div, curl
    integer(ip) :: offset, k

    do offset = 0, lanes*vector_count - 1, lanes
      !$omp simd
      do k = offset + 1, offset + lanes
        div(k, 1) = -w%zonal*a(k, 2, 0) - w%lower*b(k, 1, -1) + w%higher*b(k, 1, 1)
        div(k, 2) = w%zonal*a(k, 1, 0) - w%lower*b(k, 2, -1) + w%higher*b(k, 2, 1)
        curl(k, 1) = -w%zonal*b(k, 2, 0) + w%lower*a(k, 1, -1) - w%higher*a(k, 1, 1)
        curl(k, 2) = w%zonal*b(k, 1, 0) + w%lower*a(k, 2, -1) - w%higher*a(k, 2, 1)
      end do
    end do
  end subroutine compute_divergence_and_curl

end module operators
