!> Equally spaced sigma layers and CAM's energy-conserving vertical differences.
module vertical
  use constants, only: gas_constant, kappa, reference_temperature
  use kinds, only: dp
  implicit none (type, external)
  private
  public :: compute_midpoints, compute_interfaces, build_geopotential_matrix, &
    build_compression_matrix

contains

  !> Return sigma at the midpoints of `level_count` layers, from the top down.
  pure function compute_midpoints(level_count) result(sigma)
    integer, intent(in) :: level_count
    real(dp) :: sigma(level_count)
    integer :: k

    sigma = [((k - 0.5_dp)/level_count, k=1, level_count)]
  end function compute_midpoints

  !> Return sigma at the `level_count` + 1 layer interfaces, from the top down.
  pure function compute_interfaces(level_count) result(sigma)
    integer, intent(in) :: level_count
    real(dp) :: sigma(0:level_count)
    integer :: k

    sigma = [(real(k, dp)/level_count, k=0, level_count)]
  end function compute_interfaces

  !> Return G(`level_count`, `level_count` + 1), which maps (T, q) to the geopotential plus
  !> R q times the reference temperature, m2 s-2.
  pure function build_geopotential_matrix(level_count) result(g)
    integer, intent(in) :: level_count
    real(dp) :: g(level_count, level_count + 1)
    integer :: k

    do k = 1, level_count
      g(k, :level_count) = gas_constant*compute_fractions_below(k, level_count) &
                           /(level_count*compute_midpoints(level_count))
    end do
    g(:, level_count + 1) = gas_constant*reference_temperature
  end function build_geopotential_matrix

  !> Return C(`level_count` + 1, `level_count`), which maps the divergence to -d(T, q)/dt in an
  !> atmosphere at the reference temperature.
  pure function build_compression_matrix(level_count) result(c)
    integer, intent(in) :: level_count
    real(dp) :: c(level_count + 1, level_count)
    integer :: k

    do k = 1, level_count
      c(:level_count, k) = kappa*reference_temperature*compute_fractions_below(k, level_count) &
                           /(level_count*compute_midpoints(level_count))
    end do
    c(level_count + 1, :) = 1.0_dp/level_count
  end function build_compression_matrix

  !> Return the fraction of each of `level_count` layers that is below the midpoint of `level`.
  pure function compute_fractions_below(level, level_count) result(fractions)
    integer, intent(in) :: level, level_count
    real(dp) :: fractions(level_count)

    fractions(:level - 1) = 0
    fractions(level) = 0.5_dp
    fractions(level + 1:) = 1
  end function compute_fractions_below

end module vertical
