!> Physical constants, with CESM's values.
module constants
  use kinds, only: dp
  implicit none (type, external)
  private

  real(dp), parameter, public :: pi = acos(-1.0_dp)
  real(dp), parameter, public :: seconds_per_day = 86400
  real(dp), parameter, public :: earth_radius = 6.37122e6_dp  !< m
  real(dp), parameter, public :: rotation_rate = 2*pi/86164   !< s-1
  real(dp), parameter, public :: gas_constant = 287.042_dp    !< of dry air, J kg-1 K-1
  real(dp), parameter, public :: specific_heat = 1004.64_dp   !< at constant pressure, J kg-1 K-1
  real(dp), parameter, public :: kappa = gas_constant/specific_heat
  real(dp), parameter, public :: p0 = 1e5_dp                  !< reference surface pressure, Pa
  real(dp), parameter, public :: reference_temperature = 300  !< of the semi-implicit scheme, K

end module constants
