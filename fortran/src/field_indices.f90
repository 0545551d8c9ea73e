!> Indices of the model's fields. U and V are the winds times cos(latitude), T is the deviation
!> from the reference temperature, and q is ln(ps/p0). A column's surface value is in parentheses.
module field_indices
  implicit none (type, external)
  private

  ! The state, which is transformed from spectral space to the grid.
  integer, parameter, public :: vorticity = 1    !< s-1
  integer, parameter, public :: divergence = 2   !< s-1 (the Laplacian of q)
  integer, parameter, public :: temperature = 3  !< K (q)
  integer, parameter, public :: wind_u = 4, wind_v = 5  !< m s-1 (the gradient of q)
  integer, parameter, public :: prognostic_count = 3, field_count = 5
  integer, parameter, public :: surface_fields(*) = [temperature, wind_u, wind_v]  !< on the grid

  ! The nonlinear terms, which are transformed from the grid to spectral space.
  ! The force and the flux are divided by cos(latitude)^2.
  integer, parameter, public :: force_u = 1, force_v = 2  !< dU/dt and dV/dt without gradient terms
  integer, parameter, public :: heating = 3  !< dT/dt without the flux convergence (dq/dt)
  integer, parameter, public :: energy = 4   !< kinetic energy per unit mass (ps/p0 - 1)
  !> V T and U T. The convergence of U T is added to `heating` after the FFT, so `field_count`
  !> terms reach spectral space.
  integer, parameter, public :: flux_v = 5, flux_u = 6
  integer, parameter, public :: term_count = 6
  integer, parameter, public :: surface_terms(*) = [heating, energy]

end module field_indices
