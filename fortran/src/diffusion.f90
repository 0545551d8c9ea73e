!> CAM's implicit horizontal diffusion: del-4, del-2 in the top levels, and the Courant limiter.
module diffusion
  use constants, only: earth_radius
  use kinds, only: dp
  use settings, only: dtime, eul_dif2_coef, eul_hdif_coef, eul_hdif_kmnhdn, eul_kmxhdc, truncation
  implicit none (type, external)
  private
  public :: compute_diffusion_rate, compute_limiter_wavenumbers

  real(dp), parameter :: limiter_amplification = 1000  !< of the diffusion rate, as in CAM
  real(dp), parameter :: max_courant_number = 0.999_dp  !< as in CAM
  integer, parameter :: sponge_base_level = 3  !< del-2 doubles with each level above this one

contains

  !> Return the damping rate, s-1, of total wavenumber `n` at `level`. The Courant limiter amplifies
  !> it from `limiter_wavenumber` on. If `is_wind`, solid-body rotation (n = 1) is not damped.
  elemental real(dp) function compute_diffusion_rate(level, n, limiter_wavenumber, is_wind) &
    result(rate)
    integer, intent(in) :: level, n, limiter_wavenumber
    logical, intent(in) :: is_wind

    rate = compute_scalar_rate(level, n)
    if (is_wind .and. n > 0) rate = rate - compute_scalar_rate(level, 1)
    if (n >= limiter_wavenumber) rate = limiter_amplification*rate
  end function compute_diffusion_rate

  !> Return the del-4 or del-2 damping rate, s-1, of a scalar's total wavenumber `n` at `level`.
  pure real(dp) function compute_scalar_rate(level, n) result(rate)
    integer, intent(in) :: level, n

    if (level >= eul_hdif_kmnhdn) then
      rate = eul_hdif_coef*(n*(n + 1)/earth_radius**2)**2
    else
      rate = eul_dif2_coef*2**max(0, sponge_base_level - level)*n*(n + 1)/earth_radius**2
    end if
  end function compute_scalar_rate

  !> Return each level's first total wavenumber that violates the advective CFL condition at the
  !> wind speed `max_speed(level)`, m s-1. Below level `eul_kmxhdc` it is `truncation` + 1.
  pure function compute_limiter_wavenumbers(max_speed) result(wavenumbers)
    real(dp), intent(in) :: max_speed(:)
    integer :: wavenumbers(size(max_speed))

    wavenumbers = int(min(truncation + 1.0_dp, &
                          max_courant_number*earth_radius/(dtime*max(max_speed, 1.0_dp))))
    wavenumbers(eul_kmxhdc + 1:) = truncation + 1
  end function compute_limiter_wavenumbers

end module diffusion
