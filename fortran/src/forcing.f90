!> The forcing of Held and Suarez (1994):
!>
!>   dT/dt = -(ka + (ks - ka) s cos^4(lat)) (T - Teq),   dv/dt = -kf s v,
!>   Teq = max(t00, (315 - delta_T_y sin^2(lat) - delta_theta_z cos^2(lat) ln(p/p0)) (p/p0)^kappa),
!>
!> where s increases from 0 at sigmab to 1 at the surface. Since ln(p/p0) = ln(sigma) + q, Teq
!> needs only vertical profiles for each latitude and one exponential for each column.
module forcing
  use constants, only: kappa, seconds_per_day
  use kinds, only: dp, wp
  use settings, only: forced, held_suarez_delta_T_y, held_suarez_delta_theta_z, &
    held_suarez_efolda, held_suarez_efoldf, held_suarez_efolds, held_suarez_sigmab, held_suarez_t00
  implicit none (type, external)
  private
  public :: relaxation_t, create_relaxation, compute_friction_rate

  real(dp), parameter :: equator_surface_temperature = 315  !< K

  !> Teq = max(min_temperature, (intercept - slope q) exp(kappa q)) at one latitude.
  type :: relaxation_t
    real(wp), allocatable :: rate(:)                 !< (column_length) s-1
    real(wp), allocatable :: intercept(:), slope(:)  !< (column_length) K
    real(wp) :: min_temperature                      !< K
  end type relaxation_t

contains

  !> Return the thermal relaxation at sin(latitude) = `mu` on the levels `sigma(:)`, with the
  !> profiles zero-padded to `column_length`.
  pure type(relaxation_t) function create_relaxation(sigma, column_length, mu) result(self)
    real(dp), intent(in) :: sigma(:), mu
    integer, intent(in) :: column_length
    real(dp) :: ka, ks, cos2

    ka = 1/(held_suarez_efolda*seconds_per_day)
    ks = 1/(held_suarez_efolds*seconds_per_day)
    cos2 = 1 - mu**2
    allocate (self%rate(column_length), self%intercept(column_length), self%slope(column_length), &
              source=0.0_wp)
    if (forced) then
      self%rate(:size(sigma)) = real(ka + (ks - ka)*compute_boundary_weight(sigma)*cos2**2, wp)
    end if
    self%intercept(:size(sigma)) = real( &
      sigma**kappa*(equator_surface_temperature - held_suarez_delta_T_y*mu**2 &
                    - held_suarez_delta_theta_z*cos2*log(sigma)), wp)
    self%slope(:size(sigma)) = real(sigma**kappa*held_suarez_delta_theta_z*cos2, wp)
    self%min_temperature = real(held_suarez_t00, wp)
  end function create_relaxation

  !> Return the Rayleigh friction rate kf s at level `sigma`, s-1.
  elemental real(dp) function compute_friction_rate(sigma) result(rate)
    real(dp), intent(in) :: sigma

    rate = 0
    if (forced) rate = compute_boundary_weight(sigma)/(held_suarez_efoldf*seconds_per_day)
  end function compute_friction_rate

  !> Return the boundary-layer weight s at level `sigma`, from 0 to 1.
  elemental real(dp) function compute_boundary_weight(sigma) result(s)
    real(dp), intent(in) :: sigma

    s = max(0.0_dp, (sigma - held_suarez_sigmab)/(1 - held_suarez_sigmab))
  end function compute_boundary_weight

end module forcing
